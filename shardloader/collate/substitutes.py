"""A batch to deliver in place of one whose rows were all skipped, so that no rank loses a step."""

from collections.abc import Callable
from typing import Any

import numpy as np

from shardloader.collate.runs import Run, RunRequest, Window
from shardloader.collate.shard_window import ShardWindow
from shardloader.execution.task import SharedValue
from shardloader.ordering import permutation

# A function that fails on this many batches would fail on the rest of the window too.
_MOST_TRIED = 64


def make_substitute(
    context: Any,
    make: Callable[..., list[Run]],
    window: SharedValue[Window],
    lost: RunRequest,
    spare: SharedValue[Window],
    batches: int,
    memory: Any,
) -> Run | None:
    """One of the `batches` of `spare`, made as a repeat, for the batch `lost` of `window`. The
    choice and its random draws follow from the seed of that one. `make` is as `make_run`."""
    seed, own = window.get().batch_seed(lost.first, lost.repeat), spare.get()
    numbers = own.readable(context) if isinstance(own, ShardWindow) else np.arange(batches)
    for number in numbers[permutation(seed, len(numbers))[:_MOST_TRIED]].tolist():
        (run,) = make(context, spare, RunRequest(number, number + 1, seed, lost.most_bytes), memory)
        if not run.gap:
            return run
    return None
