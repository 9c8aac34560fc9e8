"""Our `DataIter` and wrappers against MXNet's, and the recipes for its other classes."""

import inspect
import struct

import numpy as np
import pytest

import ndbatch
from tests.support import ROOT, recipes, same, to_numpy

try:
    import mxnet as mx
except (ImportError, OSError) as error:
    pytest.skip(f"MXNet 1.9.1 cannot be imported: {error}", allow_module_level=True)

import ndbatch.mxnet

pytestmark = pytest.mark.filterwarnings("ignore:setDaemon")
X, Y = np.arange(66, dtype="f4").reshape(11, 6) % 7, np.arange(11, dtype="f4")


def plain(arrays):
    return [(a.asnumpy() if hasattr(a, "asnumpy") else to_numpy(a)).tolist() for a in arrays or ()]


def users_iterator(io, style, count):
    """Return one of a user's own iterators, written against `io`."""

    class Base(io.DataIter):
        def __init__(self):
            super().__init__(2)
            self.provide_data = [io.DataDesc("data", (2,), np.int64)]
            self.provide_label = [io.DataDesc("softmax_label", (2,), np.int64)]
            self.at = 0

        def reset(self):
            self.at = 0

    class ByNext(Base):
        def next(self):
            if self.at == count:
                raise StopIteration
            self.at += 1
            return io.DataBatch([np.full(2, self.at)], [np.zeros(2)], 0, [self.at])

    class ByGetters(Base):
        def iter_next(self):
            self.at += 1
            return self.at <= count

        def getdata(self):
            return [np.full(2, self.at)]

        def getlabel(self):
            return [np.ones(2)]

        def getpad(self):
            return 0

    return (ByNext, ByGetters)[style]()


def built(io, rng):
    def inner(kind):
        if kind < 2:
            return users_iterator(io, kind, count)
        door = mx.io if kind == 2 or io is mx.io else ndbatch
        return door.NDArrayIter(X[: 2 * count], Y[: 2 * count], 2)

    count = int(rng.integers(1, 6))
    its, wrapping = [inner(kind) for kind in rng.integers(4, size=2)], rng.integers(6)
    if wrapping in (1, 2):
        return io.ResizeIter(its[0], int(rng.integers(9)), wrapping == 1)
    if wrapping == 3:
        return io.PrefetchingIter(io.ResizeIter(its[0], int(rng.integers(1, 9))))
    if wrapping == 4:
        names = [[{old: f"{old}{n}"} for n in range(2)] for old in ("data", "softmax_label")]
        return io.PrefetchingIter(its, *names)
    if wrapping == 5:
        return io.ResizeIter(io.PrefetchingIter(its), int(rng.integers(9)))
    return users_iterator(io, rng.integers(2), count)


def trace(io, seed):
    it = built(io, rng := np.random.default_rng(seed))
    descs = [(*desc, np.dtype(desc.dtype)) for desc in it.provide_data + it.provide_label]
    yield descs, it.batch_size, iter(it) is it
    for action in rng.integers(5, size=30):
        if action == 0:
            it.reset()
        elif action == 1:
            yield [(plain(b.data), plain(b.label), b.pad) for b in it]
        elif action == 2 and it.iter_next():
            yield plain(it.getdata()), plain(it.getlabel()), it.getpad()
        else:
            yield (batch := next(it, None)) and plain(batch.data)


@pytest.mark.parametrize("seed", range(80))
def test_any_calls_give_what_mxnets_classes_give(seed):
    assert list(trace(ndbatch, seed)) == list(trace(mx.io, seed))


@pytest.mark.parametrize("wrap", ["ResizeIter", "PrefetchingIter"])
def test_a_module_trains_the_same_through_our_wrappers(wrap):
    def weights(io):
        mx.random.seed(0)
        layer = mx.sym.FullyConnected(mx.sym.Variable("data"), num_hidden=11, name="layer")
        module = mx.mod.Module(mx.sym.SoftmaxOutput(layer, name="softmax"))
        inner = ndbatch.mxnet.NDArrayIter(X, Y, 4)
        module.fit(getattr(io, wrap)(inner, *[5][: wrap == "ResizeIter"]), num_epoch=3)
        return module.get_params()[0]["layer_weight"].asnumpy()

    same(weights(ndbatch), weights(mx.io))


def test_the_manual_has_a_row_for_every_class():
    page = (ROOT / "docs/moving.md").read_text()
    rows = "".join(line for line in page.splitlines() if line.startswith("|"))
    names = [name for name in dir(mx.io) if name[0].isupper() and "Iter" in name]
    for module in (mx.gluon.data, mx.gluon.data.vision):
        names += [name for name, _ in inspect.getmembers(module, inspect.isclass)]
    names = set(names) - {"DataIterHandle"}
    assert len(names) > 25 and [name for name in names if name not in rows] == []


def epoch(it):
    return [(plain(batch.data), plain(batch.label), batch.pad) for batch in it]


def test_the_csv_recipe_is_csviter(tmp_path):
    for name, array in {"x": X, "y": Y}.items():
        np.savetxt(tmp_path / name, array, delimiter=",")
    given = {"data_csv": f"{tmp_path}/x", "data_shape": (2, 3), "label_csv": f"{tmp_path}/y"}
    ours = recipes("moving.md")["csv_iter"](**given, batch_size=4)
    assert epoch(ours) == epoch(mx.io.CSVIter(**given, batch_size=4))


def test_the_libsvm_recipe_is_libsvmiter(tmp_path):
    from sklearn.datasets import dump_svmlight_file

    dump_svmlight_file(X, Y, path := f"{tmp_path}/x")
    given = {"data_libsvm": path, "data_shape": (8,), "batch_size": 4}
    assert epoch(recipes("moving.md")["libsvm_iter"](**given)) == epoch(mx.io.LibSVMIter(**given))


def test_the_mnist_recipe_is_mnistiter(tmp_path):
    pixels = np.random.default_rng(0).bytes(5 * 28 * 28)
    (tmp_path / "x").write_bytes(struct.pack(">4i", 2051, 5, 28, 28) + pixels)
    (tmp_path / "y").write_bytes(struct.pack(">2i", 2049, 5) + bytes(range(5)))
    given = {"image": f"{tmp_path}/x", "label": f"{tmp_path}/y", "batch_size": 2}
    theirs = mx.io.MNISTIter(**given, shuffle=False, silent=True)
    assert epoch(recipes("moving.md")["mnist_iter"](**given)) == epoch(theirs)


def test_the_sentence_recipe_is_bucketsentenceiter():
    def rows(it):
        pairs = (zip(*plain(batch.data + batch.label), strict=True) for batch in it)
        return sorted(pair for batch in pairs for pair in batch)

    sentences = [list(range(n, 2 * n)) for n in (1, 2, 3, 4, 5, 6, 7, 8)]
    ours = recipes("moving.md")["bucket_sentence_iter"](sentences, 2, [4, 8])
    assert rows(ours) == rows(mx.rnn.BucketSentenceIter(sentences, 2, [4, 8]))


def test_the_record_recipe_gives_every_record(tmp_path):
    # The last holds the format's own marker, at which a record is split.
    images, labels = [b"ab", b"cdefg", struct.pack("<3I", 1, 0xCED7230A, 2)], [3.0, [1, 2], 4.0]
    writer = mx.recordio.MXIndexedRecordIO(f"{tmp_path}/x.idx", f"{tmp_path}/x.rec", "w")
    for row, (image, label) in enumerate(zip(images, labels, strict=True)):
        writer.write_idx(row, mx.recordio.pack(mx.recordio.IRHeader(0, label, row, 0), image))
    writer.close()
    recipe = recipes("moving.md")
    recipe["copy_records"](f"{tmp_path}/x.rec", tmp_path / "x.h5")
    found = [(x, y.tolist()) for x, y in recipe["image_dataset"](tmp_path / "x.h5", bytes)]
    assert found == list(zip(images, [[3], [1, 2], [4]], strict=True))


def test_the_rows_for_gluons_samplers_and_subsets_are_true():
    gluon, recipe, numbers = mx.gluon.data, recipes("moving.md"), list(range(11))
    theirs, ours = gluon.SimpleDataset(numbers), ndbatch.ArrayDataset(numbers)
    for count in (3, 99, None):
        assert list(recipe["take"](ours, count)) == list(theirs.take(count))
    for index in range(3):
        assert list(recipe["shard"](ours, 3, index)) == list(theirs.shard(3, index))
    sampler = gluon.SequentialSampler(7, 2)
    assert list(recipe["sample"](ours, range(2, 9))) == list(theirs.sample(sampler))
    assert list(ours.filter(lambda n: n % 3)) == list(gluon.FilterSampler(lambda n: n % 3, theirs))
    for tail in ("keep", "discard", "rollover"):
        batches = gluon.BatchSampler(sampler, 3, tail)
        loader = ndbatch.DataLoader(ours, 3, sampler=sampler, last_batch=tail)
        assert plain(loader.repeat(3)) == [batch for _ in range(3) for batch in batches]


def test_predict_at_another_batch_size_needs_the_modules_names():
    module = mx.mod.Module(mx.sym.Variable("x") * 2, ["x"], None)
    module.bind([("x", (4, 6))], for_training=False), module.init_params()
    same(module.predict(mx.io.NDArrayIter(X, None, 3)).asnumpy(), 2 * X)
    same(module.predict(ndbatch.mxnet.NDArrayIter(X, None, 2, data_name="x")).asnumpy(), 2 * X)
    with pytest.raises(ValueError, match="don't match names"):
        module.predict(ndbatch.mxnet.NDArrayIter(X, None, 5))


def test_the_other_listed_differences_are_true():
    x = X.copy()
    ours, theirs = ndbatch.mxnet.NDArrayIter(x), mx.io.NDArrayIter(x)
    assert ours.data[0][1] is x and isinstance(theirs.data[0][1], mx.nd.NDArray)
    x[0, 0] = 9
    assert [plain(it.next().data)[0][0][0] for it in (ours, theirs)] == [9, 0]
    assert mx.io.NDArrayIter({"x": [[1, 2]]}).next()
    with pytest.raises((TypeError, ValueError), match="Ragged"):
        ndbatch.mxnet.NDArrayIter({"x": [[1, 2]]})
    assert type(ndbatch.ArrayDataset(mx.nd.array(X))[0]) is np.ndarray


def test_repeat_goes_through_a_subclass_of_the_mxnet_door():
    class Negated(ndbatch.mxnet.NDArrayIter):
        def getdata(self):
            return [-array for array in super().getdata()]

    assert [plain(batch.data) for batch in Negated([1]).repeat(2)] == [[[-1]]] * 2
