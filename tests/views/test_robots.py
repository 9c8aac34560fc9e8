"""Episodes of a robot: 2 observed frames, 16 actions, and the mask of their padding."""

import io

import h5py
import numpy as np
import pytest

from ndbatch import DataLoader, NDArrayIter, open_hdf5
from tests.support import python, same, through_json
from tests.views.oracle import windows_of

PAD = (1, 7)


def episodes(count, longest=40):
    rng = np.random.default_rng(0)
    return [
        (rng.integers(0, 255, (n, 6, 6, 3), np.uint8), rng.random((n, 7), np.float32))
        for n in rng.integers(5, longest, count)
    ]


def write_robomimic(path, demos):
    with h5py.File(path, "w") as file:
        for number, (images, actions) in enumerate(demos):
            file[f"data/demo_{number}/actions"] = actions
            file.create_dataset(f"data/demo_{number}/obs/image", data=images, compression="gzip")
        file["mask/train"] = np.array([f"demo_{n}" for n in range(len(demos)) if n % 4], "S")


def steps(path, key, chosen=None):
    demos = open_hdf5(path, [f"data/{name}/{key}" for name in chosen or ["demo_*"]])
    return demos.windows(16, episodes=demos.segments, pad=PAD)


@pytest.mark.parametrize("shuffle", [True, "chunks"])
def test_a_robomimic_split_is_shared_by_two_parts_and_resumed_mid_epoch(tmp_path, shuffle):
    write_robomimic(path := tmp_path / "robot.h5", demos := episodes(24))
    train = open_hdf5(path, "mask/train").read().tolist()
    images, actions = steps(path, "obs/image", train)[:, :2], steps(path, "actions", train)

    def part(index):
        options = {"seed": 1, "num_parts": 2, "part_index": index, "buffer_bytes": 30_000}
        labels = {"action": actions, "real": actions.mask}
        return NDArrayIter({"image": images}, labels, 8, shuffle, **options)

    kept = [demo for number, demo in enumerate(demos) if number % 4]
    frames = windows_of([demo[0] for demo in kept], 16, pad=PAD)[0][:, :2]
    moves, real, counts = windows_of([demo[1] for demo in kept], 16, pad=PAD)
    assert actions.segments == counts and 0 in counts
    seen = []
    for index in range(2):
        stopped, resumed = part(index), part(index)
        assert f"{counts.count(0)} of 18 episodes are too short" in stopped.explain()
        batches = [stopped.next() for _ in range(5)]
        resumed.load_state_dict(through_json(stopped.state_dict()))
        for batch in [*batches, *resumed]:
            for found, expected in zip(batch, (frames, moves, real), strict=True):
                same(found, expected[batch.index])
            seen += batch.index[batch.mask].tolist()
    assert sorted(seen) == list(range(len(moves)))


def test_a_mask_of_rows_splits_by_episode_too(tmp_path):
    write_robomimic(path := tmp_path / "robot.h5", demos := episodes(9))
    actions = open_hdf5(path, "data/demo_*/actions")
    held_out = actions[np.repeat(np.arange(9) % 3 == 0, actions.segments)]
    found = held_out.windows(4, episodes=held_out.segments, pad=(0, 3), pad_value=0)
    expected, real, _ = windows_of([demo[1] for demo in demos[::3]], 4, 1, (0, 3), 0)
    same(found.read(), expected)
    same(found[5:, 1::2].mask.read(), real[5:, 1::2])


@pytest.mark.parametrize("variable", [False, True])
def test_act_files_give_their_jpeg_frames_byte_for_byte(tmp_path, variable, workers):
    image, frames = pytest.importorskip("PIL.Image"), []
    for number, (images, actions) in enumerate(episodes(5, 12)):
        files = [io.BytesIO() for _ in images]
        for pixels, file in zip(images, files, strict=True):
            image.fromarray(pixels).save(file, "JPEG")
        frames.append(np.array([file.getvalue() for file in files], object))
        with h5py.File(tmp_path / f"episode_{number}.hdf5", "w") as file:
            # Each file pads its frames to a width of its own.
            stored = frames[-1].astype(f"S{1000 + number * variable}")
            file.update({"observations/images/top": stored, "action": actions})
    top = open_hdf5(tmp_path / "episode_*.hdf5", "observations/images/top").astype(bytes)
    pairs = top.windows(2, episodes=top.segments, pad=(1, 0))
    expected = windows_of(frames, 2, pad=(1, 0))[0]
    assert all(b"\0" in frame for frame in expected[:, 0])
    for batch in NDArrayIter(pairs, None, 7, True, buffer_bytes=20_000):
        assert batch.data[0].tolist() == expected[batch.index].tolist()
    with DataLoader(top, 1, batchify_fn=list, **workers) as loader:
        assert [frame for (frame,) in loader] == np.concatenate(frames).tolist()


@pytest.mark.once
@pytest.mark.parametrize("layout", ["groups", "files"])
def test_two_thousand_episodes_are_read_under_a_low_descriptor_limit(tmp_path, layout):
    for numbers in np.arange(2000).reshape((-1, 1) if layout == "files" else (1, -1)):
        with h5py.File(tmp_path / f"{numbers[0]}.h5", "w") as file:
            for number in numbers:
                file[f"demo_{number}/actions"] = np.full((9, 2), number)
    code = """
        import resource, sys
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        from ndbatch import NDArrayIter, open_hdf5
        demos = open_hdf5(sys.argv[1], "demo_*/actions")
        actions = demos.windows(16, episodes=demos.segments, pad=(1, 7))
        it = NDArrayIter(actions[:, :2], [actions, actions.mask], 500, True, num_workers=4)
        print(sum((b.label[0] == b.index[:, None, None] // 2).all((1, 2)).sum() for b in it))
    """
    assert python(code, tmp_path / "*.h5").strip() == "4000"
