"""Going through a subclass's own `next()` and getters, as MXNet's loops do."""

from __future__ import annotations

import copy
from typing import Any, TypeVar

from ndbatch.batch import listed
from ndbatch.loader import Loader, stream_of
from ndbatch.stream import Cursor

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
