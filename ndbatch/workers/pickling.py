"""Pickling for worker processes: lambdas and closures go out, and their classes come back."""

from __future__ import annotations

import io
import pickle
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import cloudpickle
import numpy as np

from ndbatch.storage.bytes import reduce_array

#: Returns how to pickle an object that cannot pickle itself, or NotImplemented.
Reducer = Callable[[Any], Any]

# A class that cannot be imported travels by value, and would come back as a copy that `except`
# and `isinstance` do not know. So it comes back as the number that the parent has it under.
_BY_NUMBER: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()
# In a worker: by a class's id, that number and the class, which keeps the id from being reused.
_NUMBER_OF: dict[int, tuple[int, type]] = {}
# A buffer of this size is copied by itself, and not into the pickle and out again.
_LARGE_BYTES = 2**16


def note_inherited_classes() -> None:
    """In a parent that is about to fork: number the classes that its workers will share."""
    seen, waiting = set[int](), [object]
    while waiting:
        for cls in type.__subclasses__(waiting.pop()):
            if id(cls) not in seen:
                seen.add(id(cls))
                waiting.append(cls)
                if _travels_by_value(cls):
                    _BY_NUMBER[id(cls)] = cls


def dump_job(job: object, reducer: Reducer) -> bytes:
    """Pickle what a new interpreter is to run."""
    file = io.BytesIO()
    pickler = _Outward(file, reducer)
    pickler.dump(job)
    pickler.dump(dict(pickler.classes))  # The same pickler, so these are references.
    _BY_NUMBER.update(pickler.classes)
    return file.getvalue()


def adopt(job: Any) -> Any:
    """In a worker: return a job that was inherited, or the one that `dump_job` was given."""
    if isinstance(job, bytes):
        unpickler = pickle.Unpickler(io.BytesIO(job))
        job, classes = unpickler.load(), unpickler.load()
        _BY_NUMBER.update(classes)
    _NUMBER_OF.update({id(cls): (number, cls) for number, cls in _BY_NUMBER.items()})
    return job


def dump_result(result: object) -> list[memoryview]:
    """In a worker: return the pickle of `result`, and then the large buffers that it refers to."""
    file, buffers = io.BytesIO(), list[memoryview]()

    def small(buffer: pickle.PickleBuffer) -> bool:
        if large := buffer.raw().nbytes >= _LARGE_BYTES:
            buffers.append(buffer.raw())
        return not large

    _Homeward(file, 5, small).dump(result)
    return [file.getbuffer(), *buffers]


def load_result(frames: list[Any]) -> Any:
    """Return what `dump_result` was given."""
    return pickle.loads(frames[0], buffers=frames[1:])


def dump_error(error: BaseException) -> list[memoryview]:
    """In a worker: pickle the arguments of `with_notes`, as faithfully as can be done.

    pickle calls a class with the arguments that it passed to its base, which suits few of those
    that have a constructor of their own. So each way is tried out here first.
    """
    cls, notes = type(error), getattr(error, "__notes__", [])
    base = next(base for base in cls.__mro__ if base.__module__ == "builtins")
    declared = [name for each in cls.__mro__ for name in vars(each).get("__slots__", ())]
    state = {
        name: getattr(error, name) for name in (*vars(error), *declared) if hasattr(error, name)
    }
    for candidate in (
        error,
        _Reduced(_exception, (cls, base, base.__reduce__(error)[1], state)),  # type: ignore[call-arg]
        _Reduced(_exception, (cls, base, (str(error),), {})),
    ):
        with suppress(Exception):
            frames = dump_result((candidate, notes))
            twin = load_result(frames)[0]
            if type(twin) is cls and str(twin) == str(error):
                return frames
    return dump_result((RuntimeError(f"{cls.__name__}: {error}"), notes))


def with_notes(error: BaseException, notes: list[str]) -> BaseException:
    """Return `error` with the notes that a class's own way of pickling may have dropped."""
    if notes:
        vars(error)["__notes__"] = notes
    return error


class _Reduced:
    def __init__(self, *reduced: Any) -> None:
        self._reduced = reduced

    def __reduce__(self) -> Any:
        return self._reduced


class _Outward(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, reducer: Reducer) -> None:
        super().__init__(file, 5)
        self._reducer = reducer
        self.classes: dict[int, type] = {}

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type) and _travels_by_value(obj):
            self.classes[id(obj)] = obj
        reduced = reduce_array(obj) if isinstance(obj, np.ndarray) else self._reducer(obj)
        return super().reducer_override(obj) if reduced is NotImplemented else reduced


class _Homeward(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type) and id(obj) in _NUMBER_OF:
            return _numbered, _NUMBER_OF[id(obj)][:1]
        torch = sys.modules.get("torch")
        if torch and type(obj) is torch.Tensor:
            with suppress(RuntimeError, TypeError):  # torch's own way makes three more copies.
                return _tensor, (obj.numpy(),)
        return super().reducer_override(obj)


def _travels_by_value(cls: type) -> bool:
    name = getattr(cls, "__module__", None)
    module = sys.modules.get(name) if isinstance(name, str) and name != "__main__" else None
    defined_in_python = cls.__flags__ & (1 << 9)
    return bool(defined_in_python) and getattr(module, "__dict__", {}).get(cls.__name__) is not cls


def _numbered(number: int) -> type:
    return _BY_NUMBER[number]


def _exception(cls: type, base: Any, args: tuple[Any, ...], state: dict[str, Any]) -> Any:
    error = base.__new__(cls, *args)
    base.__init__(error, *args)
    for name, value in state.items():
        object.__setattr__(error, name, value)
    return error


def _tensor(array: Any) -> Any:
    return __import__("torch").from_numpy(array)
