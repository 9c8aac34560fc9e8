"""Our iterators as torch's `DataLoader`, for Lightning, Fabric, accelerate and their kin."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

from ndbatch import arguments
from ndbatch.loader import Loader
from ndbatch.trainers import DealtEpochs, Epochs, Share, recover_state

try:
    from torch.utils import data
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"ndbatch.torch needs torch ({error}). Run `pip install torch`.", name=error.name
    ) from None

__all__ = ["DataLoader"]

_RESUMING = (
    "accelerate reads this loader, and fetches ahead, so it has no state of its own. Resume with "
    "set_epoch(epoch) and accelerator.skip_first_batches() on the prepared loader."
)


class DataLoader(data.DataLoader[Any]):
    """An `NDArrayIter` or an `ndbatch.DataLoader` for torch's trainers, which divide its rows.

    It gives torch tensors, has a position of its own, and delivers the tail "pad" as "keep".

    >>> from ndbatch import NDArrayIter
    >>> list(DataLoader(NDArrayIter({"x": [1, 2, 3]}, None, 2), collate_fn=dict))
    [{'x': tensor([1, 2])}, {'x': tensor([3])}]

    Args:
        it: The iterator. Its own arguments choose the batch size, the order and the workers.
        collate_fn: A function of each whole batch.
        rebuilt: What Lightning and Fabric pass when they make the loader again for one rank.
    """

    def __init__(
        self, it: Loader[Any], collate_fn: Callable[[Any], Any] | None = None, **rebuilt: Any
    ) -> None:
        if collate_fn is not None:
            arguments.function("collate_fn", collate_fn, "a function of a batch, such as dict")
        self.it, self._rows = it, _rows_for(it, rebuilt)
        whole = self._rows.epochs.share.whole
        positions = (_Shuffled if whole.random else _InOrder)(self._rows)
        # Lightning's own batch sampler tells its prediction writers which rows a batch has.
        self._followed = None if whole.sampled else rebuilt.get("batch_sampler")
        batching: dict[str, Any] = {"batch_sampler": self._followed}
        if self._followed is None:
            batching = {"sampler": positions, "drop_last": whole.tail == "discard"}
            batching["batch_size"] = whole.batch_size
        super().__init__(self._rows, collate_fn=collate_fn or _as_it_is, **batching)
        # Fabric's wrapper has a loader's attributes, and none of its methods.
        vars(self).update(state_dict=self._rows.save, load_state_dict=self._rows.load)

    def __len__(self) -> int:
        return len(self._rows.epochs)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        followed = iter(() if self._followed is None else self._followed)
        # Not a generator: one of those that has raised goes on to report the end of the epoch.
        return map(partial(self._collated, followed), self._rows.epochs.loop())

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the batches taken, as plain values. All ranks give the same."""
        return self._rows.save()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved position. If it is refused, nothing changes."""
        self._rows.load(state)

    def _collated(self, followed: Iterator[Any], batch: Any) -> Any:
        next(followed, None)
        try:
            return self.collate_fn(batch)
        except StopIteration as error:  # It would look like the end of the epoch.
            raise RuntimeError("collate_fn raised StopIteration") from error


class _Rows(data.Dataset[Any]):
    """The loader's `dataset`. It holds the position, since that is all that accelerate keeps."""

    def __init__(self, epochs: Epochs) -> None:
        self.epochs, self.dealt = epochs, DealtEpochs(epochs.share)

    def __len__(self) -> int:
        return self.epochs.share.whole.size

    def __getitem__(self, index: object) -> NoReturn:
        raise TypeError("This dataset gives only whole batches, in order. Iterate over its loader.")

    def __getitems__(self, positions: Sequence[int]) -> Any:
        if not self.epochs.untouched:
            raise ValueError(_RESUMING)
        return self.dealt.batch(self, positions)

    def set_epoch(self, epoch: int) -> None:
        """Tell both kinds of loop, since either may follow."""
        if self.epochs.unstarted:
            recover_state(self, self.epochs.check)
        self.dealt.set_epoch(epoch)
        self.epochs.set_epoch(epoch)

    def save(self) -> dict[str, Any]:
        if self.dealt.used:
            raise ValueError(_RESUMING)
        return self.epochs.state_dict()

    def load(self, state: Mapping[str, Any]) -> None:
        if self.dealt.used:
            raise ValueError(_RESUMING)
        self.epochs.load_state_dict(state)


class _Shuffled(data.Sampler[int]):
    """The loader's `sampler`: the epoch's positions. The order of the rows is the iterator's.

    It is no `RandomSampler`, which accelerate would replace with one of its own.
    """

    def __init__(self, rows: _Rows) -> None:
        self.data_source = rows

    def __len__(self) -> int:
        return len(self.data_source)

    def __iter__(self) -> Iterator[int]:
        return self.data_source.dealt.positions()

    def set_epoch(self, epoch: int) -> None:
        """Start the trainer's `epoch`."""
        self.data_source.set_epoch(epoch)


class _InOrder(_Shuffled, data.SequentialSampler):  # type: ignore[misc]
    """The same, where Lightning has no shuffle to turn off."""


def _rows_for(it: Loader[Any], rebuilt: Mapping[str, Any]) -> _Rows:
    """Return the dataset for a new loader, or for one that a trainer rebuilds with its sampler."""
    share, batches = Share(it), rebuilt.get("batch_sampler")
    sampler = rebuilt.get("sampler") if batches is None else getattr(batches, "sampler", None)
    if not rebuilt:
        return _Rows(Epochs(share))
    if (earlier := _rows_behind(sampler)) is None or rebuilt.get("shuffle"):
        name = next(iter(rebuilt))
        raise TypeError(
            f"ndbatch.torch.DataLoader got the argument {name!r}, and takes only an iterator and "
            "collate_fn. Give the iterator its batch_size, shuffle, num_workers and the like."
        )
    share = earlier.epochs.share
    if isinstance(sampler, data.DistributedSampler):
        share = replace(share, asked=(sampler.num_replicas, sampler.rank))
    elif type(sampler) is data.SequentialSampler:  # This is `overfit_batches`.
        share = replace(share, unshuffled=True)
    return _Rows(Epochs(replace(share, predicting=batches is not None), earlier.epochs))


def _rows_behind(sampler: Any) -> _Rows | None:
    """Return the dataset of the loader that a trainer has made a sampler for."""
    inner = getattr(sampler, "dataset", sampler)
    inner = getattr(inner, "_sampler", inner)  # Lightning wraps a sampler that it does not know.
    inner = getattr(inner, "data_source", inner)
    return inner if isinstance(inner, _Rows) else None


def _as_it_is(batch: Any) -> Any:
    return batch
