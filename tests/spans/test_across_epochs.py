"""An epoch's first span is read during the end of the epoch before, and none of that shows."""

import os
import signal
import threading
import time

import h5py
import numpy as np
import pytest

from ndbatch import ArrayDataset, DataLoader, NDArrayIter, open_hdf5
from ndbatch.plan import epoch
from tests.support import TAILS, Lazy, our_threads, same

X = np.random.default_rng(0).integers(0, 9, (403, 1024), np.int32)
STORAGE = {"chunks": (1, 1024), "compression": "gzip"}
OPTIONS = {"seed": 1, "num_workers": 2, "buffer_bytes": 2 * 140 * X[0].nbytes}  # Spans of 140.


def build(data, tail="keep", shuffle=True, **more):
    return NDArrayIter(data, None, 10, shuffle, tail, **OPTIONS | more)


def slow_epoch(it):
    """Return an epoch's batches, having let the threads finish all they can before the last."""
    batches, count = [], len(it)
    for batch in it:
        batches.append(batch)
        deadline = time.monotonic() + 60
        while len(batches) == count - 4 and our_threads() and time.monotonic() < deadline:
            time.sleep(0.005)
    return batches


@pytest.fixture(autouse=True)
def threads_end_soon_and_blocks_are_short(monkeypatch):
    monkeypatch.setattr("ndbatch.workers.threads._IDLE_SECONDS", 0.01)
    monkeypatch.setattr("ndbatch.spans.pipeline.PINNED_BYTES", 1)


def decoded_by(decodes, function):
    decodes.clear()
    function()
    return len(decodes)


@pytest.mark.parametrize(
    "start", [iter, lambda it: it.reset(), lambda it: it.set_epoch(1), lambda it: it.hard_reset()]
)
def test_the_next_epoch_does_not_read_again_what_the_threads_finished(stored, all_decodes, start):
    it = build(stored(X, **STORAGE))
    assert decoded_by(all_decodes, lambda: slow_epoch(it)) == len(X) + 140
    assert not our_threads()
    start(it)
    assert decoded_by(all_decodes, lambda: slow_epoch(it)) == len(X)


@pytest.mark.parametrize(
    "jump", [lambda it: it.set_epoch(5), lambda it: it.load_state_dict(it.state_dict())]
)
def test_a_jump_or_a_load_drops_it(stored, all_decodes, jump):
    it = build(stored(X, **STORAGE))
    slow_epoch(it)
    jump(it)
    assert decoded_by(all_decodes, lambda: slow_epoch(it)) == len(X) + 140


@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize("shuffle", [False, True, "chunks"])
@pytest.mark.parametrize("parts", [1, 2])
def test_the_batches_and_states_are_those_of_a_run_without_threads(stored, tail, shuffle, parts):
    dataset, rng = stored(X, **STORAGE), np.random.default_rng(0)
    ours, plain = (build(dataset, tail, shuffle, num_workers=n, num_parts=parts) for n in (2, 0))
    for left_out in (0, 0, 1, 0, 3, 0):  # A loop that is left early carries no rows over.
        for _ in range(len(plain) - left_out):
            batch = ours.next()
            same(batch.index, plain.next().index)
            same(batch.data[0], X[batch.index])
            time.sleep(0.002 * (rng.random() < 0.1))
        assert ours.state_dict() == plain.state_dict()
        ours.reset()
        plain.reset()


def test_no_transform_runs_for_an_epoch_that_never_starts(stored):
    calls = []
    it = build(stored(X, **STORAGE), transform=lambda arrays, rng: calls.append(1) or arrays)
    assert len(slow_epoch(it)) == len(calls)


def test_an_error_waits_for_its_own_epoch_and_batch(stored):
    first, second = (
        NDArrayIter(X, None, 10, True, "keep", seed=1, num_parts=2, part_index=0) for _ in "ab"
    )
    second.set_epoch(1)
    place = next(place for place in range(20, 99) if second.idx[place] not in first.idx)

    def write(file):
        dataset = file.create_dataset("x", data=X, **STORAGE)
        dataset.id.write_direct_chunk((int(second.idx[place]), 0), b"damaged")

    it = build(stored(write), num_parts=2, buffer_bytes=2 * 70 * X[0].nbytes)
    slow_epoch(it)
    it.reset()
    for batch in range(place // 10):
        same(it.next().data[0], X[second.idx[10 * batch :][:10]])
    with pytest.raises(OSError, match="damaged"):
        it.next()


def test_files_are_checked_again_when_the_epoch_starts(tmp_path):
    for number, rows in enumerate(np.array_split(X, 20)):  # Too many to be held open.
        with h5py.File(tmp_path / f"{number:02}.h5", "w") as file:
            file.create_dataset("x", data=rows, **STORAGE)
    it = build(open_hdf5(tmp_path / "*.h5", "x"))
    slow_epoch(it)
    for path in tmp_path.iterdir():
        os.utime(path, ns=(0, 0))
    it.reset()
    with pytest.raises(OSError, match=r"changed|written"):
        it.next()


def test_edits_between_epochs_are_seen(stored):
    labels = np.zeros(len(X))
    writable = stored(X, reopen={"mode": "r+"}, **STORAGE)
    its = build(writable), NDArrayIter(stored(X, **STORAGE), labels, 10, True, **OPTIONS)
    for it in its:
        slow_epoch(it)
    writable[:], labels[:] = 9, 9
    assert all((batch.data[0] == 9).all() for batch in its[0])
    assert all((batch.label[0] == 9).all() for batch in its[1])


def test_the_users_own_objects_see_no_epoch_early(stored):
    class Sampler(list):
        draws = 0

        def __iter__(self):
            self.draws += 1
            return super().__iter__()

    lazy, sampler = Lazy(X, chunks=(1, 1024)), Sampler(range(len(X)))
    lazy.read_only = True
    it = build(lazy)
    lazy.keys.clear()
    slow_epoch(it)
    assert sum(map(len, lazy.keys)) == len(X)
    dataset = ArrayDataset(stored(X, **STORAGE))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ndbatch.data_loader.BUFFER_BYTES", OPTIONS["buffer_bytes"])
        slow_epoch(DataLoader(dataset, 10, sampler=sampler))
    assert sampler.draws == 1


def test_an_array_like_that_is_kept_in_the_buffer_sees_no_epoch_early(stored):
    lazy = Lazy(np.arange(len(X)), chunks=(1,))
    lazy.read_only = True
    options = OPTIONS | {"num_parts": 2, "buffer_bytes": OPTIONS["buffer_bytes"] // 2}
    it = NDArrayIter(stored(X, **STORAGE), lazy, 10, True, "keep", **options)
    lazy.keys.clear()
    rows = np.concatenate([batch.index for batch in slow_epoch(it)])
    assert set(np.concatenate(lazy.keys)) == set(rows)


def test_an_edit_is_seen_in_a_file_that_cannot_be_checked(tmp_path):
    with h5py.File(path := tmp_path / "x.h5", "w") as file:
        offset = file.create_dataset("x", data=X).id.get_offset()
    with open(path, "r+b", 0) as stream, h5py.File(stream, "r") as file:
        it = build(file["x"], shuffle=False)
        slow_epoch(it)
        os.pwrite(stream.fileno(), (X + 1).tobytes(), offset)
        same(np.concatenate([batch.data[0] for batch in it]), X + 1)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_while_a_thread_draws_an_order_can_draw_its_own(monkeypatch):
    inside, forked, shuffled = threading.Event(), threading.Event(), epoch.shuffled

    def held(*arguments):
        if threading.current_thread() is not threading.main_thread():
            inside.set()
            forked.wait()
        return shuffled(*arguments)

    def rows():
        return sum(len(batch.index) for batch in NDArrayIter(X, None, 10, True, "keep"))

    monkeypatch.setattr(epoch, "shuffled", held)
    (thread := threading.Thread(target=rows)).start()
    inside.wait()
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            os._exit(rows() != len(X))
        finally:
            os._exit(1)
    forked.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0
