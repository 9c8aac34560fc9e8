"""What a worker process sees of its dataset: its edits, its generators and its files."""

import pytest

from ndbatch import DataLoader
from tests.support import needs
from tests.workers.test_pools import PROCESSES


@pytest.mark.parametrize("kind", PROCESSES)
def test_workers_see_each_epochs_dataset_unless_they_persist(run, kind):
    code = """
        for persistent in (False, True):
            samples = [1, 2]
            with DataLoader(samples, 2, persistent_workers=persistent, **options) as loader:
                list(loader)
                samples[0] = 10
                print(len(workers()), [*loader][0][0])
    """
    assert run(code, kind) == ["0", "10", "2", "1"]


def test_persistent_workers_never_pair_a_writable_files_old_rows_with_its_new_ones(run):
    code = """
        file, storage = h5py.File("a.h5", "w"), {"chunks": True, "compression": 1}
        ragged = file.create_dataset("ragged", (8,), h5py.vlen_dtype("i4"), **storage)
        labels = file.create_dataset("labels", (8,), "i4", **storage)
        wide = file.create_dataset("wide", (8, 9), "i4", chunks=(1, 9), compression=1)
        for row in range(8):
            ragged[row] = [0, 0]
        dataset = ArrayDataset(ragged, labels, wide).transform(lambda *sample: np.hstack(sample))
        with DataLoader(dataset, 4, True, persistent_workers=True, **options) as loader:
            for value in range(3):
                for row in range(8):
                    ragged[row], labels[row], wide[row] = [value] * 2, value, value
                print(*np.unique(list(loader)))
    """
    assert run(code, "fork") == ["0", "1", "2"]


@pytest.mark.parametrize("kind", PROCESSES)
def test_worker_init_fn_sets_up_each_worker_in_each_epoch(run, kind):
    code = """
        def init(number):
            os.environ["NUMBER"] = f"{number}:{os.getpid()}"
        dataset = ArrayDataset(range(8)).transform(lambda _: os.environ["NUMBER"])
        loader = DataLoader(dataset, 2, worker_init_fn=init, **options)
        first, second = ({name for batch in loader for name in batch} for _ in range(2))
        print(first & second)
        print(*(len({name[0] for name in each} & {*"01"}) == len(each) for each in (first, second)))
    """
    assert run(code, kind) == ["set()", "True", "True"]


@needs("torch")
def test_torchs_worker_info_leads_worker_init_fn_to_the_dataset(run):
    code = """
        from torch.utils.data import get_worker_info
        def init(number):
            info = get_worker_info()
            info.dataset[0] = (info.id == number) * info.num_workers
        print(*DataLoader([0], 1, worker_init_fn=init, **options).next())
    """
    assert run(code, "fork") == ["2"]


def test_a_worker_init_fn_that_fails_is_the_loops_error(run):
    code = """
        try:
            list(DataLoader([0], 1, worker_init_fn=lambda number: 1 / 0, **options))
        except ZeroDivisionError:
            print(len(workers()))
    """
    assert run(code, "fork") == ["0"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"worker_init_fn": print, "thread_pool": True}, "leave it out"),
        ({"worker_init_fn": 3}, "3"),
    ],
)
def test_a_worker_init_fn_that_cannot_run_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        DataLoader([0], 1, num_workers=1, **options)


@pytest.mark.parametrize("kind", PROCESSES)
def test_generators_that_a_dataset_holds_never_repeat_and_follow_the_seed(run, kind):
    code = """
        import random, torch
        named = np.random.default_rng(0)
        class Noisy:
            of_class = np.random.RandomState(0)
            def __init__(self):
                self.held = {"deep": [random.Random(0)]}
                self.torchs = torch.Generator().manual_seed(0)
            def __len__(self):
                return 16
            def __getitem__(self, _):
                torchs = torch.rand((), dtype=torch.float64, generator=self.torchs).item()
                return named.random(), self.of_class.rand(), self.held["deep"][0].random(), torchs
        def draws(seed, count=2, **more):
            with DataLoader(Noisy(), 2, num_workers=count, seed=seed, **more) as loader:
                return np.ravel([*loader.repeat(2)])
        first = draws(0, 1, persistent_workers=True)
        print(len(set(first)))
        if sys.argv[1] == "fork":  # Each new interpreter takes seconds to import torch.
            assert (first == draws(0)).all() and not set(first) & set(draws(1))
    """
    pytest.importorskip("torch")
    assert run(code, kind) == ["128"]


def test_nor_do_generators_that_it_spawns_or_makes_when_first_read(run):
    code = """
        class Late:
            seeds, own = np.random.SeedSequence(0), None
            def __len__(self):
                return 16
            def __getitem__(self, _):
                self.own = self.own or np.random.default_rng(0)
                parents = self.seeds, self.own.bit_generator._seed_seq
                spawned = [np.random.default_rng(each.spawn(1)[0]) for each in parents]
                return [each.random() for each in (self.own, *spawned)]
        print(len(set(np.ravel([*DataLoader(Late(), 2, **options).repeat(2)]))))
    """
    assert run(code, "fork") == ["96"]


@pytest.mark.parametrize("mode", ["rb", "r+b"])
def test_forked_workers_share_no_file_position_but_do_share_a_log(run, mode):
    code = f"""
        np.arange(64, dtype="u1").tofile("rows")
        log = open("log", "wb", buffering=0)
        class Seeking:
            file = open("rows", {mode!r}, buffering=0)
            def __len__(self):
                return 64
            def __getitem__(self, row):
                self.file.seek(row), time.sleep(0.002), log.write(b".")
                return self.file.read(1)[0]
        Seeking.file.seek(5)
        rows = np.concatenate([*DataLoader(Seeking(), 4, **options)])
        print((rows == range(64)).all(), Seeking.file.tell(), os.path.getsize("log"))
    """
    assert run(code, "fork") == ["True", "5", "64"]


@needs("netCDF4")
def test_forked_workers_read_a_classic_netcdf_file_and_a_zipped_zarr_array(run):
    pytest.importorskip("zarr", "3")
    code = """
        import netCDF4, zarr
        x = np.random.default_rng(0).random((256, 2048), np.float32)
        with netCDF4.Dataset("a.nc", "w", format="NETCDF3_CLASSIC") as file:
            file.createDimension("t", 256), file.createDimension("x", 2048)
            file.createVariable("u", "f4", ("t", "x"))[:] = x
        with zarr.storage.ZipStore("a.zip", mode="w") as store:
            zarr.create_array(store, data=x, chunks=(1, 2048))
        zipped = zarr.open_array(zarr.storage.ZipStore("a.zip", mode="r"), mode="r")
        for array in (netCDF4.Dataset("a.nc")["u"], netCDF4.Dataset("a.nc", "a")["u"], zipped):
            loader = DataLoader(ArrayDataset(array).transform(np.copy), 8, **options)
            print(all((np.concatenate([*loader]) == x).all() for _ in range(3)))
    """
    assert run(code, "fork") == ["True"] * 3


@needs("jax")
def test_a_shared_tensor_is_seen_by_new_interpreters_or_refused(run):
    pytest.importorskip("torch")
    code = """
        import torch
        epoch = torch.zeros(()).share_memory_()
        dataset = ArrayDataset([0]).transform(lambda _: int(epoch))
        loader = DataLoader(dataset, 1, num_workers=1)
        print(*([*loader][0][0] for _ in map(epoch.fill_, (1, 2))))
        try:
            list(DataLoader(dataset, 1, num_workers=1, persistent_workers=True))
        except TypeError as error:
            print("leave out persistent_workers" in str(error))
    """
    assert run(code, "after-jax") == ["1", "2", "True"]
