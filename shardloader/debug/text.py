"""A graph as text: one line a stage, with a lane for each edge that is under way."""

from collections.abc import Iterator, Sequence

from shardloader.pipes.graphs.node import Node, readers_of
from shardloader.pipes.graphs.svg import one_line

_MARKS = {"iter": "●", "map": "■", "tier": "○"}

Lanes = list[str | None]  # the name of the stage that each lane leads to


def text_lines(nodes: Sequence[Node]) -> Iterator[str]:
    readers = readers_of(nodes)
    lanes: Lanes = []
    for node in nodes:
        arriving = [lane for lane, target in enumerate(lanes) if target == node.name]
        own, *joining = arriving or [_free_lane(lanes, 0)]
        if joining:
            yield _junction(lanes, own, joining, "┴", "╯")
        for lane in joining:
            lanes[lane] = None
        lanes[own] = node.name
        while lanes[-1] is None:
            lanes.pop()
        cells = [" " if target is None else "│" for target in lanes]
        cells[own] = _MARKS[node.kind]
        yield f"{' '.join(cells)} {one_line(node.label)}"

        lanes[own] = next(iter(readers[node.name]), None)
        branches = []
        for reader in readers[node.name][1:]:
            branches.append(_free_lane(lanes, own))
            lanes[branches[-1]] = reader
        if branches:
            yield _junction(lanes, own, branches, "┬", "╮")
        elif lanes[own] is None and node is not nodes[-1]:
            # A gap, or the next stage in this lane would seem to read this one.
            yield " ".join(" " if target is None else "│" for target in lanes).rstrip()


def _free_lane(lanes: Lanes, start: int) -> int:
    if None not in lanes[start:]:
        lanes.append(None)
    return lanes.index(None, start)


def _junction(lanes: Lanes, own: int, others: list[int], tee: str, corner: str) -> str:
    cells = []
    for lane, target in enumerate(lanes):
        if lane == own:
            cells.append("├─")
        elif lane == others[-1]:
            cells.append(corner + " ")
        elif lane in others:
            cells.append(tee + "─")
        elif own < lane < others[-1]:
            cells.append("──" if target is None else "│─")
        else:
            cells.append("  " if target is None else "│ ")
    return "".join(cells).rstrip()
