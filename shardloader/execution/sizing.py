"""How many items go into one task."""

from time import perf_counter

# With cold caches a task costs each end up to 1 ms, which a run this long makes small.
_SECONDS = 0.04
# Longer runs gain little, and their fresh pages slow the first epoch.
_BYTES = 12 << 20
_FEWEST_LARGE_ITEMS, _LARGE_RUN_BYTES = 8, 48 << 20
_GROWTH = 8
# Fresh pages cost many times the copy into them. So while workers are busy, a run that stays in
# this process grows past `_BYTES` only by this share of all that has been made.
_FRESH_SHARE = 1 / 4096
_LOOK_SECONDS, _IDLE_SHARE = 0.1, 0.4


class RunSizer:
    """Starts at one item, so that the first comes soon, and grows to a run's worth."""

    def __init__(
        self, max_items: int = 4096, max_bytes: int = _LARGE_RUN_BYTES, local: bool = False
    ) -> None:
        self.size, self._each = 1, 1.0
        self._max_items, self._max_bytes = max(max_items, 1), min(max_bytes, _LARGE_RUN_BYTES)
        self._affordable: float = _BYTES if local else _LARGE_RUN_BYTES
        self._since, self._busy = perf_counter(), 0.0

    def record(self, items: int, seconds: float, nbytes: int) -> None:
        if items <= 0:
            return
        # One small item, such as the last batch of a window, says little about the next.
        each = self._each = max(nbytes / items, self._each * 0.8**items, 1)
        self._afford(seconds, nbytes)
        wanted = max(_BYTES / each, _FEWEST_LARGE_ITEMS)
        by_bytes = min(wanted, min(self._max_bytes, self._affordable) / each)
        by_time = _SECONDS * items / max(seconds, 1e-9)
        self.size = max(int(min(by_time, by_bytes, self.size * _GROWTH, self._max_items)), 1)

    def _afford(self, seconds: float, nbytes: int) -> None:
        self._affordable += nbytes * _FRESH_SHARE
        self._busy += seconds
        if (elapsed := perf_counter() - self._since) >= _LOOK_SECONDS:
            if self._busy < _IDLE_SHARE * elapsed:  # so fresh pages delay nobody
                self._affordable = min(max(self._affordable, nbytes) * 1.3, _LARGE_RUN_BYTES)
            self._since, self._busy = perf_counter(), 0.0
