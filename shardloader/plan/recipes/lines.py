"""What the recipes share that lay several rows end to end in each line of a batch."""

import numpy as np

from shardloader.columns.column import Ints
from shardloader.errors import ConfigError
from shardloader.plan.recipes.base import Batches, Recipe


class Lines(Recipe):
    """Batches of `rows` lines, each `length` items wide. A segment is one row's part of a line."""

    length: int
    rows: int
    max_segments: int | None

    last = "keep"
    round_to = 1

    def __post_init__(self) -> None:
        self._check_settings("length", "rows", "max_segments")

    def _needs_items(self) -> str:
        return type(self).__name__

    def _limit(self, fields: int) -> Ints:
        return np.full(fields, self.length)

    def _room(self, batches: Batches, field: int) -> Ints:
        return np.full(len(batches), self.length)

    def _full_size(self) -> int:
        return self.rows

    def _check_as_sampler(self) -> None:
        raise ConfigError(
            f"{type(self).__name__} joins rows, which a batch_sampler_fn cannot do; use sl.load"
        )
