"""Whole sequences packed end to end into lines of one length."""

import bisect
from collections import defaultdict
from dataclasses import KW_ONLY, dataclass

import numpy as np

from shardloader.columns import Ints, offsets_of
from shardloader.errors import ConfigError
from shardloader.plan.recipes.base import Names, Recipe, TooLong
from shardloader.plan.recipes.batches import Batches, Order
from shardloader.plan.recipes.budget import greatest, longest_first
from shardloader.samplers.arguments import whole_number
from shardloader.samplers.ordering import histogram, stable_order


@dataclass(frozen=True, repr=False)
class Packed(Recipe):
    """Batches of shape `(rows, length)`, each line holding whole sequences, with `<field>_segment`
    (from 1; 0 is padding) and `<field>_position`. Other fields have one value a segment."""

    length: int
    rows: int
    _: KW_ONLY
    by: Names = None
    too_long: TooLong = "error"

    last = "keep"
    round_to = 1

    def __post_init__(self) -> None:
        for name in ("length", "rows"):
            object.__setattr__(self, name, whole_number(getattr(self, name), name))
        self._check_choices()

    def _needs_items(self) -> str:
        return "Packed"

    def _limit(self, fields: int) -> Ints:
        return np.full(fields, self.length)

    def _tally(self, lengths: Ints, counts: Ints) -> tuple[int, int]:
        sizes, counts = histogram(_room_taken(lengths)[:, None], counts)
        return -(-_best_fit(sizes[::-1, 0], counts[::-1], self.length)[0] // self.rows), int(
            counts.sum()
        )

    def _arrange(self, lengths: Ints, order: Order) -> Batches:
        taken, counts, groups = longest_first(_room_taken(lengths))
        total, placements = _best_fit(taken, counts, self.length)
        first, count, each = np.array(placements, np.int64).reshape(-1, 3).T
        # A slot is one line of one placement: `each` rows that are neighbours in `rows`.
        rows = order.grouped(groups, counts)
        slot_line = np.repeat(first - offsets_of(count)[:-1], count) + np.arange(count.sum())
        slot_line = order.of("lines", total)[slot_line]
        slots = Batches.consecutive(rows, np.repeat(each, count))
        by_line = stable_order(slot_line)
        slots, slot_line = slots.pick(by_line).run(0, len(by_line)), slot_line[by_line]
        sizes = np.bincount(slot_line // self.rows, slots.sizes).astype(np.int64)
        lines = np.repeat(slot_line % self.rows, slots.sizes)
        return Batches.consecutive(slots.rows, sizes, lines=lines)

    def _room(self, batches: Batches, field: int) -> Ints:
        return np.full(len(batches), self.length)

    def _full_size(self) -> int:
        return self.rows

    def _check_as_sampler(self) -> None:
        raise ConfigError("Packed joins rows, which a batch_sampler_fn cannot do; use sl.load")


def _room_taken(lengths: Ints) -> Ints:
    """An empty row takes room too, or one line could get endless segments."""
    return np.maximum(greatest(lengths), 1)


def _best_fit(sizes: Ints, counts: Ints, length: int) -> tuple[int, list[tuple[int, int, int]]]:
    """Best fit of falling sizes, on whole ranges of lines that have the same room left.

    Returns the number of lines and, longest rows first, (first line, lines, rows in each)."""
    ranges: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)  # by room left
    rooms: list[int] = []
    total, placements = 0, []

    def leave(room: int, first: int, lines: int) -> None:
        if room and lines:
            if not ranges[room]:
                bisect.insort(rooms, room)
            ranges[room].append((first, lines))

    for size, left in zip(sizes.tolist(), counts.tolist(), strict=True):
        while left:
            tightest = bisect.bisect_left(rooms, size)
            room = rooms[tightest] if tightest < len(rooms) else length
            each = min(room // size, left)
            if tightest < len(rooms):
                first, lines = ranges[room].pop()
                if not ranges[room]:
                    del rooms[tightest]
            else:
                first, lines = total, left // each
                total += lines
            used = min(lines, left // each)
            placements.append((first, used, each))
            left -= used * each
            leave(room, first + used, lines - used)
            leave(room - each * size, first, used)
    return total, placements
