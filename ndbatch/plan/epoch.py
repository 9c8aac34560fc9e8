"""Epochs, their tails and their parts.

An epoch is a *line* of positions: the rows carried from the epoch before, then its own order,
then filler. Global batches are cut from that line, so any of them is found without the ones
before it, and part `r` of `n` has every `n`-th position from `r`. Unless a name says `line`,
positions are counted within this part.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ndbatch.arrays import STRETCH, Rows, computed
from ndbatch.lazy import cached_property
from ndbatch.plan.chunks import Chunks, DeckOrder, Decks
from ndbatch.plan.fingerprints import FileOrder
from ndbatch.plan.groups import Groups
from ndbatch.plan.order import MOST_ROWS, Buckets, Passes, Sampled, Weights, shuffled
from ndbatch.plan.selection import Selection

TAILS = ("pad", "discard", "roll_over", "keep")


@dataclass(frozen=True)
class Plan:
    """Everything that decides which rows make which batch."""

    selection: Selection
    #: The rows in a batch of one part.
    batch_size: int
    tail: str
    shuffle: bool | str
    seed: int
    parts: int = 1
    part: int = 0
    #: The rows in an epoch, for all parts together. `None` is those of the selection.
    epoch_size: int | None = None
    # At most one of these five is set.
    groups: Groups | None = None
    weights: Weights | None = None
    buckets: Buckets | None = None
    sampled: Sampled | None = None
    chunks: Chunks | None = None
    #: How the `chunks` are read. Without decks, they are shuffled as any rows are.
    decks: Decks | None = None
    #: The chunks that a checkpoint may name, where a release has cut them in more than one way.
    released_chunks: tuple[Chunks, ...] = ()
    #: What the user calls the tail.
    tail_argument: str = "last_batch_handle"
    #: The orders of the files that the inputs are joined from, which only checkpoints look at.
    files: tuple[FileOrder, ...] = ()
    #: Whether the parts take whole batches of the line in turn, as under accelerate.
    whole_batches: bool = False
    #: Whether under "keep" a part may have a batch less than the others.
    uneven: bool = False

    @property
    def size(self) -> int:
        """The number of rows in an epoch, for all parts together."""
        return self.epoch_size or len(self.selection if self.sampled is None else self.sampled)

    @property
    def each_row_once(self) -> bool:
        """Whether an epoch has every selected row once, tails aside."""
        return not (self.weights or self.groups) and self.size == len(self.selection)

    @property
    def global_size(self) -> int:
        """The rows in a global batch."""
        return self.batch_size * self.parts

    @property
    def random(self) -> bool:
        """Whether rows are drawn at random."""
        return bool(self.shuffle or self.weights)

    @property
    def in_order(self) -> bool:
        """Whether the rows only ascend, or only descend."""
        return not (self.random or self.buckets or self.sampled) and self.selection.ordered

    @property
    def gives_every_part_rows(self) -> bool:
        """Whether "keep" can give every part a row in each of its batches."""
        short = 0 < self.size % self.global_size < self.parts
        return not short or (self.batch_size > 1 and self.size > self.global_size)

    @cached_property
    def batch_rows(self) -> int:
        """The number of rows in this part's largest batch."""
        return max(self.epoch(0).batch_sizes)

    def order(self, number: int) -> Order:
        """Return the own order of epoch `number`, or raise if it would give no batches."""
        size = self.size
        if self.tail in ("discard", "roll_over") and size < self.global_size:
            others = {"last_batch": "'keep'", "drop_last": "drop_last=False"}
            parts = f" for each of num_parts={self.parts}" if self.parts > 1 else ""
            tail = True if self.tail_argument == "drop_last" else self.tail
            remedy = others.get(self.tail_argument, "'pad' or 'keep'")
            raise ValueError(
                f"{self.tail_argument}={tail!r} with {size} rows gives no batch of "
                f"batch_size={self.batch_size}{parts}. Lower batch_size, or use {remedy}."
            )
        if (self.epoch_size or 0) > MOST_ROWS:
            raise ValueError(f"epoch_size={size} is too large. Pass at most {MOST_ROWS}.")
        if self.shuffle and (rows := len(self.selection)) > MOST_ROWS:
            raise ValueError(
                f"shuffle=True takes at most {MOST_ROWS} rows, not {rows}. "
                "Choose some of them with rows=."
            )
        return Order(self, number, size, self.decks)

    def epoch(self, number: int) -> Epoch:
        """Return epoch `number` of a run in which every epoch before it was finished."""
        order = self.order(number)
        known = self.sampled is None  # What a sampler would have given before cannot be known.
        carried = (
            number * order.size % self.global_size if self.tail == "roll_over" and known else 0
        )
        return Epoch(order, carried, self.order(number - 1) if carried else None)


@dataclass(frozen=True, eq=False)
class Order:
    """The own order of one epoch, of `size` rows. It is worked out when first read."""

    plan: Plan
    number: int
    size: int
    #: The plan's, unless the epoch was begun under another buffer or number of parts.
    decks: Decks | None

    def rows(self, positions: Rows) -> Rows:
        """Return the source rows at `positions`."""
        plan = self.plan
        if plan.sampled is not None:
            return self._drawn[0].take(positions)
        selection = plan.chunks.selection if plan.chunks and self.decks else plan.selection
        return selection.at(self.places(positions) if self.places else positions)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "places"}

    @cached_property
    def places(self) -> Callable[[Rows], Rows] | None:
        """The function from positions to places of the selection, unless they are the same."""
        plan, number = self.plan, self.number
        if plan.sampled is not None:
            return self._drawn[0].take
        if plan.weights:
            return plan.weights.order(plan.seed, number)
        if plan.groups:
            return plan.groups.order(self.size, plan.seed, number)
        if self.size != len(plan.selection):
            seed = plan.seed if plan.shuffle else None
            return Passes(len(plan.selection), seed, number * self.size)
        if plan.buckets:
            seed = plan.seed if plan.shuffle else None
            return plan.buckets.order(plan.global_size, plan.tail == "discard", seed, number).take
        if plan.chunks and self.decks:
            return DeckOrder(plan.chunks, self.decks, plan.seed, number)
        return shuffled(self.size, plan.seed, number) if plan.shuffle else None

    @property
    def listed_batches(self) -> list[Rows]:
        """The batches that the user's batch_sampler gave, if there is one."""
        return [] if self.plan.sampled is None else self._drawn[1]

    @cached_property
    def _drawn(self) -> tuple[Rows, list[Rows]]:
        assert self.plan.sampled is not None
        return self.plan.sampled.draw(self.size)


@dataclass(frozen=True)
class Epoch:
    """One epoch, which opens with the last `carried` rows of the order `before` it."""

    order: Order
    carried: int = 0
    before: Order | None = None
    #: The batches that were taken before a checkpoint was loaded.
    first: int = 0
    #: How many more rows those held than as many of our global batches would. Shifting the line
    #: by that makes the rest of it begin where our batch `first` does.
    shift: int = 0

    def __post_init__(self) -> None:
        plan = self.plan
        if self.evened and (plan.batch_size == 1 or self.batches - self.first < 2):
            left = self._line_rows - self.first * plan.global_size
            raise ValueError(
                f"{plan.tail_argument}='keep' cannot give each of num_parts={plan.parts} a row in "
                f"every batch: {left} rows are to come, and batch_size={plan.batch_size}. "
                f"Use fewer parts{', a larger batch_size' * (left > plan.parts)} or another tail."
            )

    @cached_property
    def plan(self) -> Plan:
        """The plan that it belongs to."""
        return self.order.plan

    @property
    def number(self) -> int:
        """Its number, from 0."""
        return self.order.number

    @cached_property
    def batches(self) -> int:
        """The number of batches, which is the same in every part unless the plan is `uneven`."""
        if self.plan.uneven:
            return -(-self.real_rows // self.plan.batch_size)
        return -(-self._line_rows // self.plan.global_size)

    @cached_property
    def real_rows(self) -> int:
        """The number of rows delivered, filler aside."""
        return self._position_from(self._line_rows)

    @cached_property
    def end(self) -> int:
        """The position after the last batch. Those from `real_rows` on are filler."""
        return self.real_rows if self.plan.tail == "keep" else self.batches * self.plan.batch_size

    @property
    def batch_sizes(self) -> set[int]:
        """The numbers of rows that the batches from `first` on have."""
        some = {self.first, max(self.first, self.batches - 2), self.batches - 1}
        return {self.start_of(batch + 1) - self.start_of(batch) for batch in some}

    @property
    def line_filler(self) -> int:
        """The filler rows of all parts together."""
        return -self._line_rows % self.plan.global_size if self.plan.tail == "pad" else 0

    @cached_property
    def evened(self) -> bool:
        """Whether the last two batches share their rows, so that no part's last one is empty."""
        plan = self.plan
        return (
            plan.tail == "keep"
            and not plan.uneven
            and 0 < self._line_rows % plan.global_size < plan.parts
        )

    def start_of(self, batch: int) -> int:
        """Return the position at which `batch` starts, or the end."""
        size = self.plan.batch_size
        if batch >= self.batches:
            return self.end
        return batch * size - (size // 2 if self.evened and batch == self.batches - 1 else 0)

    def pad_of(self, batches: range) -> int:
        """Return the filler in the last of these batches."""
        return self.end - self.real_rows if batches.stop == self.batches else 0

    def batch_at(self, position: int) -> int:
        """Return the batch that holds `position`, or at the end the number of batches."""
        if position >= self.start_of(self.batches - 1):
            return self.batches - (position < self.end)
        return position // self.plan.batch_size

    def on_line(self, position: int) -> int:
        """Return how many rows all parts together have before their `position`."""
        return position * self.plan.parts + self.shift

    def following(self, *, finished: bool) -> Epoch:
        """Return the next epoch. Rows are carried into it only if this one was finished."""
        left = self.carried + self.order.size - self.shift - self._line_rows
        order = self.plan.order(self.number + 1)
        carries = finished and left and self.plan.tail == "roll_over"
        return Epoch(order, left, self.order) if carries else Epoch(order)

    def rows(self, start: int, stop: int) -> Rows:
        """Return the source rows at the positions `range(start, stop)`."""
        decks = self.order.decks
        # Reading across lanes rebuilds a deck of each for every stretch.
        length = STRETCH << 6 if decks and decks.lanes != self.plan.parts else STRETCH
        if stop - start <= length or self.plan.sampled is not None:  # Its keys may be objects.
            return self._rows(start, stop)
        return computed(
            stop - start, np.int64, lambda s: self._rows(start + s.start, start + s.stop), length
        )

    def all_rows(self) -> Rows:
        """Return the source rows at every position but filler."""
        return self.rows(self._position_from(-self.shift), self.real_rows)

    def deck_end(self, position: int) -> int:
        """Return the first place, from `position` on, where no chunk has rows on both sides."""
        places, parts = self.order.places, self.plan.parts
        if not isinstance(places, DeckOrder) or places.lanes != parts:
            return self.end
        ahead = places.rest_of_deck(self._in_order(position))
        return self.end if ahead is None else min(position + ahead, self.end)

    def widths(self, batches: range) -> list[int] | None:
        """Under `buckets`, return what these batches are padded to in every part."""
        if self.plan.buckets is None:
            return None
        return self._widths[batches.start - self.first : batches.stop - self.first]

    @cached_property
    def _widths(self) -> list[int]:
        plan, places = self.plan, self.order.places
        assert plan.buckets is not None and places is not None
        line = np.arange(self._line_rows + self.shift + self.line_filler) % self.order.size
        starts = np.arange(self.first, self.batches) * plan.global_size + self.shift
        starts[-1] = self.on_line(self.start_of(self.batches - 1))
        numbers = np.maximum.reduceat(plan.buckets.numbers[places(line)], starts)
        widths: list[int] = plan.buckets.widths[numbers].tolist()
        return widths

    @cached_property
    def _line_rows(self) -> int:
        available = self.carried + self.order.size - self.shift
        if self.plan.tail in ("pad", "keep"):
            return available
        return available - available % self.plan.global_size

    def _position_from(self, line_position: int) -> int:
        plan, size = self.plan, self.plan.batch_size
        if not plan.whole_batches:
            return -((plan.part - line_position) // plan.parts)
        batches, rest = divmod(line_position, plan.global_size)
        return batches * size + min(max(rest - plan.part * size, 0), size)

    def _dealt(self, start: int, stop: int, strided: Rows) -> Rows:
        """Return where positions lie on a line of whole batches, from where they otherwise do."""
        plan, own = self.plan, np.arange(start, stop)
        batches, places = np.divmod(own, plan.batch_size)
        dealt = batches * plan.global_size + plan.part * plan.batch_size + places
        # A part stays in its own chunks, but for the last batch, whose filler must come last.
        last = self._line_rows // plan.global_size if self.order.decks else 0
        return np.where(batches < last, strided, dealt) % self.order.size

    def _in_order(self, position: int) -> int:
        """Return where a position lies in the epoch's own order, or before it or after."""
        return self.on_line(position) + self.plan.part - self.carried

    def _rows(self, start: int, stop: int) -> Rows:
        low, high, size = self._in_order(start), self._in_order(stop), self.order.size
        positions = np.arange(low, high, self.plan.parts, dtype=np.int64)
        if self.plan.whole_batches and self.plan.parts > 1:
            return self.order.rows(self._dealt(start, stop, positions))
        if low < 0 and self.before is not None:
            carried, own = np.split(positions, [positions.searchsorted(0)])
            carried = self.before.rows(carried + self.before.size)
            return np.concatenate([carried, self.order.rows(own)])
        if high > size:
            positions %= size
        return self.order.rows(positions)
