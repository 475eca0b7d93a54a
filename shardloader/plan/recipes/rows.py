"""Batches of a fixed number of rows."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from shardloader.arguments import whole_number
from shardloader.columns.column import Ints
from shardloader.plan.recipes.base import Last, Recipe, count_groups, cut_groups
from shardloader.plan.recipes.batches import Batches, Order


@dataclass(frozen=True, repr=False)
class Rows(Recipe):
    """Batches of a fixed number of rows. A plain number in `sl.load` means the same.

    Args:
        size: The rows in a batch.
        last: What happens to a short last batch: `"keep"`, `"drop"`, or `"pad"` with empty rows.

    Raises:
        ConfigError: `size` is not a positive integer, or `last` is unknown.

    Example:
        >>> loader = sl.load({"x": np.arange(10)}, sl.Rows(4, last="drop"))
        >>> [batch["x"].tolist() for batch in loader]
        [[0, 1, 2, 3], [4, 5, 6, 7]]
    """

    size: int
    last: Last = "keep"

    _by_length: ClassVar[bool] = False
    by = None
    round_to = 1
    too_long = "error"

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", whole_number(self.size, "the batch size"))
        self._check_choices()

    def _count_batches(self, lengths: Ints, counts: Ints) -> tuple[int, int]:
        return count_groups(counts.sum(keepdims=True), self.size, self.last)

    def _arrange(self, lengths: Ints, order: Order) -> Batches:
        starts, sizes, _ = cut_groups(np.array([len(lengths)]), self.size, self.last)
        return Batches(order.rows(len(lengths)), starts, sizes)

    def _full_size(self) -> int | None:
        return self.size if self.last == "pad" or self._keeps_shape else None
