"""Absurd sizes are refused before they are allocated, and work grows no faster than the job."""

import sys

import h5py
import numpy as np
import pytest
import scipy.sparse

from ndbatch import NDArrayIter, open_hdf5
from tests.support import python, same, seeded, through_json, write_csr, write_vlen

CAPPED = """
    import resource, sys, warnings
    import h5py, ndbatch
    from ndbatch.cli import main
    resource.setrlimit(resource.RLIMIT_AS, (3 * 2**30,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
    warnings.simplefilter("ignore")
    assert main(["inspect", sys.argv[1]]) == 0
    for key in h5py.File(sys.argv[1]):
        for shuffle, count in ((True, 1), ("chunks", 1), (False, 2)):
            try:
                x = ndbatch.open_hdf5([sys.argv[1]] * count, key)
                ndbatch.NDArrayIter(x, None, 2, shuffle).next()
                print("=", key, "read")
            except ValueError as error:
                print("=", key, error)
"""


def matrix(file, key, shape, **replaced):
    group = write_csr(file, key, scipy.sparse.eye(10, format="csr"))
    group.attrs["shape"] = shape
    for name, values in replaced.items():
        del group[name]
        if isinstance(values, int):
            group.create_dataset(name, (values,), "i4", chunks=(2**16,))
        else:
            group[name] = values


def column(file, key, kind, **lengths):
    file.create_group(key).attrs["encoding-type"] = kind
    for name, length in lengths.items():
        file[key].create_dataset(name, (length,), "i1", chunks=(1,))


@pytest.mark.skipif(sys.platform != "linux", reason="it needs a limit on addresses")
def test_a_tiny_file_that_declares_absurd_sizes_is_refused_under_a_cap(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("wide", (4, 10**15), "f4", chunks=(1, 1024), compression=1)
        file.create_dataset("wide text", (4, 10**7), h5py.string_dtype(), chunks=(1, 1024))
        file.create_dataset("tall", (10**15, 2), "f4", chunks=(1024, 2), compression=1)
        file.create_dataset("tiny chunks", (10, 10**8), "u1", chunks=(1, 1), compression=1)
        file.create_dataset("chunk", (10**9,), "f4", chunks=(10**9,), compression=1)
        for rows in (10**8, 2 * 10**8, 10**12):
            file.create_dataset(f"vlen {rows}", (rows,), h5py.vlen_dtype("i4"), chunks=(1024,))
        matrix(file, "long indptr", (10, 10), indptr=10**11)
        matrix(file, "many rows", (10**11 - 1, 10), indptr=10**11)
        matrix(file, "unwritten rows", (10**8 - 1, 10), indptr=10**8)
        matrix(file, "long row", (1, 10), data=10**12, indices=10**12, indptr=[0, 10**12])
        matrix(file, "negative", (-1, 10))
        column(file, "codes", "categorical", codes=10**12, categories=2)
        column(file, "categories", "categorical", codes=2, categories=10**12)
        column(file, "mask", "nullable-integer", values=2, mask=10**12)
        keys = list(file)
    lines = [line[2:] for line in python(CAPPED, path).splitlines() if line.startswith("= ")]
    assert len(lines) == 3 * len(keys)
    for line in lines:
        assert any(
            w in line for w in ("GiB of memory", "never written", "not a valid", "at most")
        ), line


def test_rows_that_were_never_written_are_not_read_for_their_lengths(stored, monkeypatch):
    def write(file):
        write_vlen(file, "x", [[1, 2]] * 3, chunks=(100,), maxshape=(None,))
        file["x"].resize((10**6,))
        file["x"][700_000] = [5]

    dataset, asked, index = stored(write), [], h5py.Dataset.__getitem__
    monkeypatch.setattr(h5py.Dataset, "__getitem__", lambda d, k: asked.append(k) or index(d, k))
    batch = NDArrayIter(dataset, None, 3, rows=[2, 3, 700_000]).next()
    assert batch.data[0].tolist() == [[1, 2], [0, 0], [5, 0]]
    assert sum(key.stop - key.start for key in asked) == 200


def test_the_rows_of_a_writable_file_have_their_lengths_before_a_flush(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for key, storage in enumerate(({}, {"chunks": (2,)}, {"chunks": (2,), "compression": 1})):
            dataset = file.create_dataset(str(key), (5,), h5py.vlen_dtype("i4"), **storage)
            dataset[3] = [7, 8]
            assert NDArrayIter(dataset, None, 5).next().lengths["data"].tolist() == [0, 0, 0, 2, 0]


ODD = [-1, 0, 1, 7, 399, 400, 401, 50_000, 2**31, 2**63, 10**30, 0.5, True, None, "a", [], {}]


@pytest.mark.once
def test_a_mutated_state_is_refused_or_gives_true_rows(stored):
    rng, x, loaded = seeded("states"), np.arange(50_000), 0
    dataset = stored(x, chunks=(125,), compression=1)
    for _ in range(400):
        tail = str(rng.choice(["pad", "roll_over", "keep"]))
        it = NDArrayIter(dataset, None, 64, "chunks", tail, buffer_bytes=300_000, seed=0)
        it.set_epoch(int(rng.integers(3)))
        it.next()
        before = it.state_dict()
        state = through_json(before)
        for key in rng.choice([*state, "windows", "carried_windows"], rng.integers(1, 3)):
            values = [ODD[n] for n in rng.integers(len(ODD), size=2)]
            state[key] = values if "windows" in key and rng.integers(4) else values[0]
        try:
            it.load_state_dict(state)
        except ValueError:
            assert it.state_dict() == before
            continue
        loaded += 1
        batch = it.next()
        same(batch.data[0], batch.index)
        assert len(set(batch.index[batch.mask])) == batch.mask.sum()
    assert 20 < loaded < 300


def test_mutated_sparse_metadata_is_refused_or_read_as_scipy_reads_it(tmp_path):
    rng, read = seeded("matrices"), 0
    numbers = [-1, 0, 1, 5, 6, 7, 11, 2**31, 2**62, 10**12]
    for trial in range(200):
        whole = scipy.sparse.random(6, 7, 0.3, "csr", random_state=trial)
        parts = {
            name: getattr(whole, name).astype("i8" if "ind" in name else "f4")
            for name in ("data", "indices", "indptr")
        }
        name, shape = rng.choice([*parts, "shape"]), [6, 7]
        if name == "shape":
            odd = [
                [6],
                [6, 7, 1],
                [6.5, 7],
                [np.nan, 7],
                "6, 7",
                [[6, 7]],
                [6, rng.choice(numbers)],
                [rng.choice(numbers), 7],
            ]
            shape = odd[rng.integers(len(odd))]
        elif rng.integers(5) < 2:
            parts[name][rng.integers(len(parts[name]))] = rng.choice(numbers)
        else:
            own = parts[name]
            parts[name] = [
                own[: rng.integers(len(own))],
                own[None],
                own[0],
                own.astype("S9"),
                own + 0.5,
            ][rng.integers(5)]
        with h5py.File(path := tmp_path / f"{trial}.h5", "w") as file:
            group = file.create_group("x")
            group.attrs.update({"encoding-type": "csr_matrix", "shape": shape})
            for key, values in parts.items():
                group.create_dataset(
                    key,
                    data=values,
                    compression=1 if trial % 2 and values.ndim and values.size else None,
                )
        try:
            found = NDArrayIter(open_hdf5(path, "x"), None, 6).next().data[0]
        except ValueError as error:
            assert "'/x" in str(error), error
            continue
        read += 1
        stop = parts["indptr"][-1]
        expected = scipy.sparse.csr_matrix(
            (parts["data"][:stop], parts["indices"][:stop], parts["indptr"]), shape
        )
        expected.sum_duplicates()
        for key in parts:
            same(getattr(found, key), getattr(expected, key))
    assert 10 < read < 120


def calls(function):
    count = [0]

    def note(*_):
        count[0] += 1

    sys.setprofile(note)
    try:
        function()
    finally:
        sys.setprofile(None)
    return count[0]


@pytest.mark.parametrize("kind", ["arrays", "files", "views"])
@pytest.mark.once
def test_the_work_for_many_inputs_grows_as_their_number(tmp_path, kind, monkeypatch):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["all"] = np.ones((2, 400))
        for number in range(400 * (kind == "files")):
            file.create_dataset(str(number), data=[1, 2], compression=1)
    table = open_hdf5(path, "all")
    make = {
        "arrays": lambda _: np.ones(2),
        "files": lambda n: open_hdf5(path, str(n)),
        "views": lambda n: table[:, n],
    }[kind]
    few, many = ({str(n): make(n) for n in range(count)} for count in (50, 400))
    # This looks at every h5py object that there is.
    monkeypatch.setattr(h5py.File, "close", lambda _: pytest.fail("File.close() was called"))

    def use(inputs):
        with NDArrayIter(inputs, dtype=dict.fromkeys(inputs, "f4")) as it:
            it.explain(), it.next()

    assert calls(lambda: use(many)) < 9 * calls(lambda: use(few))
    monkeypatch.undo()
    h5py.File(path, "w").close()
