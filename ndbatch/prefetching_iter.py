"""`PrefetchingIter`: other iterators, read one batch ahead on threads, side by side."""

from __future__ import annotations

import os
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, TypeVar

from ndbatch.batch import DataBatch, Schema, given_mask
from ndbatch.data_iter import Wrapper, descriptors, next_or_none
from ndbatch.workers import Call, ThreadPool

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
