"""Where the stages of a graph go in a picture: in rows, with elements flowing down."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean

from shardloader.pipes.graphs.node import Node, readers_of

GAP = 28.0  # between neighbours in a row
_SWEEPS = 4


@dataclass(eq=False)
class Spot:
    """A stage's place, or a point at which a long edge passes a row."""

    row: int
    width: float = 0.0
    x: float = 0.0  # of its centre
    above: list["Spot"] = field(default_factory=list)
    below: list["Spot"] = field(default_factory=list)


def lay_out(
    nodes: Sequence[Node], widths: Mapping[str, float]
) -> tuple[dict[str, Spot], list[list[Spot]]]:
    """A spot for each name, and the spots along each edge. Nodes come inputs first."""
    spots = {name: Spot(row, widths[name]) for name, row in _rows(nodes).items()}
    rows: list[list[Spot]] = [[] for _ in {spot.row for spot in spots.values()}]
    for spot in spots.values():
        rows[spot.row].append(spot)
    paths = []
    for source, target in [(source, node.name) for node in nodes for source in node.inputs]:
        passing = [Spot(row) for row in range(spots[source].row + 1, spots[target].row)]
        for spot in passing:
            rows[spot.row].append(spot)
        paths.append([spots[source], *passing, spots[target]])
        for upper, lower in pairwise(paths[-1]):
            upper.below.append(lower)
            lower.above.append(upper)
    for row in rows:
        _place(row, [0.0] * len(row))
    for _ in range(_SWEEPS):
        for row in reversed(rows):
            _place(row, [fmean([s.x for s in spot.below or [spot]]) for spot in row])
        for row in rows:
            _place(row, [fmean([s.x for s in spot.above or [spot]]) for spot in row])
    left = min((spot.x - spot.width / 2 for row in rows for spot in row), default=0.0)
    for row in rows:
        for spot in row:
            spot.x -= left
    return spots, paths


def _rows(nodes: Sequence[Node]) -> dict[str, int]:
    names, readers = [node.name for node in nodes], readers_of(nodes)
    rows = dict.fromkeys(names, 0)
    for name in names:
        for reader in readers[name]:
            rows[reader] = max(rows[reader], rows[name] + 1)
    # A short branch that starts at a source of its own moves down to where it is read.
    tied = {reader for name in names if len(readers[name]) > 1 for reader in readers[name]}
    for name in names:
        if name in tied:
            tied.update(readers[name])
    for name in reversed(names):
        if readers[name] and name not in tied:
            rows[name] = min(rows[reader] for reader in readers[name]) - 1
    return rows


def _place(row: list[Spot], wishes: list[float]) -> None:
    """Put each spot as near its wish as its neighbours allow."""
    wished = sorted(zip(wishes, row, strict=True), key=lambda pair: round(pair[0], 3))
    row[:] = [spot for _, spot in wished]
    offsets = [0.0]
    for before, after in pairwise(row):
        offsets.append(offsets[-1] + (before.width + after.width) / 2 + GAP)
    # Spots that would overlap move as one block, to the mean of what they wish for it.
    blocks: list[list[float]] = []
    for (wish, _), offset in zip(wished, offsets, strict=True):
        blocks.append([wish - offset])
        while len(blocks) > 1 and fmean(blocks[-2]) > fmean(blocks[-1]):
            blocks[-2:] = [blocks[-2] + blocks[-1]]
    shifts = [shift for block in blocks for shift in [fmean(block)] * len(block)]
    for spot, shift, offset in zip(row, shifts, offsets, strict=True):
        spot.x = shift + offset
