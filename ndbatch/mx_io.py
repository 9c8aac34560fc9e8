"""MXNet's other iterators, without MXNet, and loops that go through a subclass's own methods."""

from __future__ import annotations

import copy
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, TypeVar

from ndbatch import arguments
from ndbatch.batch import DataBatch, DataDesc, Schema, given_mask, listed
from ndbatch.loader import Loader, stream_of
from ndbatch.stream import Cursor
from ndbatch.text import a_type
from ndbatch.workers import Call, ThreadPool

# --------------------------------------------------------------------------------------------------
# MXNet's `DataIter`, and `ResizeIter`, without MXNet.


class DataIter:
    """The base of your own iterators. A loop does not start an epoch: `reset()` does.

    Write `next()`, or else `iter_next()` and `getdata()`, with `getlabel()`, `getpad()` and
    `getindex()` if you have those. Set `provide_data` and `provide_label` for whoever needs them.

    >>> class Countdown(DataIter):
    ...     left = 3
    ...     def iter_next(self):
    ...         self.left -= 1
    ...         return self.left > 0
    ...     def getdata(self):
    ...         return [self.left]
    >>> [batch.data for batch in Countdown()]
    [[2], [1]]
    """

    # A subclass may make these attributes or properties.
    batch_size: Any
    provide_data: Any
    provide_label: Any

    def __init__(self, batch_size: int = 0) -> None:
        self.batch_size = batch_size

    def __iter__(self) -> Iterator[DataBatch]:
        return self

    def __next__(self) -> DataBatch:
        return self.next()

    def reset(self) -> None:
        """Start the next epoch."""

    def next(self) -> DataBatch:
        """Return the next batch, or raise StopIteration at the end of the epoch."""
        if not self.iter_next():
            raise StopIteration
        return DataBatch(self.getdata(), self.getlabel(), self.getpad(), self.getindex())

    def iter_next(self) -> bool:
        """Move to the next batch. Return whether there is one."""
        return False

    def getdata(self) -> Any:
        """Return the current batch's list of data arrays."""

    def getlabel(self) -> Any:
        """Return its list of labels."""

    def getpad(self) -> Any:
        """Return the number of filler rows at its end."""

    def getindex(self) -> Any:
        """Return the source row at each of its positions."""


class Wrapper(DataIter):
    """An iterator over `inner`, whose `iter_next()` leaves a whole batch in `current_batch`."""

    def __init__(self, inner: Any, data_descs: list[Any]) -> None:
        first = data_descs[0]
        axis = max(0, DataDesc.get_batch_axis(getattr(first, "layout", None)))
        super().__init__(getattr(inner, "batch_size", 0) or first[1][axis])
        self.current_batch: Any = None
        if hasattr(inner, "default_bucket_key"):
            self.default_bucket_key = inner.default_bucket_key

    def next(self) -> DataBatch:
        if not self.iter_next():
            raise StopIteration
        batch: DataBatch = self.current_batch
        own = any(getattr(type(self), name) is not getattr(Wrapper, name) for name in GETTERS)
        return through_getters(self, batch) if own else batch

    def getdata(self) -> Any:
        return self._taken().data

    def getlabel(self) -> Any:
        return getattr(self._taken(), "label", None)

    def getpad(self) -> Any:
        return getattr(self._taken(), "pad", None)

    def getindex(self) -> Any:
        return getattr(self._taken(), "index", None)

    def _taken(self) -> Any:
        if self.current_batch is None:
            raise RuntimeError("No batch has been taken. Call iter_next() first.")
        return self.current_batch


class ResizeIter(Wrapper):
    """Epochs of `size` batches from `data_iter`, which is reset whenever it runs out.

    With `reset_internal=False`, a new epoch goes on in `data_iter` from where the last one ended.

    >>> from ndbatch import NDArrayIter
    >>> [batch.data[0].tolist() for batch in ResizeIter(NDArrayIter([1, 2, 3, 4], None, 2), 3)]
    [[1, 2], [3, 4], [1, 2]]
    """

    def __init__(self, data_iter: Any, size: int, reset_internal: bool = True) -> None:
        self.size = arguments.integer("size", size, 0)
        self.reset_internal = arguments.flag("reset_internal", reset_internal)
        self.provide_data, self.provide_label = descriptors("data_iter", data_iter).values()
        super().__init__(data_iter, self.provide_data)
        self.data_iter, self.cur = data_iter, 0

    def __len__(self) -> int:
        return self.size

    def __copy__(self) -> ResizeIter:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), data_iter=copy.copy(self.data_iter))
        return twin

    def reset(self) -> None:
        """Start the next epoch, and with `reset_internal` that of `data_iter` too."""
        self.cur = 0
        if self.reset_internal:
            self.data_iter.reset()

    def iter_next(self) -> bool:
        """Move to the next batch. Return whether there is one."""
        if self.cur >= self.size:
            return False
        if (batch := next_or_none(self.data_iter)) is None:
            self.data_iter.reset()
            if (batch := next_or_none(self.data_iter)) is None:
                raise RuntimeError(
                    f"data_iter has no batch even after reset(), so ResizeIter gave only "
                    f"{self.cur} of size={self.size}. Make its reset() start it again."
                )
        self.current_batch = batch
        self.cur += 1
        return True


def descriptors(argument: str, it: Any) -> dict[str, list[Any]]:
    """Return the descriptors of an iterator's "data" and "label", or raise if it is no iterator."""
    stepped = callable(getattr(it, "next", None)) and callable(getattr(it, "reset", None))
    if not (stepped and (data := getattr(it, "provide_data", None))):
        raise TypeError(
            f"{argument} is {a_type(it)}. Pass an object with next(), reset() and "
            "provide_data, such as an NDArrayIter."
        )
    return {"data": list(data), "label": list(getattr(it, "provide_label", None) or ())}


def next_or_none(it: Any) -> Any:
    """Return an iterator's next batch, or None at the end of its epoch."""
    try:
        batch = it.next()
    except StopIteration:
        return None
    if batch is None:
        raise TypeError(
            f"{type(it).__name__}.next() returned None. Return a DataBatch, or raise StopIteration."
        )
    return batch


# --------------------------------------------------------------------------------------------------
# `PrefetchingIter`: other iterators, read one batch ahead on threads, side by side.

_Self = TypeVar("_Self", bound="PrefetchingIter")
_Renames = Sequence[Mapping[str, str]] | None
_ROLES = ("data", "label")


class PrefetchingIter(Wrapper):
    """The batches of one iterator, or of several side by side, each read one ahead on a thread.

    `rename_data` and `rename_label` are lists with a dict from old names to new for each iterator.

    >>> from ndbatch import NDArrayIter
    >>> iters = [NDArrayIter([1, 2], None, 2), NDArrayIter([3, 4], None, 2)]
    >>> [dict(batch) for batch in PrefetchingIter(iters, [{"data": "a"}, {"data": "b"}])]
    [{'a': array([1, 2]), 'b': array([3, 4])}]
    """

    def __init__(
        self, iters: Any, rename_data: _Renames = None, rename_label: _Renames = None
    ) -> None:
        self.iters = list(iters) if isinstance(iters, list | tuple) else [iters]
        if not self.iters:
            raise ValueError("iters is empty. Pass an iterator, or a list of them.")
        if len(set(map(id, self.iters))) < len(self.iters):
            raise ValueError(
                "iters has one iterator twice, and two threads would share its batches. "
                "Build one for each place."
            )
        given = [descriptors(f"iters[{place}]", it) for place, it in enumerate(self.iters)]
        super().__init__(self.iters[0], given[0]["data"])
        # What each iterator gives to the batches' data, and to their labels.
        self._shares = {
            role: _shares(role, renames, [each[role] for each in given])
            for role, renames in zip(_ROLES, (rename_data, rename_label), strict=True)
        }
        # By place in `iters`: its next batch, None at its end, or the error that it raised.
        self._ahead: dict[int, Any] = {}
        self._pool: ThreadPool | None = None
        self._reading: list[Call[None]] = []
        self._closed, self._pid = False, 0

    @property
    def provide_data(self) -> list[Any]:
        """The descriptors of all the iterators' data, under their new names."""
        return [desc for share in self._shares["data"] for desc in share.renamed()]

    @property
    def provide_label(self) -> list[Any]:
        """The same for their labels."""
        return [desc for share in self._shares["label"] for desc in share.renamed()]

    def reset(self) -> None:
        """Drop what was read ahead, and reset every iterator."""
        self._wait()
        self._end_threads()
        self._ahead.clear()
        for it in self.iters:
            it.reset()

    def iter_next(self) -> bool:
        """Move to the next batch. Return whether there is one."""
        self._wait()
        if len(self._ahead) < len(self.iters):
            self._read_ahead()
            self._wait()
        try:
            batch = self._next_batch()
        except BaseException:
            self._end_threads()
            raise
        if batch is None:
            self._end_threads()
            return False
        self.current_batch, self._ahead = batch, {}
        self._read_ahead()
        return True

    def close(self) -> None:
        """End the threads. Your iterators stay open."""
        self._closed, self._ahead = True, {}
        self._end_threads()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            "A PrefetchingIter cannot be copied or pickled, because its iterators are ahead of it. "
            "Copy those before they are wrapped, and wrap the copies."
        )

    def _read_ahead(self) -> None:
        if self._pool is None:
            self._pool, self._pid = ThreadPool(len(self.iters)), os.getpid()
            self._close_pool = weakref.finalize(self, self._pool.close)
        # The threads get no reference to `self`, so that dropping it ends them.
        self._reading = self._pool.submit_all(
            partial(_read, self.iters, self._ahead, place) for place in range(len(self.iters))
        )

    def _wait(self) -> None:
        if self._closed:
            raise ValueError("The PrefetchingIter is closed. Build a new one.")
        if self._pool is None or not self._reading:
            return
        if self._pid != os.getpid():
            raise RuntimeError(
                "The PrefetchingIter was reading ahead when this process was forked, and its "
                "threads did not come along. Build it after the fork."
            )
        for call in self._reading:
            self._pool.result(call)
        self._reading = []

    def _end_threads(self) -> None:
        if self._pool is not None:
            self._pool, self._reading = None, []
            self._close_pool()

    def _next_batch(self) -> DataBatch | None:
        places = range(len(self.iters))
        for place in places:
            if isinstance(self._ahead[place], BaseException):
                raise self._ahead.pop(place)  # The others keep their batches, and stay in step.
        batches = [self._ahead[place] for place in places]
        if all(batch is None for batch in batches):
            return None
        _check_in_step(batches)
        return _side_by_side(batches, self._shares)


@dataclass(frozen=True)
class _Share:
    """One iterator's descriptors of data or of labels, and their new names."""

    descs: list[Any]
    names: Mapping[str, str]

    def renamed(self) -> list[Any]:
        """Return the descriptors under the new names, each of its own class: ours or MXNet's."""
        if not self.names:
            return self.descs
        return [
            type(desc)(self.names[desc.name], desc.shape, desc.dtype, desc.layout)
            if hasattr(desc, "layout")
            else (self.names[desc[0]], *desc[1:])
            for desc in self.descs
        ]


def _shares(role: str, renames: Any, descs: list[list[Any]]) -> list[_Share]:
    if renames is None:
        return [_Share(own, {}) for own in descs]
    listed = isinstance(renames, list | tuple) and len(renames) == len(descs)
    if not (listed and all(isinstance(names, Mapping) for names in renames)):
        raise TypeError(
            f"rename_{role}={renames!r} does not fit the {len(descs)} in iters. Pass a list with "
            "a dict from old names to new for each iterator."
        )
    for place, (own, names) in enumerate(zip(descs, renames, strict=True)):
        if missing := [desc[0] for desc in own if desc[0] not in names]:
            raise ValueError(
                f"rename_{role}[{place}] has no entry for {missing}. Give every name of "
                f"iters[{place}].provide_{role} a new one, which may be the same."
            )
    return [_Share(own, dict(names)) for own, names in zip(descs, renames, strict=True)]


def _read(iters: list[Any], ahead: dict[int, Any], place: int) -> None:
    if place not in ahead:
        try:
            ahead[place] = next_or_none(iters[place])
        except BaseException as error:
            ahead[place] = error


def _check_in_step(batches: list[Any]) -> None:
    if ended := [place for place, batch in enumerate(batches) if batch is None]:
        raise ValueError(
            f"iters[{ended[0]}] has ended before the others. Give the iterators one number of "
            "batches, with ResizeIter if need be."
        )
    if len(set(pads := [int(getattr(batch, "pad", 0) or 0) for batch in batches])) > 1:
        raise ValueError(
            f"The iterators' batches have pad={pads}, so their filler rows differ. Give them one "
            "number of rows and one batch_size, or use last_batch_handle='discard'."
        )


def _side_by_side(batches: list[Any], shares: dict[str, list[_Share]]) -> DataBatch:
    """Return one batch of all their arrays, with the first one's account of the rows."""
    arrays: dict[str, list[Any]] = {role: [] for role in _ROLES}
    names, layouts, lengths = [], [], dict[str, Any]()
    for role in _ROLES:
        for batch, share in zip(batches, shares[role], strict=True):
            arrays[role] += getattr(batch, role, None) or ()
            for desc in getattr(batch, f"provide_{role}", None) or share.descs:
                names.append(share.names.get(desc[0], desc[0]))
                layouts.append(getattr(desc, "layout", "NCHW"))
    for batch, *own in zip(batches, *shares.values(), strict=True):
        renames = {old: new for share in own for old, new in share.names.items()}
        for name, each in getattr(batch, "lengths", {}).items():
            lengths.setdefault(renames.get(name, name), each)
    data, label = arrays.values()
    named = len(names) == len(data) + len(label)
    keys = (getattr(batch, "bucket_key", None) for batch in batches)
    return DataBatch(
        data,
        label,
        getattr(batches[0], "pad", None),
        getattr(batches[0], "index", None),
        next((key for key in keys if key is not None), None),
        mask=given_mask(batches[0]),
        lengths=lengths,
        _schema=Schema(tuple(names), tuple(layouts), len(data)) if named else None,
    )


# --------------------------------------------------------------------------------------------------
# Going through a subclass's own `next()` and getters, as MXNet's loops do.

B = TypeVar("B")

GETTERS = frozenset({"getdata", "getlabel", "getpad"})
STEPS = GETTERS | {"next", "__next__"}


def overrides(subclass: type, base: type, methods: frozenset[str]) -> bool:
    """Say whether `subclass` has any of these methods of its own, and loops must call them.

    A class that has its own `__iter__` too is taken to make its changes there.
    """
    for owner in subclass.__mro__:
        if owner is base or "__iter__" in vars(owner):
            break
        if not methods.isdisjoint(vars(owner)):
            return True
    return False


def through_getters(it: Any, batch: B) -> B:
    """Return a copy of `batch`, which `it` has just taken, with what the getters make of it."""
    told: Any = copy.copy(batch)
    told.data, told.label = listed("getdata()", it.getdata()), listed("getlabel()", it.getlabel())
    if (pad := it.getpad() or 0) != (getattr(batch, "pad", 0) or 0):
        told.pad = pad
        vars(told).pop("mask", None)
    result: B = told
    return result


class SubclassCursor(Cursor[B]):
    """A loop whose batches come from `next(loader)`, up to `len(loader)` of them an epoch."""

    __slots__ = ("_left", "_loader")

    def __init__(self, loader: Loader[B], epochs: int | None) -> None:
        super().__init__(stream_of(loader), epochs)
        self._loader, self._left = loader, 0

    def __next__(self) -> B:
        while True:
            if opens := self._pass is None:
                self._enter()
                self._left = len(self._loader) - self._stream.current.taken
            else:
                self._check_not_overtaken()
            try:
                if self._left > 0:
                    return self._from_loader()
            except StopIteration:
                pass
            self._leave()
            if opens and self._epochs is None:
                raise RuntimeError(
                    f"{type(self._loader).__name__}.next() gave no batch in a new epoch, so "
                    "repeat() would never give one. Use a `for` and a reset() for each epoch."
                )
            self._epochs = self._epochs and self._epochs - 1

    def __getstate__(self) -> tuple[Any, ...]:
        return super().__getstate__(), self._loader, self._left

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        super().__setstate__(state[0])
        self._loader, self._left = state[1:]

    def __copy__(self) -> SubclassCursor[B]:
        twin = SubclassCursor(copy.copy(self._loader), self._epochs)
        twin.__setstate__((self._state_in(twin._stream), twin._loader, self._left))
        return twin

    def _from_loader(self) -> B:
        try:
            batch = next(self._loader)
        finally:
            if self._pass is not (current := self._stream.current):  # It called reset() itself.
                self._leave()
                self._pass = current
                current.loops += 1
        self._left, current.looped = self._left - 1, True
        return batch
