"""`Rows(group=)`: numbers for a field's values, and windows that keep small groups whole."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardloader.columns.column import Ints, offsets_of, ranges_of
from shardloader.errors import ConfigError
from shardloader.plan.windows import Layout, MixedLayout, Pieces


class GroupNumbers:
    """Numbers values from 0, in the order in which they are first met. All NaNs are one value."""

    def __init__(self) -> None:
        self._known: dict[object, int] = {}

    def of(self, values: NDArray[Any]) -> Ints:
        if values.dtype.hasobject:
            return self._of_each(values)
        distinct, first, place = np.unique(values, return_index=True, return_inverse=True)
        met, numbers = first.argsort(), np.empty(len(distinct), np.int64)
        numbers[met] = self._of_each(distinct[met])
        return numbers[place]

    def _of_each(self, values: NDArray[Any]) -> Ints:
        known, numbers = self._known, []
        for value in values.tolist():
            try:
                hash(value)
            except TypeError:
                raise ConfigError(
                    f"`group` must give a number or a text for each row, not {value!r:.60}"
                ) from None
            numbers.append(known.setdefault(value if value == value else None, len(known)))
        return np.array(numbers, np.int64)


def short_stretches(groups: NDArray[Any], size: int) -> Ints:
    """The [start, stop] of each stretch of several adjacent rows, whose group fits in a batch."""
    edges = np.flatnonzero(np.concatenate([[True], groups[1:] != groups[:-1], [True]]))
    starts = np.flatnonzero(np.diff(edges) > 1)
    starts = starts[np.bincount(groups)[groups[edges[starts]]] <= size]
    return np.column_stack([edges[starts], edges[starts + 1]])


def with_whole_stretches(layout: Layout | MixedLayout, pieces: Pieces, stretches: Ints) -> Layout:
    """The layout, with each stretch in the fragment that has its first row. Rows are counted along
    all pieces. A window that is left with no row is taken out."""
    if isinstance(layout, MixedLayout):
        layout = _all_windows(layout)
    firsts = offsets_of(pieces.rows)
    shift = firsts[:-1] - pieces.start  # from a row as a fragment counts it
    start = _moved_out(layout.start + shift[layout.piece], stretches)
    stop = _moved_out(layout.stop + shift[layout.piece], stretches)
    if not (start < stop).any():  # a mix whose epoch has fewer rows than a group
        return layout
    # A fragment may now reach into the pieces that follow its own, and becomes one for each.
    first = firsts.searchsorted(start, "right") - 1
    counts = np.where(start < stop, firsts.searchsorted(stop) - first, 0)
    fragment, piece = np.repeat(np.arange(len(counts)), counts), ranges_of(first, counts)
    return Layout(
        piece=piece,
        start=np.maximum(start[fragment], firsts[piece]) - shift[piece],
        stop=np.minimum(stop[fragment], firsts[piece + 1]) - shift[piece],
        source=layout.source[fragment],
        bounds=np.unique(offsets_of(counts)[layout.bounds]),
        turn=layout.turn[fragment],
    )


def _moved_out(cuts: Ints, stretches: Ints) -> Ints:
    """Each cut that lies within a stretch goes to its end."""
    before = stretches[:, 0].searchsorted(cuts) - 1
    return np.where(before < 0, cuts, np.maximum(cuts, stretches[before, 1]))


def _all_windows(mixed: MixedLayout) -> Layout:
    windows = [mixed.window(number) for number in range(len(mixed))]
    names = "piece", "start", "stop", "source", "turn"
    fragments = {name: np.concatenate([getattr(own, name) for own in windows]) for name in names}
    return Layout(bounds=offsets_of([len(own.piece) for own in windows]), **fragments)
