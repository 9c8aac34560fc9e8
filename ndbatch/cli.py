"""The `ndbatch` command."""

from __future__ import annotations

import argparse
import io
import os
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from ndbatch.iterator import NDArrayIter, readings_of
from ndbatch.sources import SourceView, hdf5
from ndbatch.text import printable
from ndbatch.views import view

_TIMED_SECONDS = 10.0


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
    except (OSError, KeyError, RuntimeError) as error:
        print(f"ndbatch: {printable(error.args[-1])}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _lines(options: argparse.Namespace) -> Iterator[str]:
    paths = [file.path for file in hdf5.seen_files(options.file)]
    alike: dict[Any, list[tuple[str, list[hdf5.Entry]]]] = {}
    for path in paths:
        try:
            with hdf5.open_file(path) as file:
                entries = hdf5.contents(file, options.key)
        except (KeyError, OSError) as error:  # Among many files, one must not hide the others.
            if path == paths[-1] and not alike:
                raise
            yield str(error.args[-1])
            continue
        alike.setdefault(tuple((e.key, e.likeness) for e in entries), []).append((path, entries))
    for files in alike.values():
        for (path, entries), *others in [files] if len(files) >= hdf5.FOLDED else zip(files):
            if len(paths) > 1:
                yield f"{path!r}" + f" and {len(others):,} files like it" * bool(others)
            if not entries:
                yield f"{path!r} has no dataset under {options.key!r}."
            with hdf5.open_file(path) as file:
                for entry, *rest in zip(entries, *(each for _, each in others), strict=True):
                    entry.rows += [rows for other in rest for rows in other.rows]
                    yield entry.key
                    yield from (f"  {line}" for line in _entry_lines(file, entry, options))


def _entry_lines(file: Any, entry: hdf5.Entry, options: argparse.Namespace) -> Iterator[str]:
    if len(rows := entry.rows) > 1:
        each = " to ".join(f"{count:,}" for count in sorted({min(rows), max(rows)}))
        yield (f"{len(rows):,} alike, of {each} rows, and {sum(rows):,} in all. The first:")
    try:
        item = entry.item(file)
        yield from hdf5.storage_of(item)
        with warnings.catch_warnings(record=True) as advice:
            warnings.simplefilter("always")
            with _iterator(
                entry.key, SourceView.plain(hdf5.stand_in(f"data {entry.key!r}", item)), options
            ) as it:
                (reading,) = readings_of(it)
        yield from hdf5.meaning_of(entry.key, item, 0).lines()
        delivered = view(item)
        if hasattr(item, "keys") or (delivered.shape, delivered.dtype) != (item.shape, item.dtype):
            yield f"as one input: {delivered.shape} {delivered.dtype}"
        yield f"exact shuffle: {reading}"
        yield from (f"warning: {warning.message}" for warning in advice)
        if options.time:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                it = _iterator(entry.key, item, options)
            with it:
                yield _timed(it)
    except (KeyError, OSError, RuntimeError, TypeError, ValueError) as error:
        yield f"cannot be batched: {error.args[0] if isinstance(error, KeyError) else error}"


def _iterator(key: str, value: Any, options: argparse.Namespace) -> NDArrayIter:
    size, room = options.batch_size, options.buffer_bytes
    return NDArrayIter({key: value}, None, size, True, "keep", seed=0, buffer_bytes=room)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ndbatch")
    summary = "show how each dataset of an HDF5 file is stored, and how it would be read"
    commands = parser.add_subparsers(dest="command", required=True)
    inspect = commands.add_parser("inspect", help=summary, description=summary)
    inspect.add_argument("file", metavar="FILE", help="a path, or a glob in quotes")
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
