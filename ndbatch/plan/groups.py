"""`groups`: epochs in which each group has its share of the rows.

Each group walks through an endless run of passes over its own rows. An epoch lays the next draws
of all groups end to end, and shuffles them. Every number here is part of a released order.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from ndbatch.arrays import Array, Rows, allocate, index_dtype, pointers_for, stretches
from ndbatch.lazy import cached_property
from ndbatch.plan.fingerprints import digest
from ndbatch.plan.order import group_key, mixed, shuffled

# Shares are counted in these parts of a row. So in this many epochs they add up to whole rows.
_PERIOD = 2**31
# An epoch is listed, which is faster and changes nothing, if that takes no more memory than this
# many rows, or than the groups' own lists.
_LISTED_ROWS = 2**20
_FACTORS = np.uint32(0x9E3779B1), np.uint32(0x85EBCA6B)
_ROUND_STEPS = np.array([0, 0x632BE5AB, 0xC657CB56, 0x2983B101], np.uint32)


@dataclass(frozen=True, eq=False)
class Groups:
    """The groups that get rows. Group `g` has `members[firsts[g]:][:sizes[g]]` of the selection."""

    firsts: Rows
    sizes: Rows
    #: The largest is 1.
    weights: Array
    #: `None` stands for 0, 1, 2, ...
    members: Array | None = None

    @cached_property
    def fingerprint(self) -> str:
        """What a checkpoint knows them by. Weights may differ in their last bits."""
        weights = self.weights.astype("<f4").view("<i4")
        members = () if self.members is None else [self.members]
        return digest("<i8", self.firsts, self.sizes, weights, *members)

    def order(self, size: int, seed: int, epoch: int) -> Callable[[Rows], Rows]:
        """Return the function from the positions of an epoch of `size` rows to places."""
        draws = _Draws(self, group_key(seed), *shares(self.weights, size, epoch))
        slots, listed = (
            shuffled(size, seed, epoch),
            0 if self.members is None else len(self.members),
        )
        if size <= max(_LISTED_ROWS, 2 * listed):
            places = draws.listed()
            return lambda positions: places.take(slots(positions)).astype(np.int64, copy=False)
        return lambda positions: draws(slots(positions))


def shares(weights: Array, size: int, epoch: int) -> tuple[list[int], Rows]:
    """Return the rows that each group has had in the epochs before this one, and has in this one.

    Each epoch gives a group the whole rows of its share, or one more. Those extra rows are divided
    between the two halves of a period, then between the halves of that half, and so on down to this
    epoch. An odd one goes to the first half for the groups that would otherwise be furthest behind.
    """
    ends = [0, *itertools.accumulate(map(int, np.ldexp(weights, 62).tolist()))]
    ends = [(2 * size * _PERIOD * end + ends[-1]) // (2 * ends[-1]) for end in ends]
    units = [high - low for low, high in itertools.pairwise(ends)]
    whole, extra = np.array([divmod(each, _PERIOD) for each in units], np.int64).T
    periods, place = divmod(epoch, _PERIOD)
    # The extra rows before the epochs `start` and `start + length` of the period.
    low, high, start, length = np.zeros_like(extra), extra, 0, _PERIOD
    while length > 1 and extra.any():
        middle = start + (length := length // 2)
        halves, odd = (low + high) >> 1, np.flatnonzero((low + high) & 1)
        lead = halves[odd] * _PERIOD - extra[odd] * middle
        halves[odd[lead.argsort(kind="stable")[: len(odd) // 2]]] += 1
        low, high, start = (low, halves, start) if place < middle else (halves, high, middle)
    each = zip(units, whole.tolist(), low.tolist(), strict=True)
    return [periods * unit + place * rows + more for unit, rows, more in each], whole + high - low


class _Draws:
    """An epoch's draws, group after group, in runs that each have one permutation.

    A group's runs are the rest of a pass, any whole passes, and the start of a pass. The epoch is
    shuffled anyway, so a permutation only decides which rows are in the part of a pass.
    """

    def __init__(self, groups: Groups, key: np.uint64, before: list[int], counts: Rows) -> None:
        sizes, self._members = groups.sizes, groups.members
        done = list(map(divmod, before, sizes.tolist()))
        passes = np.array([number % 2**64 for number, _ in done], np.uint64)
        offsets = np.array([offset for _, offset in done], np.int64)
        head = np.minimum(counts, -offsets % sizes)
        whole, tail = np.divmod(counts - head, sizes)
        last = passes + ((offsets > 0) + whole).astype(np.uint64)
        lengths = np.stack([head, whole * sizes, tail], 1).reshape(-1)
        runs = np.flatnonzero(lengths)
        group, kind = np.divmod(runs, 3)
        self._edges = pointers_for(lengths[runs])
        self._shifts = offsets[group] * (kind == 0) - self._edges[:-1]
        self._firsts, self._sizes = groups.firsts[group], sizes[group]
        self._repeats = bool((whole > 1).any())
        keys = mixed(group.astype(np.uint64), key)
        keys = mixed(np.where(kind == 0, passes[group], last[group]), keys)
        self._turns = (mixed(keys, key) % self._sizes.astype(np.uint64)).astype(np.int64)
        # A group's rows lie on a grid whose width is a power of two. Its last line may be short.
        bits = (_bit_lengths(self._sizes - 1) + 1) // 2
        heights = (-(-self._sizes >> bits)).astype(np.uint32)
        self._grids = (
            (keys >> np.uint64(32)).astype(np.uint32),
            bits,
            heights,
            _bit_lengths(heights),
        )

    def __call__(self, slots: Rows) -> Rows:
        runs = self._edges.searchsorted(slots, "right") - 1
        return self._places(slots, lambda table: table.take(runs))

    def listed(self) -> Array:
        """Return the places in all the slots."""
        dtype = index_dtype(int((self._firsts + self._sizes).max()))
        dtype = dtype if self._members is None else self._members.dtype
        places = allocate((int(self._edges[-1]),), dtype)
        for each in stretches(len(places)):
            first, last = self._edges.searchsorted([each.start, each.stop - 1], "right") - 1
            counts = np.diff(self._edges[first : last + 2].clip(each.start, each.stop))
            of_slots = partial(_repeated, slice(first, last + 1), counts)
            places[each] = self._places(np.arange(each.start, each.stop, dtype=np.int64), of_slots)
        return places

    def _places(self, slots: Rows, of_slots: Callable[[Array], Array]) -> Rows:
        """`of_slots` gives each slot its run's entry of a table, or one entry for them all."""
        sizes, rows = of_slots(self._sizes), slots + of_slots(self._shifts)
        grids = list(map(of_slots, self._grids))
        rows = _permuted(rows % sizes if self._repeats else rows, *grids)
        outside = np.flatnonzero(rows >= sizes)
        while len(outside):  # To permute those again leads back inside.
            *own, ends = (each.take(outside, mode="clip") for each in (*grids, sizes))
            rows[outside] = again = _permuted(rows[outside], *own)
            outside = outside[again >= ends]
        rows += of_slots(self._turns)  # With this, each row is as likely as any to come first.
        rows -= sizes * (rows >= sizes)
        rows += of_slots(self._firsts)
        return rows if self._members is None else self._members.take(rows).astype(np.int64)


def _repeated(runs: slice, counts: Rows, table: Array) -> Array:
    return table[runs].repeat(counts if len(counts) > 1 else 1)


def _permuted(
    cells: Rows, key: Array, width_bits: Array, height: Array, height_bits: Array
) -> Rows:
    """A Feistel network. It has hashes in place of tables, since groups may be thousands."""
    across, down = 32 - width_bits, 32 - height_bits
    lines = (cells >> width_bits).astype(np.uint32)
    columns = cells.astype(np.uint32) - (lines << width_bits)
    for first, second in _ROUND_STEPS.reshape(-1, 2):
        columns ^= _hashed(lines, key + first) >> across
        lines += (_hashed(columns, key + second) >> height_bits) * height >> down
        np.minimum(lines, lines - height, out=lines)  # The remainder, as the other wraps round.
    permuted: Rows = (lines.astype(np.int64) << width_bits) | columns
    return permuted


def _hashed(numbers: Array, key: Array) -> Array:
    """Return 32 bits for each number, of which the highest are the best."""
    bits: Array = numbers + key
    bits *= _FACTORS[0]
    bits ^= bits >> np.uint32(15)
    bits *= _FACTORS[1]
    return bits


def _bit_lengths(numbers: Array) -> Array:
    return np.frexp(numbers.astype(np.float64))[1].astype(np.uint32)
