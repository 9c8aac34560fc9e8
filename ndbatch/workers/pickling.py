"""Pickling for worker processes: lambdas and closures go out, and their classes come back."""

from __future__ import annotations

import io
import os
import pickle
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import cloudpickle
import numpy as np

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


def adopt_classes(classes: dict[int, type] | None = None) -> None:
    """In a worker: learn the parent's numbers for the `classes`, or for those inherited."""
    classes = dict(_BY_NUMBER) if classes is None else classes
    _NUMBER_OF.update({id(cls): (number, cls) for number, cls in classes.items()})


def dump_job(job: object, reducer: Reducer) -> bytes:
    """Pickle what a new interpreter is to run."""
    file = io.BytesIO()
    pickler = _Outward(file, reducer)
    pickler.dump(job)
    pickler.dump(dict(pickler.classes))  # The same pickler, so these are references.
    _BY_NUMBER.update(pickler.classes)
    return file.getvalue()


def load_job(payload: bytes) -> Any:
    """Return what `dump_job` was given."""
    unpickler = pickle.Unpickler(io.BytesIO(payload))
    job = unpickler.load()
    adopt_classes(unpickler.load())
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


def load_result(parts: list[Any]) -> Any:
    """Return what `dump_result` was given."""
    return pickle.loads(parts[0], buffers=parts[1:])


class _Outward(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, reducer: Reducer) -> None:
        super().__init__(file, 5)
        self._reducer = reducer
        self.classes: dict[int, type] = {}

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type) and _travels_by_value(obj):
            self.classes[id(obj)] = obj
        reduced = _reduce_mapped(obj) if isinstance(obj, np.ndarray) else self._reducer(obj)
        return super().reducer_override(obj) if reduced is NotImplemented else reduced


class _Homeward(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type) and id(obj) in _NUMBER_OF:
            return _numbered, _NUMBER_OF[id(obj)][:1]
        if isinstance(obj, BaseException) and _own_constructor(type(obj)):
            # pickle would call the class with the arguments that it passed to its base.
            return _exception, (type(obj), obj.args), vars(obj)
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


def _own_constructor(cls: type) -> bool:
    in_python = [hasattr(getattr(cls, name), "__code__") for name in ("__init__", "__reduce__")]
    return in_python == [True, False]


def _numbered(number: int) -> type:
    return _BY_NUMBER[number]


def _exception(cls: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    error = cls.__new__(cls, *args)
    error.args = args
    return error


def _tensor(array: Any) -> Any:
    return __import__("torch").from_numpy(array)


def _reduce_mapped(array: Any) -> Any:
    """Send a view of an `np.memmap` as its place in the file."""
    whole = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    path = getattr(whole, "filename", None) if isinstance(whole, np.memmap) else None
    if not (path and array.size and whole.mode != "c" and os.path.exists(path)):
        return NotImplemented
    view = (array.shape, array.dtype, array.ctypes.data - whole.ctypes.data, array.strides)
    return _mapped, (os.fspath(path), whole.offset, whole.nbytes, *view)


def _mapped(path: str, offset: int, size: int, shape: Any, dtype: Any, *place: Any) -> Any:
    return np.ndarray(shape, dtype, np.memmap(path, np.uint8, "c", offset, (size,)), *place)
