"""A batch that the user's `collate_fn` makes, in place of the kernel."""

from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from shardloader.collate.rows import BatchResult
from shardloader.collate.spec import INDEX, SOURCE
from shardloader.columns.layout import BYTES, ROWS, STAT_COLUMNS
from shardloader.errors import ConfigError
from shardloader.execution.task import section
from shardloader.outputs.trees import array_bytes


def collated(batch: Any, places: Sequence[int]) -> BatchResult:
    """What the function makes of these rows of a `PlannedBatch`, or None if it is skipped."""
    spec, table, numbers = batch.spec, batch.window.table, batch.rows[list(places)]
    rows = [batch.row(place) for place in places]
    try:
        with section(spec.collate_fn):
            made = spec.collate_fn(rows)
    except Exception as error:
        batch.fail(error, places, "collate_fn")
        return None
    if spec.index:
        if not isinstance(made, MutableMapping):
            raise ConfigError(
                f"index=True adds {INDEX!r} to each batch, so collate_fn must return a dict, not a "
                f"{type(made).__name__}"
            )
        made[INDEX] = np.full(len(rows), -1) if batch.repeated else table.numbers(numbers)
        made.update({SOURCE: table.sources(numbers)} if spec.source else {})
    batch_stats = np.zeros(STAT_COLUMNS, np.int64)
    batch_stats[ROWS] = len(rows)
    batch_stats[BYTES] = array_bytes(dict(made) if isinstance(made, Mapping) else made)
    return made, batch_stats
