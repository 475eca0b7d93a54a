"""How many elements of a window a worker takes at once."""

from shardloader.service.messages import Run

# Pieces are delivered in order, so each worker's must fit the reader's buffer while it waits.
PIECE_BYTES = 16 << 20
PIECE_SECONDS = 0.2
# A worker plans the whole window for any piece of it, which should stay a small part of the cost.
_OPENINGS = 4
_GROWTH = 4
_CHEAP_START = 256


class Pace:
    def __init__(self, cheap: bool) -> None:
        self.size = _CHEAP_START if cheap else 1
        self._opening = 0.0

    def record(self, run: Run) -> None:
        if not run.made:
            return
        each = run.seconds / run.made
        if run.opening_seconds and run.made > 1:
            each = (run.seconds - run.opening_seconds) / (run.made - 1)
            self._opening = max(0.9 * self._opening, run.opening_seconds - each)
        by_time = max(PIECE_SECONDS, _OPENINGS * self._opening) / max(each, 1e-9)
        by_bytes = PIECE_BYTES * run.made / run.elements.nbytes
        self.size = max(int(min(by_time, by_bytes, _GROWTH * self.size)), 1)
