"""Batches whose padded size stays within a budget."""

from typing import Any

import numpy as np

from shardloader.arguments import Ints, length_table, whole_number
from shardloader.errors import ConfigError
from shardloader.ordering import dense_ranks, permutation, reorder_batches, stable_order
from shardloader.samplers.base import BatchSampler


class BoundedBudgetSampler(BatchSampler[Ints]):
    """Batches of indices, each with as many rows of similar length as fit in a budget of tokens.

    Rows are sorted by length, and a batch costs its rows times its longest length. A row that is
    over the budget is a batch of its own. Each batch is an array.

    Args:
        lengths: Each row's length, or a tuple of lengths, such as of source and target.
        max_num_tokens: The budget of a batch; -1 for no limit.
        max_num_sentences: The most rows in a batch; -1 for no limit.
        required_batch_size_multiple: Each batch but the last is cut down to a multiple of this,
            if it has that many rows.
        sort_type: How tuples are sorted: `"sequential"` by the first length, then the second, and
            so on; `"max"` by the largest.
        shuffle: Whether the batches come in a new order each epoch. Their rows stay the same.
        seed: Decides that order. With None, a loader supplies one, or else it is random.

    Raises:
        ConfigError: Neither limit is above 0, a length is not a whole number, or `sort_type` is
            unknown.

    Example:
        >>> list(sl.BoundedBudgetSampler([2, 9, 3, 2], max_num_tokens=10, shuffle=False))
        [array([0, 3, 2]), array([1])]
    """

    def __init__(
        self,
        lengths: Any,
        max_num_tokens: int = -1,
        max_num_sentences: int = -1,
        required_batch_size_multiple: int = 1,
        sort_type: str = "sequential",
        shuffle: bool = True,
        seed: int | None = None,
    ) -> None:
        super().__init__(seed)
        max_tokens = whole_number(max_num_tokens, "max_num_tokens", -1)
        max_rows = whole_number(max_num_sentences, "max_num_sentences", -1)
        multiple = whole_number(required_batch_size_multiple, "required_batch_size_multiple")
        if max_tokens <= 0 and max_rows <= 0:
            raise ConfigError("give max_num_tokens or max_num_sentences a value above 0")
        if sort_type not in ("sequential", "max"):
            raise ConfigError(f'sort_type must be "sequential" or "max", not {sort_type!r}')
        self.shuffle = bool(shuffle)
        table, _ = length_table(lengths)
        longest = np.maximum.reduce(list(table.T))
        self._rows = stable_order(longest if sort_type == "max" else dense_ranks(table))

        room = np.full(len(table), min(max_rows, len(table)) if max_rows > 0 else len(table))
        if max_tokens > 0:
            longest = longest[self._rows]
            room = np.where(longest > 0, (max_tokens // longest.clip(1)).clip(1, room), room)
        self._bounds = _greedy_bounds(room, multiple)

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def _item(self, rows: Ints) -> Ints:
        return rows

    def _batches(self, seed: int) -> tuple[Ints, Ints]:
        if not self.shuffle:
            return self._rows.copy(), self._bounds.copy()
        return reorder_batches(self._rows, self._bounds, permutation(seed, len(self)))

    def _settings(self) -> dict[str, Any]:
        return {
            "rows": len(self._rows),
            "order": self._rows,
            "batch sizes": self._bounds,
            "shuffle": self.shuffle,
        }


def _greedy_bounds(room: Ints, multiple: int) -> Ints:
    """Cut rows into batches, where a batch holding row i has at most `room[i]` rows."""
    rows = len(room)
    places = np.arange(rows)
    # From each start, how many rows come before the first that has no room for those before it.
    reach = np.searchsorted(np.maximum.accumulate(places - room), places) - places
    sizes, rooms = np.minimum(reach, room).tolist(), room.tolist()
    # Sorted by several fields, a long row may also come early in a batch, and cap what follows.
    unsorted = bool((np.diff(room) > 0).any())

    bounds, start = [0], 0
    while start < rows:
        size = sizes[start]
        if unsorted:
            size = min(size, min(rooms[start : start + size]))
        if size > multiple and start + size < rows:
            size -= size % multiple
        start += size
        bounds.append(start)
    return np.array(bounds, np.int64)
