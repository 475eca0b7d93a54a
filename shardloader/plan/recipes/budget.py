"""Batches of a bounded number of tokens, padding included."""

from dataclasses import KW_ONLY, dataclass

import numpy as np

from shardloader.columns.column import Ints
from shardloader.columns.gather import round_up
from shardloader.errors import ConfigError
from shardloader.ordering import dense_ranks, histogram, unique
from shardloader.plan.recipes.base import Batches, By, Recipe, Shuffle, TooLong


@dataclass(frozen=True, repr=False)
class Budget(Recipe):
    """Batches of as many rows of similar length as fit in a number of tokens, padding included.

    Args:
        tokens: The most that rows times padded length may be, for each field in `by`.
        by: The field, or tuple of fields, whose lengths count; by default the only ragged one. It
            may also be a numeric field or a column function, as for `Select`.
        round_to: Padded lengths are multiples of this.
        max_rows: The most rows in a batch.
        too_long: What happens to a row over the budget: `"error"`, `"truncate"` or `"drop"`.

    Raises:
        ConfigError: A number is not a positive integer, `round_to` is above `tokens`, or `by` is a
            function while `too_long` is `"truncate"`.

    Example:
        >>> loader = sl.load("shards", sl.Budget(256), shuffle=True)
        >>> all(batch["ids"].size <= 256 for batch in loader)
        True
    """

    tokens: int
    _: KW_ONLY
    by: By = None
    round_to: int = 1
    max_rows: int | None = None
    too_long: TooLong = "error"

    last = "keep"
    _fills_room = False

    def __post_init__(self) -> None:
        self._check_settings("tokens", "round_to", "max_rows")
        if self.round_to > self.tokens:
            raise ConfigError(f"round_to={self.round_to} leaves no room in {self.tokens} tokens")

    def _limit(self, fields: int) -> Ints:
        return np.full(fields, self.tokens // self.round_to * self.round_to)

    def _cost(self, lengths: Ints) -> Ints:
        """All fields have the same budget, so only a row's longest matters."""
        return round_up(greatest(lengths), self.round_to)

    def _stretches(self, widths: Ints, counts: Ints) -> tuple[list[int], list[int]]:
        """Fill batches along falling widths: (size, how many) of each stretch of them."""
        sizes, repeats = [], []
        placed = seen = 0
        for width, count in zip(widths.tolist(), counts.tolist(), strict=True):
            seen += count
            if seen > placed:
                size = min(self.tokens // max(width, 1), self.max_rows or self.tokens)
                sizes.append(size)
                repeats.append(-((placed - seen) // size))
                placed += size * repeats[-1]
        return sizes, repeats

    def _count_batches(self, lengths: Ints, counts: Ints) -> tuple[int, int]:
        widths, counts = histogram(self._cost(lengths)[:, None], counts)
        return sum(self._stretches(widths[::-1, 0], counts[::-1])[1]), int(counts.sum())

    def _arrange(self, lengths: Ints, shuffle: Shuffle) -> Batches:
        widths, counts, groups = longest_first(self._cost(lengths))
        sizes = np.repeat(*(np.array(part, np.int64) for part in self._stretches(widths, counts)))
        sizes[-1:] -= sizes.sum() - len(lengths)
        if lengths.shape[1] > 1:  # among equal costs, keep the other fields alike too
            rounded = round_up(lengths, self.round_to)
            groups = dense_ranks(np.column_stack([groups, rounded[:, 1:] - rounded[:, :1]]))
        rows, _ = shuffle.grouped(groups, int(groups.max(initial=0)) + 1)
        batches = Batches.consecutive(rows, sizes)
        return batches.pick(shuffle.of("batches", len(batches)))

    def _room(self, batches: Batches, field: int) -> Ints:
        room: Ints = self.tokens // np.maximum(batches.sizes, 1)
        return room // self.round_to * self.round_to


def greatest(lengths: Ints) -> Ints:
    """Each row's longest field."""
    return lengths[:, 0] if lengths.shape[1] == 1 else np.asarray(lengths.max(axis=1))


def longest_first(lengths: Ints) -> tuple[Ints, Ints, Ints]:
    """The distinct lengths, falling; their counts; and each row's place among them."""
    values, ranks, counts = unique(lengths)
    return values[::-1], counts[::-1], np.subtract(len(values) - 1, ranks, out=ranks)
