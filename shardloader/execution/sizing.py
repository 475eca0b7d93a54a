"""How many items go into one task."""

# With cold caches a task costs each end up to 1 ms, which a run this long makes small.
_SECONDS = 0.04
# Longer runs gain little, and their fresh pages slow the first epoch.
_BYTES = 1 << 22
_FEWEST_LARGE_ITEMS, _LARGE_RUN_BYTES = 8, 48 << 20
_GROWTH = 8


class RunSizer:
    """Starts at one item, so that the first comes soon, and grows to a run's worth."""

    def __init__(
        self, max_items: int = 4096, max_bytes: int = _LARGE_RUN_BYTES, travels: bool = True
    ) -> None:
        self.size = 1
        self._max_items, self._max_bytes = max(max_items, 1), min(max_bytes, _LARGE_RUN_BYTES)

    def record(self, items: int, seconds: float, nbytes: int) -> None:
        if items <= 0:
            return
        each = max(nbytes / items, 1)
        by_bytes = min(max(_BYTES / each, _FEWEST_LARGE_ITEMS), self._max_bytes / each)
        by_time = _SECONDS * items / max(seconds, 1e-9)
        self.size = max(int(min(by_time, by_bytes, self.size * _GROWTH, self._max_items)), 1)
