"""Each part of the record of meaning, in each format that can state it, by each way in."""

from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest

from ndbatch import ArrayDataset, DataLoader, NDArrayIter, concat, open_array, view
from ndbatch.cli import main
from tests.meaning.formats import MARKER, OFFSET, PARTS, formats
from tests.support import same

FORMATS = formats()
TABLE = np.float32([[1, 2, 3], [4, 5, 6]])
#: The server of the running test's files.
SERVERS = []
GRID = np.arange(8, dtype=np.float32).reshape(2, 2, 2)


def stating(part):
    names = [name for name, each in FORMATS.items() if getattr(each, part) is not None]
    return pytest.mark.parametrize("kind", names, indirect=True)


@pytest.fixture
def kind(request, tmp_path, server):
    SERVERS[:] = [server]
    with ExitStack() as stack:
        yield FORMATS[request.param](tmp_path, stack)


def views(piece, **options):
    """Yield a view of one piece by each way in."""
    yield chosen(view(piece.value, axis=piece.axis, **options), piece)
    yield from joins(piece, **options)


def joins(*pieces, join=None, **options):
    """Yield the join of the pieces by each way in."""
    for make in ways_to_join(*pieces, join=join, **options):
        yield make()


def ways_to_join(*pieces, join=None, **options):
    first = pieces[0]

    def each():
        return [view(piece.value, axis=piece.axis, **options) for piece in pieces]

    yield lambda: chosen(concat(each(), join=join), first)
    yield lambda: concat([chosen(whole, first)[::-1][::-1] for whole in each()], join=join)
    yield lambda: chosen(concat([concat([whole]) for whole in each()], join=join), first)
    if first.path:
        paths = [piece.path for piece in pieces]
        for own in (paths, [server.url_of(path) for server in SERVERS for path in paths]):
            opened = partial(open_array, own, first.key, axis=first.axis, join=join, **options)
            yield lambda opened=opened: chosen(opened(), first)


def chosen(whole, piece):
    return whole if piece.column is None else whole[piece.column]


def refused(*pieces, match, **options):
    for make in ways_to_join(*pieces, **options):
        with pytest.raises(ValueError, match=match) as caught:
            make()
        assert all(
            f"input {n}" in str(caught.value) or f"piece{n}" in str(caught.value) for n in "01"
        )
        assert "join='position'" in str(caught.value)


def told(piece, capsys):
    """Return what `explain()` and, if it can, `inspect` say."""
    texts = [NDArrayIter(view(piece.value, axis=piece.axis)[:]).explain()] * (not piece.column)
    texts += [NDArrayIter(piece.value).explain()] * (not piece.axis)
    if piece.path:
        assert main(["inspect", piece.path, piece.key]) == 0
        texts.append(capsys.readouterr().out)
    return texts


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_says_of_every_part_how_it_states_it_or_that_it_cannot(name):
    assert not FORMATS[name].__abstractmethods__
    assert any(getattr(FORMATS[name], part) for part in PARTS)


@stating("categories")
def test_codes_have_their_names(kind, capsys):
    piece = kind.categories(["dog", "cat", "cow"], [1, 0, 2, 1])
    for found in views(piece):
        assert (found.categories, found.read().tolist()) == (["dog", "cat", "cow"], [1, 0, 2, 1])
        assert NDArrayIter(found[2:]).categories == {"data": ["dog", "cat", "cow"]}
        assert found.encode(["cat", "cow", "dog"]).read().tolist() == [0, 2, 1, 0]
    if piece.column is None:
        assert NDArrayIter(piece.value).categories == {"data": ["dog", "cat", "cow"]}
    assert all("['dog', 'cat', 'cow']" in text for text in told(piece, capsys))


@stating("categories")
def test_codes_are_renumbered_by_name_unless_the_lists_are_equal(kind):
    first = kind.categories(["dog", "cat"], [0, 1])
    other, twin = kind.categories(["cow", "dog"], [1, 0]), kind.categories(["dog", "cat"], [1, 0])
    for join in (None, "position"):
        for found in joins(first, other, join=join):
            assert found.categories == ["dog", "cat", "cow"]
            assert found.read().tolist() == [0, 1, 0, 2]
    for found in joins(first, twin):
        assert (found.dtype, found.read().tolist()) == (next(views(first)).dtype, [0, 1, 1, 0])


@stating("columns")
def test_columns_are_matched_by_name(kind):
    first = kind.columns(["a", "b", "c"], TABLE)
    other = kind.columns(["c", "a", "b"], TABLE[:, [2, 0, 1]] + 10)
    assert all(found.columns == ["a", "b", "c"] for found in views(first))
    for found in joins(first, other):
        same(found.read(), [*TABLE, *TABLE + 10])
        same(found["c"].read(), [3, 6, 13, 16])
    for found in joins(first, other, join="position"):
        same(found.read(), [*TABLE, *TABLE[:, [2, 0, 1]] + 10])


@stating("columns")
def test_other_columns_or_none_need_a_join(kind):
    first, other = kind.columns(["a", "b", "c"], TABLE), kind.columns(["a", "b", "d"], TABLE)
    refused(first, other, match="different columns")
    for found in joins(first, other, join="inner"):
        same(found.read(), [*TABLE[:, :2]] * 2)
    named = next(views(first))
    with pytest.raises(ValueError, match=r"input 0 .* has names .* input 1 .* has none"):
        concat([named, named.read()])
    assert concat([named, named.read()], join="position").columns == ["a", "b", "c"]


@stating("axes")
def test_axes_must_agree(kind, capsys):
    lat, lon = np.array([0.1, 0.2]), np.array([5.0, 6.0])
    first = kind.axes({"lat": lat, "lon": lon}, GRID)
    swapped = kind.axes({"lon": lon, "lat": lat}, GRID)
    refused(first, swapped, match="the name of axis 1: 'lon' and 'lat'")
    flipped = kind.axes({"lat": lat[::-1], "lon": lon}, GRID)
    rounded = kind.axes({"lat": lat.astype("f4"), "lon": lon.astype("i4")}, GRID)
    for make in ways_to_join(first, flipped):
        with pytest.raises(ValueError, match=r"coordinates of axis 'lat': \[0.2, 0.1\] and"):
            make()
    for found in (*joins(first, rounded), *joins(first, flipped, join="position")):
        same(found.read(), [*GRID] * 2)
    one, other = view(first.value), view(flipped.value)
    same(concat([one, other[:, ::-1], GRID]).read(), [*GRID, *GRID[:, ::-1], *GRID])
    assert all("['lat', 'lon']" in text for text in told(first, capsys))


@stating("units")
def test_units_must_agree(kind, capsys):
    hours = np.float32([0, 1])
    first = kind.units({"units": "hours since 2020-01-01", "calendar": "standard"}, hours)
    later = kind.units({"units": "hours since 2021-01-01"}, hours)
    refused(first, later, match="2021-01-01' and .*2020-01-01'. Let xarray decode")
    alike = kind.units({"units": "hours since 2020-01-01 00:00:00", "calendar": "Gregorian"}, hours)
    for found in (*joins(first, alike), *joins(first, later, join="position")):
        same(found.read(), [0, 1, 0, 1])
    same(concat([hours, first.value]).read(), [0, 1, 0, 1])
    for attributes in ({"units": "K"}, {"calendar": "noleap"}):
        with pytest.raises(ValueError, match=f"differ in the {next(iter(attributes))}"):
            concat([concat([hours, first.value]), kind.units(attributes, hours).value])
    assert all("units: 'hours since 2020-01-01'" in text for text in told(first, capsys))


@stating("packing")
def test_packed_values_are_real_by_every_way_in(kind, capsys):
    piece, real = kind.packing(0.5, np.int16([0, 3, MARKER])), [OFFSET, OFFSET + 1.5, np.nan]
    for found in (*views(piece), *views(piece, unpack=True)):
        same(found.read(), real)
        assert found[1] == real[1]
    same(NDArrayIter(piece.value, None, 3).next().data[0], real)
    same(next(iter(DataLoader(ArrayDataset(piece.value).transform(float), 3))), real)
    if type(kind).__name__ != "Xarray":  # That is any dataset of samples.
        same(next(iter(DataLoader(piece.value, 3))), real)
        same(
            next(iter(DataLoader(piece.value, batch_sampler=[[2, 1]], collate_fn=list))),
            real[:0:-1],
        )
    for text in told(piece, capsys):
        assert "scale_factor" in text and "unpack=True" not in text


@stating("packing")
def test_each_piece_is_unpacked_by_its_own_packing(kind):
    first, other = kind.packing(0.5, np.int16([4, MARKER])), kind.packing(0.25, np.int16([8, 4]))
    for join in (None, "position"):
        for found in joins(first, other, join=join):
            same(found.read() - OFFSET, [2, np.nan, 2, 1])
    if type(kind).__name__ in ("NetcdfVariable", "Netcdf3Variable", "Xarray"):
        with pytest.raises(ValueError, match=r"its library has unpacked.*mask_and_scale=False"):
            view(first.value, unpack=False)
        return
    refused(first, other, unpack=False, match="differ in packing.*0.25.*0.5.*unpack=False")
    for found in joins(first, other, unpack=False, join="position"):
        same(found.read(), [4, MARKER, 8, 4])
