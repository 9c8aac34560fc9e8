"""The `ndbatch` command."""

from __future__ import annotations

import argparse
import io
import os
import re
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ndbatch import __version__
from ndbatch.iterator import NDArrayIter, readings_of
from ndbatch.sources import SourceView
from ndbatch.sources.formats import container_at, places_of
from ndbatch.sources.named import REFUSALS, Container, Entry, Inspected
from ndbatch.text import printable
from ndbatch.views.finishing import Part, Unpack
from ndbatch.views.lazy_array import view_of

_TIMED_SECONDS = 10.0
# Fewer alike things than this are listed one by one.
_FOLDED = 4


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    options = _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        for line in _lines(options):
            print(printable(line), flush=True)
    except BrokenPipeError:  # As with `| head`. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (*REFUSALS, ImportError) as error:
        print(f"ndbatch: {printable(error.args[-1])}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


@dataclass(eq=False)
class _Alike:
    """An input, and the rows of it and of any others that are like it."""

    entry: Entry
    rows: list[int]
    #: The names that lead to it, with a glob for each that differs among them.
    pattern: list[str]

    @property
    def key(self) -> str:
        return "/" + "/".join(self.pattern)


def _lines(options: argparse.Namespace) -> Iterator[str]:
    places = places_of(options.file, None)
    alike: dict[Any, list[tuple[Container, list[_Alike]]]] = {}
    for place in places:
        try:
            entries = (file := container_at(place)).entries(options.key)
        except REFUSALS as error:  # Among many files, one must not hide the others.
            if place == places[-1] and not alike:
                raise
            yield str(error.args[-1])
            continue
        found = [_Alike(entry, [entry.rows], list(entry.steps)) for entry in entries]
        for depth in reversed(range(max((len(entry.steps) for entry in entries), default=0))):
            found = _folded(found, depth)
        alike.setdefault(tuple((e.key, e.entry.likeness) for e in found), []).append((file, found))
    for files in alike.values():
        for (file, found), *others in [files] if len(files) >= _FOLDED else zip(files):
            if len(places) > 1:
                yield f"{file.path!r}" + f" and {len(others):,} files like it" * bool(others)
            if not found:
                yield f"{file.path!r} has no dataset under {options.key!r}."
            inspected = file.inspected([each.entry.name for each in found])
            for about, each, *rest in zip(inspected, found, *(e for _, e in others), strict=True):
                each.rows += [rows for other in rest for rows in other.rows]
                yield each.key
                yield from (f"  {line}" for line in _entry_lines(file, each, about, options))


def _folded(found: list[_Alike], depth: int) -> list[_Alike]:
    """Fold like groups at this depth. Inputs are alike if their names differ only in digits."""
    nodes: dict[Any, list[_Alike]] = {}
    for each in found:
        nodes.setdefault(each.entry.steps[: depth + 1], []).append(each)
    alike: dict[Any, list[list[_Alike]]] = {}
    for names, own in nodes.items():
        stem = re.sub(r"\d+", "", names[-1]) if own[0].entry.steps == names and names else None
        inside = tuple((tuple(each.pattern[depth + 1 :]), each.entry.likeness) for each in own)
        alike.setdefault((names[:depth], len(names) > depth, stem, inside), []).append(own)
    dropped = set()
    for first, *others in (group for group in alike.values() if len(group) >= _FOLDED):
        names = tuple(own[0].pattern[depth] for own in (first, *others))
        start = os.path.commonprefix(names).rstrip("0123456789")  # noqa: RUF071
        for each, *rest in zip(first, *others, strict=True):
            each.pattern[depth] = f"{start}*"
            each.rows += [rows for other in rest for rows in other.rows]
            dropped.update(rest)
    return [each for each in found if each not in dropped]


def _entry_lines(
    file: Container, alike: _Alike, about: Inspected, options: argparse.Namespace
) -> Iterator[str]:
    if len(rows := alike.rows) > 1:
        each = " to ".join(f"{count:,}" for count in sorted({min(rows), max(rows)}))
        yield (f"{len(rows):,} alike, of {each} rows, and {sum(rows):,} in all. The first:")
    yield from about.lines
    try:
        if isinstance(about.found, Exception):
            raise about.found
        outline, source = about.found
        with warnings.catch_warnings(record=True) as advice:
            warnings.simplefilter("always")
            with _iterator(alike.key, SourceView.plain(source), options) as it:
                (reading,) = readings_of(it)
        yield from outline.meaning.lines()
        unpack = Unpack.of([Part.of(alike.key, outline, None)])
        shape = outline.shape[:1] if outline.kind == "ragged" else outline.shape
        if not about.lines[0].startswith(form := f"{shape} {(unpack or outline).dtype}"):
            yield f"as one input: {form}"
        yield f"exact shuffle: {reading}"
        yield from (f"warning: {warning.message}" for warning in advice)
        if options.time:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                it = _iterator(alike.key, view_of(file, alike.entry.name), options)
            with it:
                yield _timed(it)
    except REFUSALS as error:
        yield f"cannot be batched: {error.args[0] if isinstance(error, KeyError) else error}"


def _iterator(key: str, value: Any, options: argparse.Namespace) -> NDArrayIter:
    size, room = options.batch_size, options.buffer_bytes
    return NDArrayIter({key: value}, None, size, True, "keep", seed=0, buffer_bytes=room)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ndbatch")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    summary = "show how each array of a file is stored, and how it would be read"
    commands = parser.add_subparsers(dest="command", required=True)
    inspect = commands.add_parser("inspect", help=summary, description=summary)
    inspect.add_argument("file", metavar="FILE", help="a path, a URL, or a glob in quotes")
    inspect.add_argument("key", metavar="KEY", nargs="?", default="/", help="a dataset or a group")
    inspect.add_argument(
        "--time",
        action="store_true",
        help=f"measure a shuffled epoch, or about {_TIMED_SECONDS:.0f} seconds of one",
    )
    inspect.add_argument("--batch-size", type=_positive, default=128, help="default: %(default)s")
    inspect.add_argument(
        "--buffer-bytes", type=_positive, default=512 * 2**20, help="default: %(default)s"
    )
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _timed(it: NDArrayIter) -> str:
    start, first, rows, elapsed = time.perf_counter(), 0.0, 0, 0.0
    for batch in it:
        rows, elapsed = rows + batch.data[0].shape[0], time.perf_counter() - start
        first = first or elapsed
        if elapsed > _TIMED_SECONDS:
            break
    return (
        f"measured: {rows / elapsed:,.0f} rows a second over {rows:,} of {it.num_data:,} rows; "
        f"first batch after {first * 1000:,.1f} ms"
    )
