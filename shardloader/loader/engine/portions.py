"""Cuts an epoch's portions into groups that can be made apart from each other."""

from collections.abc import Sequence

from shardloader.loader.engine.schedule import Portion


def cut(portions: Sequence[Portion], count: int, multiple: int) -> list[list[Portion]]:
    """At most `count` even groups. Windows whose batches are not counted stay whole."""
    if any(portion.last is None for portion in portions):
        step = -(-len(portions) // count)
        return [list(portions[start : start + step]) for start in range(0, len(portions), step)]
    step = -(-batches_in(portions) // (count * multiple)) * multiple
    groups: list[list[Portion]] = []
    room = 0
    for portion in portions:
        first, end = portion.first, portion.last or 0
        while first < end:
            if not room:
                groups.append([])
                room = step
            last = min(first + room, end)
            groups[-1].append(portion._replace(first=first, last=last))
            first, room = last, room - (last - first)
    return groups


def batches_in(portions: Sequence[Portion]) -> int:
    return sum((portion.last or 0) - portion.first for portion in portions)
