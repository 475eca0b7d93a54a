"""Whole sequences packed end to end into lines of one length."""

import bisect
from collections import defaultdict
from dataclasses import KW_ONLY, dataclass

import numpy as np

from shardloader.columns.column import Ints, ranges_of
from shardloader.ordering import histogram, stable_order
from shardloader.plan.recipes.base import Batches, Names, Shuffle, TooLong
from shardloader.plan.recipes.budget import greatest, longest_first
from shardloader.plan.recipes.lines import Lines


@dataclass(frozen=True, repr=False)
class Packed(Lines):
    """Whole sequences, packed by best fit into batches of shape `(rows, length)`.

    A packed field comes with `<field>_segment` (from 1; 0 is padding) and `<field>_position`.
    Other fields have one value a segment.

    Args:
        length: The items in a line.
        rows: The lines in a batch.
        by: The field, or fields, to pack. By default the only ragged one, with its `loss_mask`.
        too_long: What happens to a longer sequence: `"error"`, `"truncate"` or `"drop"`.
        max_segments: The most sequences in a line. It gives the fields with one value a segment
            the shape `(rows, max_segments)` in every batch.

    Raises:
        ConfigError: A size is not a whole number, or `by` is a function.

    Example:
        >>> loader = sl.load("shards", sl.Packed(2048, 8, too_long="truncate"), shuffle=True)
    """

    length: int
    rows: int
    _: KW_ONLY
    by: Names = None
    too_long: TooLong = "error"
    max_segments: int | None = None

    def _count_batches(self, lengths: Ints, counts: Ints) -> tuple[int, int]:
        sizes, counts = histogram(_room_taken(lengths)[:, None], counts)
        lines, _ = _best_fit(sizes[::-1, 0], counts[::-1], self.length, self.max_segments)
        return -(-lines // self.rows), int(counts.sum())

    def _arrange(self, lengths: Ints, shuffle: Shuffle) -> Batches:
        taken, counts, groups = longest_first(_room_taken(lengths))
        total, placements = _best_fit(taken, counts, self.length, self.max_segments)
        first, count, each = np.array(placements, np.int64).reshape(-1, 3).T
        # A slot is one line of one placement: `each` rows that are neighbours in `rows`.
        rows, _ = shuffle.grouped(groups, len(counts))
        slot_line = ranges_of(first, count)
        slot_line = shuffle.of("lines", total)[slot_line]
        slots = Batches.consecutive(rows, np.repeat(each, count))
        by_line = stable_order(slot_line)
        slots, slot_line = slots.pick(by_line).run(0, len(by_line)), slot_line[by_line]
        sizes = np.bincount(slot_line // self.rows, slots.sizes).astype(np.int64)
        lines = np.repeat(slot_line % self.rows, slots.sizes)
        return Batches.consecutive(slots.rows, sizes, lines=lines)


def _room_taken(lengths: Ints) -> Ints:
    """An empty row takes room too, or one line could get endless segments."""
    return np.maximum(greatest(lengths), 1)


def _best_fit(
    sizes: Ints, counts: Ints, length: int, most: int | None
) -> tuple[int, list[tuple[int, int, int]]]:
    """Best fit of falling sizes, on whole ranges of lines that have the same room left. A line
    takes `most` rows at most.

    Returns the number of lines and, longest rows first, (first line, lines, rows in each)."""
    # By room left: the first line, the lines, and how many more rows each may take.
    ranges: defaultdict[int, list[tuple[int, int, int]]] = defaultdict(list)
    rooms: list[int] = []
    total, placements = 0, []

    def leave(room: int, first: int, lines: int, places: int) -> None:
        if room and lines and places:
            if not ranges[room]:
                bisect.insort(rooms, room)
            ranges[room].append((first, lines, places))

    for size, left in zip(sizes.tolist(), counts.tolist(), strict=True):
        while left:
            tightest = bisect.bisect_left(rooms, size)
            if tightest < len(rooms):
                room = rooms[tightest]
                first, lines, places = ranges[room].pop()
                each = min(room // size, left, places)
                if not ranges[room]:
                    del rooms[tightest]
            else:
                room, places = length, most or length
                each = min(room // size, left, places)
                first, lines = total, left // each
                total += lines
            used = min(lines, left // each)
            placements.append((first, used, each))
            left -= used * each
            leave(room, first + used, lines - used, places)
            leave(room - each * size, first, used, places - each)
    return total, placements
