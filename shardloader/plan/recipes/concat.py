"""Documents laid end to end, and cut into full lines."""

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, Self

import numpy as np

from shardloader.arguments import whole_number
from shardloader.columns.column import Ints, offsets_of
from shardloader.errors import ConfigError
from shardloader.plan.recipes.base import Batches, Names, Shuffle, Sizes
from shardloader.plan.recipes.lines import Lines


@dataclass(frozen=True, repr=False)
class Concat(Lines):
    """Documents end to end, cut into full lines: the usual layout for pretraining.

    A batch has the arrays of `Packed`, and each part of a cut document is a segment. Every token
    comes once, and only the last batch of a window has padding. Ragged fields that are as long as
    the tokens, such as a loss mask, are cut with them. Empty documents count as dropped rows.

    Args:
        length: The tokens in a line.
        rows: The lines in a batch.
        by: The field of tokens. By default the only ragged one, other than `loss_mask`.
        overlap: How many of a line's last tokens the next line starts with. With 1, a model that
            predicts each token from those before it learns from the first of a line too.
        max_segments: Gives the fields with one value a segment the shape `(rows, max_segments)`
            in every batch. It must be enough for a line of the shortest documents.

    Raises:
        ConfigError: A size is not a whole number, `overlap` is not below `length`, or `by` is a
            function.

    Example:
        >>> loader = sl.load("corpus", sl.Concat(2048, 8), shuffle=True)
    """

    length: int
    rows: int
    _: KW_ONLY
    by: Names = None
    overlap: int = 0
    max_segments: int | None = None

    _splits_rows: ClassVar[bool] = True
    too_long = "drop"  # no row is too long, but empty ones are counted as such rows would be

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "overlap", whole_number(self.overlap, "overlap", 0))
        if self.overlap >= self.length:
            raise ConfigError(
                f"overlap={self.overlap} leaves no new token in a line of {self.length}; "
                "make it smaller than the length"
            )

    def _exceeds(self, lengths: Ints) -> None:
        return None

    def _fitted(self, lengths: Ints, counts: Ints) -> Self:
        """Ending a line early would make the number of batches depend on the order, so too few
        segments are refused now, and not when the shuffle happens to fill a line."""
        if self.max_segments is None:
            return self
        # A line's first and last documents may have one token in it. Those between are whole.
        segments, room = min(self.length, 2), max(self.length - 2, 0)
        for size, count in sorted(zip(lengths[:, 0].tolist(), counts.tolist(), strict=True)):
            fit = min(count, room // size) if size else 0
            segments, room = segments + fit, room - fit * size
        self._check_segments(min(segments, int(counts.sum())))
        return self

    def _check_segments(self, segments: int) -> None:
        if self.max_segments is not None and segments > self.max_segments:
            raise ConfigError(
                f"a line of {self!r} can have parts of {segments:,} documents; raise max_segments "
                f"({self.length} is always enough), or leave out short documents with sl.Select"
            )

    def _lines(self, tokens: int) -> int:
        return max(-((self.overlap - tokens) // (self.length - self.overlap)), min(tokens, 1))

    def _count_batches(self, lengths: Ints, counts: Ints) -> tuple[int, int]:
        lines = self._lines(int(lengths[:, 0] @ counts))
        return -(-lines // self.rows), int(counts[lengths[:, 0] > 0].sum())

    def _sizes(self, lengths: Ints, seed: int | None) -> Sizes:
        """A line's last `overlap` tokens count for the next."""
        tokens, step = int(lengths[:, 0].sum()), self.length - self.overlap
        end = max(tokens - self.overlap, min(tokens, 1))
        return Sizes(np.diff(np.arange(0, end, step * self.rows), append=end), step)

    def _cut(self, lengths: Ints, shuffle: Shuffle) -> Batches:
        """No row is too long, and `_arrange` applies the boundaries, which count tokens."""
        return self._arrange(lengths, shuffle)

    def _arrange(self, lengths: Ints, shuffle: Shuffle) -> Batches:
        documents = shuffle.rows(len(lengths))
        sizes = lengths[:, 0].take(documents)
        if not sizes.all():
            documents, sizes = documents[sizes > 0], sizes[sizes > 0]
        # Places count tokens from the start of the window: document d has bounds[d]:bounds[d + 1].
        bounds = offsets_of(sizes)
        starts = np.arange(self._lines(int(bounds[-1]))) * (self.length - self.overlap)
        batches = starts[:: self.rows]
        if added := [place for place in shuffle.boundaries if place < bounds[-1] - self.overlap]:
            starts, batches = np.union1d(starts, added), np.union1d(batches, added)
        stops = np.append(starts + self.overlap, bounds[-1])[1:]
        first = bounds.searchsorted(starts, "right") - 1
        segments = bounds.searchsorted(stops) - first
        self._check_segments(int(segments.max(initial=0)))
        # From here on, arrays have a value for each segment.
        edges, line = offsets_of(segments), np.repeat(np.arange(len(starts)), segments)
        document = np.arange(edges[-1]) + (first - edges[:-1])[line]
        begin, end = bounds[document], np.minimum(bounds[document + 1], stops[line])
        start = np.maximum(begin, starts[line])
        begins = (begin >= starts[line] + self.overlap) | (line == 0)
        cuts = np.stack([start - begin, end - start, begins], axis=1)
        first_lines = starts.searchsorted(batches)
        per_batch = np.diff(edges[first_lines], append=edges[-1])
        line -= np.repeat(first_lines, per_batch)
        return Batches.consecutive(documents[document], per_batch, None, line, cuts)
