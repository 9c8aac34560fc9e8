"""A user's script passes `mypy --strict` with no casts, and runs."""

import subprocess
import sys
import typing

import pytest

from ndbatch import DataLoader, NDArrayIter
from tests.support import ROOT, needs, python

SCRIPT = """
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

import ndbatch
from ndbatch import ArrayDataset, DataBatch, DataDesc, DataIter, DataLoader, Dataset, NDArrayIter
from ndbatch.batchify import Pad, Stack, Tuple

Sample = tuple[NDArray[np.float64], int]


class Typed(Dataset[Sample]):
    def __len__(self) -> int:
        return 4

    def __getitem__(self, index: int) -> Sample:
        return np.ones(index + 1), index


class Bare(Dataset):
    def __len__(self) -> int:
        return 1

    def __getitem__(self, key: str) -> str:
        return key


class Own(DataIter):
    def __init__(self) -> None:
        super().__init__(2)
        self.provide_label: list[DataDesc] = []

    @property
    def provide_data(self) -> list[DataDesc]:
        return [DataDesc("x", (2,))]

    def next(self) -> DataBatch:
        return DataBatch([np.ones(2)])


class Negated(NDArrayIter):
    def getdata(self) -> list[Any]:
        return [-array for array in super().getdata()]


def noisy(arrays: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
    return {"data": arrays["data"] + rng.random()}


def total(data: NDArray[np.float64]) -> float:
    return float(data.sum())


def count(loader: DataLoader[Sample], bare: DataLoader) -> int:
    return sum(len(y) for _, y in loader) + len(bare)


def filler(it: DataIter) -> Iterator[int]:
    print(it.batch_size, it.provide_data[0].name)
    for batch in it:
        yield batch.pad


x, backend, tail, shuffle = np.ones((6, 2)), "NUMPY".lower(), "PAD".lower(), "CHUNKS".lower()
for it in (
    NDArrayIter(x, None, 4, shuffle, tail, backend=backend, transform=noisy),
    NDArrayIter(x, transform=lambda arrays: {"data": -arrays["data"]}),
    NDArrayIter(x, transform=lambda arrays, rng: {"data": arrays["data"] * rng.random()}),
    Negated(ndbatch.view(x).windows(2)[1:].astype("float32")),
):
    with it as entered:
        print(total(**entered.peek()), dict(entered.next())["data"].shape, sum(filler(entered)))
        entered.load_state_dict(entered.state_dict())
with ndbatch.PrefetchingIter(ndbatch.ResizeIter(Own(), 2)) as wrapped:
    print(list(filler(wrapped)))
loader = DataLoader[Sample](Typed(), 2, collate_fn=Tuple(Pad(), Stack()), drop_last=True)
print(count(loader, DataLoader(Bare(), 1, sampler=["a"])), DataLoader(ArrayDataset(x), 2).next())
if TYPE_CHECKING:
    from typing_extensions import assert_type

    assert_type(Typed().filter(lambda _, y: y)[0], Sample)
    assert_type(next(iter(Typed().transform(lambda x, _: len(x)))), int)
    DataLoader(x, 2, prefetch_factor=2)  # type: ignore[arg-type]
"""


def test_the_script_runs():
    assert "[0, 0]" in python(SCRIPT)


@needs("mypy")
@pytest.mark.once
def test_the_script_passes_a_strict_check(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    # Checking our own adapters is for `make lint`, and reading the frameworks takes minutes.
    (config := tmp_path / "mypy.ini").write_text(
        "[mypy]\nfollow_imports = silent\n[mypy-torch.*,jax.*]\nfollow_imports = skip\n"
    )
    options = ["--strict", f"--config-file={config}", f"--cache-dir={tmp_path / 'cache'}"]
    done = subprocess.run(
        [sys.executable, "-m", "mypy", *options, script], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    ("door", "argument", "value"),
    [
        (NDArrayIter, "backend", "jax"),
        (NDArrayIter, "last_batch_handle", "roll_over"),
        (NDArrayIter, "shuffle", "chunks"),
        (DataLoader, "backend", "torch"),
        (DataLoader, "last_batch", "discard"),
    ],
)
def test_the_annotations_list_the_values_for_editors(door, argument, value):
    members = typing.get_args(typing.get_type_hints(door.__init__)[argument])
    assert str in members and any(value in typing.get_args(member) for member in members)
