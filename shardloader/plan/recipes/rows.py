"""Batches of a fixed number of rows."""

from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from shardloader.columns.column import Ints
from shardloader.errors import ConfigError
from shardloader.ordering import dense_ranks
from shardloader.plan.recipes.base import (
    Batches,
    Group,
    Last,
    Recipe,
    Shuffle,
    count_groups,
    cut_groups,
)


@dataclass(frozen=True, repr=False)
class Rows(Recipe):
    """Batches of a fixed number of rows. A plain number in `sl.load` means the same.

    Args:
        size: The rows in a batch.
        last: What happens to a short last batch: `"keep"`, `"drop"`, or `"pad"` with empty rows.
        group: A field of numbers or text, or a column function. A batch never has two of its
            values, and each value has a last batch of its own in each window. In a `Mix`,
            `"_source"` gives each batch one source.

    Raises:
        ConfigError: `size` is not a positive integer, or `last` or `group` is of no known kind.

    Example:
        >>> loader = sl.load({"x": np.arange(10)}, sl.Rows(4, last="drop"))
        >>> [batch["x"].tolist() for batch in loader]
        [[0, 1, 2, 3], [4, 5, 6, 7]]
        >>> loader = sl.load({"query": [7, 7, 7, 3, 3]}, sl.Rows(4, group="query"))
        >>> [batch["query"].tolist() for batch in loader]
        [[7, 7, 7], [3, 3]]
    """

    size: int
    last: Last = "keep"
    group: Group = field(default=None, kw_only=True)

    _by_length: ClassVar[bool] = False
    by = None
    round_to = 1
    too_long = "error"

    def __post_init__(self) -> None:
        self._check_settings("size")
        if not (self.group is None or isinstance(self.group, str) or callable(self.group)):
            raise ConfigError(
                f"group must be a field's name or a column function, not {self.group!r:.60}; "
                "a function can combine several fields"
            )

    def _count_batches(self, lengths: Ints, counts: Ints) -> tuple[int, int]:
        if self.group is None:
            return count_groups(counts.sum(keepdims=True), self.size, self.last)
        totals = np.bincount(dense_ranks(lengths), counts).astype(np.int64)
        return count_groups(totals, self.size, self.last)

    def _arrange(self, lengths: Ints, shuffle: Shuffle) -> Batches:
        if self.group is None:
            starts, sizes, _ = cut_groups(np.array([len(lengths)]), self.size, self.last)
            return Batches(shuffle.rows(len(lengths)), starts, sizes)
        groups = dense_ranks(lengths)
        rows, counts = shuffle.grouped(groups, int(groups.max(initial=0)) + 1)
        starts, sizes, _ = cut_groups(counts, self.size, self.last)
        batches = Batches(rows, starts, sizes)
        return batches.pick(shuffle.of("batches", len(batches)))
