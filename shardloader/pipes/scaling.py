"""How many workers `workers="auto"` keeps."""

_INTERVAL = 0.25  # seconds between decisions: many runs, and about one worker's start
_WAITING_MUCH, _WAITING_LITTLE = 0.1, 0.02  # shares of the reader's time
_BUSY = 0.5  # share of a worker's time


class Autoscaler:
    """Grows while the reader waits for busy workers; shrinks when fewer would easily do."""

    def __init__(self, most: int) -> None:
        self.workers = 1
        self._most = most
        self._since: float | None = None
        self._waited = self._busy = 0.0

    def record(self, now: float, waited: float, busy: float) -> int:
        """Count one run: how long the reader waited for it, and how long a worker worked on it."""
        if self._since is None:  # the first wait is mostly a worker's start
            self._since = now
            return self.workers
        self._waited += waited
        self._busy += busy
        elapsed = now - self._since
        if elapsed >= _INTERVAL:
            waiting, working = self._waited / elapsed, self._busy / elapsed
            if waiting > _WAITING_MUCH and working > _BUSY * self.workers:
                self.workers = min(self._most, self.workers + max(1, self.workers // 2))
            elif waiting < _WAITING_LITTLE and working < _BUSY * (self.workers - 1):
                self.workers -= 1
            self._since, self._waited, self._busy = now, 0.0, 0.0
        return self.workers
