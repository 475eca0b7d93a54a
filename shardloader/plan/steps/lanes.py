"""Lanes, the batches of an epoch as lanes, and what a rank takes from them."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from shardloader.columns.column import Ints, offsets_of
from shardloader.plan.ranks import Tail
from shardloader.plan.steps.settings import Steps


class LaneRange(NamedTuple):
    """The batches `chosen` of a window that has `batches`. In the order that balancing gives them,
    they fill a lane from place `offset` on, as far as `stop`. A change of stage may put that before
    their end. If it is beyond it, the last of them come again; if they are `borrowed`, all do."""

    window: Hashable
    batches: int
    chosen: range
    offset: int
    stop: int
    borrowed: bool = False
    dropped_rows: int = 0


#: Gives the part that has a lane's batch of this number.
PartAt = Callable[[int], LaneRange]


def steps_in_epoch(batches: int, steps: Steps, tail: Tail) -> int:
    """Without a total, all steps have one size."""
    return (batches + (steps._last_size - 1) * (tail == "repeat")) // steps._last_size


class EpochLane:
    """A contiguous part of an epoch's batches, of which window w has `counts[w]`. A short lane
    completes the last step by repeating its last batches."""

    def __init__(self, counts: Ints, lane: int, steps: Steps, tail: Tail) -> None:
        self._starts = offsets_of(counts)
        self._total = total = int(self._starts[-1])
        self._end = steps_in_epoch(total, steps, tail) * (steps._last_size // steps.lanes)
        used = min(total, self._end * steps.lanes)
        shortest, longer = divmod(used, steps.lanes)
        self._first = lane * shortest + min(lane, longer) if shortest else lane % total
        self._count = shortest + (lane < longer)

    def part_at(self, place: int) -> LaneRange:
        end = self._first + max(self._count, 1)
        window = int(self._starts.searchsorted(min(self._first + place, end - 1), "right")) - 1
        before, after = self._starts[window : window + 2].tolist()
        low, high = max(before, self._first), min(after, end)
        chosen = range(low - before, high - before)
        stop = self._end if high == end else high - self._first
        return LaneRange(window, after - before, chosen, low - self._first, stop, not self._count)


class Segment(NamedTuple):
    """A rank's batches in some steps. Batch b is at `place[b]` in the order of `parts[part[b]]`.
    The rank needs nothing more of the parts that are `ended`."""

    steps: range
    parts: list[LaneRange]
    part: Ints
    place: Ints
    ended: list[LaneRange]

    def batches(self, orders: list[Ints]) -> Ints:
        """Each batch's number in its window, given the order of each part."""
        found = []
        for part, order in zip(self.parts, orders, strict=True):
            found += [order, np.resize(order[::-1], max(part.stop - part.offset - len(order), 0))]
        starts = offsets_of([len(each) for each in found])[::2]
        return np.concatenate(found).take(starts[self.part] + self.place)

    @property
    def repeated(self) -> list[tuple[int, int, bool]]:
        """The ranges of batches that are all repeated, or all not."""
        fresh = np.array([0 if part.borrowed else len(part.chosen) for part in self.parts])
        flags = self.place >= fresh[self.part]
        starts = [0, *(np.flatnonzero(flags[1:] != flags[:-1]) + 1).tolist()]
        stops = [*starts[1:], len(flags)]
        return [(a, b, bool(flags[a])) for a, b in zip(starts, stops, strict=True)]


def segment_at(
    lane_of: Callable[[int], PartAt], per_lane: int, slots: range, step: int, end: int
) -> Segment:
    """The steps from `step` on, before `end`, in which these slots of each lane stay in one part.
    A step that crosses parts is a segment alone, so that a long one needs no joining of them."""
    parts: list[LaneRange] = []
    places: list[int] = []
    numbers, lows = [], []
    for number in range(slots.start // per_lane, -(-slots.stop // per_lane)):
        low = max(slots.start - number * per_lane, 0)
        high = min(slots.stop - number * per_lane, per_lane)
        place = step * per_lane + low
        while place < step * per_lane + high:
            parts.append(part := lane_of(number)(place))
            stop = min(part.stop, step * per_lane + high)
            whole = stop - place == high - low
            end = min(end, (part.stop - high) // per_lane + 1 if whole else step + 1)
            numbers += [len(parts) - 1] * (stop - place)
            places += range(place - part.offset, stop - part.offset)
            lows.append(low)
            place = stop
    later = np.arange(end - step)[:, None] * per_lane
    pairs = zip(parts, lows, strict=True)
    ended = [part for part, low in pairs if part.stop <= end * per_lane + low]
    part_of = np.tile(numbers, end - step)
    return Segment(range(step, end), parts, part_of, (later + places).reshape(-1), ended)
