"""`View`, and the functions that make one."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from ndbatch import arguments
from ndbatch.arrays import Array, DType
from ndbatch.lazy import cached_property
from ndbatch.mistakes import VIEW_MEMBERS
from ndbatch.reading.reader import SourceRows
from ndbatch.sources import hdf5, is_scalar
from ndbatch.sources.formats import in_bucket
from ndbatch.sources.named import Container
from ndbatch.text import a_type
from ndbatch.views.agreement import JOINS
from ndbatch.views.cache import cached
from ndbatch.views.concatenate import concatenated
from ndbatch.views.conversions import as_type, encoded, filled
from ndbatch.views.derived import Derived
from ndbatch.views.files import InFiles, containers_of, named_in
from ndbatch.views.index import indexed
from ndbatch.views.mapped import mapped
from ndbatch.views.open import open_recipes, read, require_fixed_codes
from ndbatch.views.patches import patch_mask_of, patched, positions_of
from ndbatch.views.recipe import Recipe, unlike_rows
from ndbatch.views.stored import given
from ndbatch.views.windows import mask_of, windowed


class View:
    """A lazy array whose rows are samples. `view`, `open_array` and `concat` make one.

    It reads nothing until it is iterated, and it is an input like any other.

    >>> steps = view(np.arange(12).reshape(6, 2))[:, 0].windows(3, stride=2)
    >>> steps.shape, steps[1].tolist(), steps[:, -1].read().tolist()
    ((2, 3), [4, 6, 8], [4, 8])
    """

    _recipe: Recipe

    def __init__(self) -> None:
        raise TypeError("A View is made by ndbatch.view(), open_array() or concat().")

    @property
    def shape(self) -> tuple[int, ...]:
        """The rows come first. Ragged rows have the shape `(n,)`."""
        return self._recipe.shape

    @property
    def dtype(self) -> DType:
        """The dtype of its values."""
        return self._recipe.dtype

    @property
    def segments(self) -> tuple[int, ...] | None:
        """The rows from each file, group or input that was joined, or each episode's windows."""
        segments = self._recipe.segments
        return None if segments is None else tuple(segments.tolist())

    @property
    def columns(self) -> list[Any] | None:
        """The names of its genes, columns or fields."""
        return self._recipe.columns

    @property
    def categories(self) -> list[Any] | None:
        """What its codes stand for."""
        require_fixed_codes(self._recipe.name, categories := self._recipe.categories)
        return categories.listed() if categories else None

    @property
    def mask(self) -> View:
        """For windows or patches: a view that is false on their padding."""
        if self._recipe.patches is not None:
            return _made(patch_mask_of(self._recipe))
        if not self._recipe.windows:
            raise AttributeError(
                f"{self!r} has no mask. Take that of .windows() or .patches(), before any map() or "
                "concat(), and join the masks."
            )
        return _made(mask_of(self._recipe))

    @property
    def positions(self) -> View:
        """For patches: a view of each one's row, and then its corner."""
        if self._recipe.patches is None:
            raise AttributeError(
                f"{self!r} has no positions. Take those of .patches(), before map()."
            )
        return _made(positions_of(self._recipe))

    @property
    def paths(self) -> tuple[str, ...]:
        """The files that `open_array` found. A URL is given without its secrets."""
        return self._in_files("paths").paths

    @property
    def key(self) -> str | tuple[str, ...] | None:
        """The key that `open_array` was given."""
        return self._in_files("key").key

    def astype(self, dtype: Any) -> View:
        """Return it cast by the rules of `dtype=`. `bytes` gives stored text undecoded.

        >>> view([1, 2]).astype("float32").read()
        array([1., 2.], dtype=float32)
        """
        return _made(as_type(_of_one_shape(self._recipe), dtype))

    def fillna(self, value: Any) -> View:
        """Return it with `value` in place of missing values and NaN.

        >>> view([1.0, np.nan]).fillna(0).read()
        array([1., 0.])
        """
        return _made(filled(_of_one_shape(self._recipe), value))

    def encode(self, categories: Iterable[Any] | None = None) -> View:
        """Return it as int64 codes into `categories`, with -1 for a missing value.

        Without a list, its values are read now, and sorted.

        >>> view(["dog", "cat"]).encode(["cat", "cow", "dog"]).read()
        array([2, 0])
        """
        return _made(encoded(_of_one_shape(self._recipe), categories))

    def windows(
        self,
        length: int,
        *,
        stride: int = 1,
        episodes: Sequence[int] | Array | str | None = None,
        pad: tuple[int, int] = (0, 0),
        pad_value: Any = None,
    ) -> View:
        """Return every `stride`-th window of `length` steps, in the shape `(n, length, ...)`.

        Args:
            episodes: Lengths that add up to `len(self)`. No window crosses an episode. "rows" makes
                each row an episode, with axis 1 as its time.
            pad: The steps to add before and after each episode.
            pad_value: What they hold. `None` repeats the episode's edge.

        >>> view([1, 2, 3, 4]).windows(2, episodes=[3, 1], pad=(1, 0)).read().tolist()
        [[1, 1], [1, 2], [2, 3], [4, 4]]
        """
        return _made(
            windowed(_of_one_shape(self._recipe), length, stride, episodes, pad, pad_value)
        )

    def patches(
        self,
        shape: Sequence[int],
        *,
        stride: int | Sequence[int] | None = None,
        at: Any = None,
        pad_value: Any = None,
    ) -> View:
        """Return boxes of `shape` from the last axes of each row. Earlier axes are left whole.

        Args:
            stride: How far apart they start, which is `shape` by default. On each axis one more
                patch is flush with the end.
            at: In place of that grid, a row and a corner for each patch.
            pad_value: What a patch holds outside its row. Without one, that is an error.

        >>> patches = view(np.arange(5)[None]).patches((2,))
        >>> patches.read().tolist(), patches.positions.read().tolist()
        ([[0, 1], [2, 3], [3, 4]], [[0, 0], [0, 2], [0, 3]])
        """
        return _made(patched(self._recipe, shape, stride, at, pad_value))

    def map(self, fn: Callable[..., Any], *others: Any) -> View:
        """Return what `fn` makes of its rows, and of the same rows of `others`.

        `fn` gets an array of some rows of each, and returns as many rows. It must treat each row by
        itself, and always in the same way.

        >>> view([1, 2]).map(lambda u, v: np.stack([u, v], 1), [30, 40]).read().tolist()
        [[1, 30], [2, 40]]
        """
        inputs = [as_recipe(each, title=f"others[{n}]") for n, each in enumerate(others)]
        return _made(mapped(fn, [*map(_of_one_shape, [self._recipe, *inputs])]))

    def cache(self, folder: Any, *, key: str | None = None) -> View:
        """Decode it once into files under `folder`, and return a view of the same values there.

        Later calls find the copy again, until the source's files change. An input that is not from
        `open_array` or a read-only h5py file needs a `key`, which you change with the data.

        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     view([1, 2]).cache(folder, key="v1").read()
        array([1, 2])
        """
        return _made(cached(self._recipe, folder, key))

    def read(self) -> Any:
        """Return a copy of all of it, as a numpy array, a scipy CSR matrix or a `Ragged`.

        >>> view(range(6))[::2].read()
        array([0, 2, 4])
        """
        return read(self._recipe)

    def __getitem__(self, key: Any) -> Any:
        count, recipe = len(self), self._recipe
        if recipe.unlike:
            return self._of_unlike_rows(*(key if isinstance(key, tuple) and key else [key]))
        if type(key) is not bool and isinstance(key, int | np.integer) and -count <= key < count:
            return self._samples.read([int(key) % count]).row(0)
        recipe, one_row = indexed(recipe, key)
        return _made(recipe)[0] if one_row else _made(recipe)

    def __iter__(self) -> Iterator[Any]:
        rows = range(len(self))
        if self._recipe.unlike:
            return map(self.__getitem__, rows)
        return map(self._samples.getter(rows, "loop"), rows) if rows else iter(())

    if not TYPE_CHECKING:  # Or a type checker would accept any name.

        def __getattr__(self, name: str) -> Any:
            if name in VIEW_MEMBERS:
                raise AttributeError(f"A View has no {name}. {VIEW_MEMBERS[name]}")
            return object.__getattribute__(self, name)  # Its error may be a property's own.

    def __len__(self) -> int:
        return len(self._recipe.rows)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if self._recipe.kind != "dense":
            raise TypeError(
                f"{self!r} is {self._recipe.kind}, so it is no numpy array. Use .read()."
            )
        if copy is False:
            raise ValueError(f"{self!r} has to be read, so it is no array without a copy.")
        return np.asarray(self.read(), dtype)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, View):
            return self._identity() == other._identity()
        if is_scalar(other) or isinstance(other, list | tuple | range) or hasattr(other, "shape"):
            self._refuse_arithmetic()
        return NotImplemented

    def _refuse_arithmetic(self, *operands: Any, **options: Any) -> NoReturn:
        raise TypeError(
            f"{self!r} is lazy, so it takes no arithmetic, and is not compared with values. Use "
            ".read() for all of it in memory, or .map(fn) for a view of the result."
        )

    # Left to themselves, numpy and pandas would read all of it without a word.
    __array_priority__ = __pandas_priority__ = 10_000
    __array_ufunc__ = __neg__ = __pos__ = __abs__ = __invert__ = _refuse_arithmetic
    __lt__ = __le__ = __gt__ = __ge__ = _refuse_arithmetic
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = _refuse_arithmetic
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = _refuse_arithmetic
    __pow__ = __matmul__ = __and__ = __or__ = __xor__ = _refuse_arithmetic
    __rpow__ = __rmatmul__ = __rand__ = __ror__ = __rxor__ = _refuse_arithmetic
    __lshift__ = __rshift__ = __divmod__ = _refuse_arithmetic
    __rlshift__ = __rrshift__ = __rdivmod__ = _refuse_arithmetic

    def __hash__(self) -> int:
        return hash(self._identity())

    def __getstate__(self) -> dict[str, Any]:
        return {"_recipe": self._recipe}

    def __repr__(self) -> str:
        recipe = self._recipe
        name = f"{recipe.stored.name}, {recipe.text}" if recipe.text else recipe.stored.name
        name = name if isinstance(recipe.stored, InFiles) else f"View of {name}"
        return f"<{name}: {self.shape} {self.dtype}>"

    @cached_property
    def _samples(self) -> SourceRows:
        """Its source is kept from one row to the next, but opens each file anew."""
        return SourceRows(*open_recipes([(self._recipe.name, self._recipe)], held_files=0))

    def _of_unlike_rows(self, rows: Any, *later: Any) -> Any:
        recipe, one_row = indexed(self._recipe, rows)
        some = _made(Recipe.of(stored := recipe.stored.of_rows(recipe.rows.chosen)))
        if later and stored.shapes:
            raise IndexError(
                f"The rows of {self!r} have different shapes, so only its first axis can be "
                "indexed. Choose rows of one shape, or take .patches(shape)."
            )
        return some[(0 if one_row else slice(None), *later)] if one_row or later else some

    def _identity(self) -> tuple[Any, ...]:
        return self._recipe.stored.identity, self._recipe.digest

    def _in_files(self, name: str) -> InFiles:
        stored = self._recipe.stored
        if not isinstance(stored := getattr(stored, "whole", stored), InFiles):
            raise AttributeError(f"{self!r} has no {name}, since it is not from open_array().")
        return stored


def view(input: Any, *, axis: int = 0, unpack: bool | None = None) -> View:
    """Return any input of `NDArrayIter` as a `View`. The options are those of `open_array`.

    >>> view(np.zeros((3, 100)), axis=-1)[:80, 1:]
    <View of ndarray, [:80, 1:]: (80, 2) float64>
    """
    return _made(as_recipe(input, _axis(axis), _unpack(unpack)))


def concat(inputs: Iterable[Any], *, join: str | None = None) -> View:
    """Return inputs of any kinds of storage end to end. Their columns are matched by name.

    `join` is for columns that differ: "inner" keeps the shared ones, "outer" all of a sparse
    matrix's. "position" ignores the names, and any difference in axes, units or packing.

    >>> both = concat([np.array([1, 2], "int8"), [0.5]])
    >>> both.read().tolist(), both.segments
    ([1.0, 2.0, 0.5], (2, 1))
    """
    one = hasattr(inputs, "shape") or isinstance(inputs, str | bytes | Mapping | set | frozenset)
    if one or not isinstance(inputs, Iterable):
        raise TypeError(f"concat() got {a_type(inputs)}. Pass a list of inputs.")
    recipes = [as_recipe(each, title=f"Input {n} of concat()") for n, each in enumerate(inputs)]
    if not recipes:
        raise ValueError("concat() got no inputs. Pass at least one.")
    return _made(concatenated([*map(_of_one_shape, recipes)], _join(join)))


def open_array(
    paths: Any,
    key: str | Sequence[str] | None = None,
    *,
    axis: int | None = 0,
    join: str | None = None,
    unpack: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> View:
    """Return an array in one file, or in many end to end, as a `View` that holds no file open.

    It reads HDF5 and its kin, zarr, `.npy` and `.npz`, here or at a URL. The paths and the key may
    each be a list, which is joined in the order given, or a glob, which is joined in natural order
    ("2.h5" before "10.h5").

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     for number in (1, 2):
    ...         np.save(f"{folder}/{number}.npy", np.zeros((5, 3)))
    ...     open_array(f"{folder}/*.npy").shape, open_array(f"{folder}/*.npy", axis=None).shape
    ((10, 3), (2, 5, 3))

    Args:
        key: The array's name in each file. `None` is the only one.
        axis: Where the rows are stored. `None` makes each array one row.
        join: As for `concat`.
        unpack: `None` gives the real values of a packed variable, and NaN for gaps in floats.
            True always gives floats, with NaN for every gap. False gives the stored values.
        storage_options: What fsspec needs for the URLs, such as credentials.
    """
    keys: Any = (*key,) if isinstance(key, list | tuple | np.ndarray) else key
    listed = isinstance(keys, tuple) and keys and all(isinstance(each, str) for each in keys)
    if not (listed or isinstance(keys, str | None)):
        raise TypeError(
            f"key={key!r:.80} is not a string. Pass the name of a dataset such as 'x', a glob, "
            "or a list of names."
        )
    options = None if axis is None else _axis(axis), _join(join), _unpack(unpack)
    files = named_in(containers_of(paths, storage_options), keys)
    return _made(Recipe.of(InFiles(files, keys, *options)))


def open_hdf5(
    path_or_paths_or_glob: Any,
    key: str | Sequence[str] | None = None,
    *,
    axis: int | None = 0,
    join: str | None = None,
    unpack: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> View:
    """The same as `open_array`.

    >>> import h5py, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     with h5py.File(f"{folder}/table.h5", "w") as file:
    ...         file["x"] = np.zeros((5, 3))
    ...     open_hdf5(f"{folder}/table.h5", "x").shape
    (5, 3)
    """
    options: Any = {"axis": axis, "join": join, "unpack": unpack}
    return open_array(path_or_paths_or_glob, key, **options, storage_options=storage_options)


def _of_one_shape(recipe: Recipe) -> Recipe:
    if recipe.unlike:
        raise unlike_rows(recipe.name, recipe.stored.shapes)
    return recipe


def view_of(container: Container, name: str, axis: int = 0, unpack: bool | None = None) -> View:
    """Return one input of a file. This is for the package's own use."""
    return _made(Recipe.of(InFiles([(container, [name])], name, axis, None, unpack)))


def as_recipe(
    value: Any, axis: int = 0, unpack: bool | None = None, title: str = "The input of view()"
) -> Recipe:
    """Return the recipe for any input. This is for the package's own use."""
    if cast := hdf5.cast_in(value):
        return as_type(as_recipe(cast[0], axis, unpack, title), cast[1])
    if found := in_bucket(value):
        return view_of(*found, axis, unpack)._recipe
    if not isinstance(value, View):
        return Recipe.of(given(value, axis, unpack, title))
    recipe = value._recipe
    moved = None if axis in (0, -len(recipe.shape)) else axis
    if moved is None and unpack is None:
        return recipe
    return Recipe.of((recipe.stored if recipe.bare else Derived(recipe)).remade(moved, unpack))


def _made(recipe: Recipe) -> View:
    made = object.__new__(View)
    made._recipe = recipe
    return made


def _axis(axis: Any) -> int:
    if isinstance(axis, bool) or not isinstance(axis, int | np.integer):
        raise TypeError(f"axis={axis!r} is not an integer. Pass one such as 0 or -1.")
    return operator.index(axis)


def _join(join: Any) -> str | None:
    return None if join is None else arguments.choice("join", join, JOINS)


def _unpack(unpack: Any) -> bool | None:
    return None if unpack is None else arguments.flag("unpack", unpack, "None, True or False")
