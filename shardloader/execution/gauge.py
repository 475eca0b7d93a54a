"""The level of a buffer over time."""

from dataclasses import dataclass
from time import perf_counter


@dataclass(frozen=True)
class BufferStats:
    """`capacity` is None for a buffer without a bound."""

    name: str
    size: int
    peak: int
    capacity: int | None
    seconds_full: float
    seconds_empty: float

    def __str__(self) -> str:
        bound = "" if self.capacity is None else f" of {self.capacity:,}"
        return (
            f"{self.name}: {self.size:,}{bound}, peak {self.peak:,}, "
            f"full {self.seconds_full:.2f} s, empty {self.seconds_empty:.2f} s"
        )


class Gauge:
    """Reads the clock only when the buffer becomes, or stops being, full or empty."""

    def __init__(self, name: str, capacity: int | None = None) -> None:
        self.name, self.capacity = name, capacity
        self.size = self.peak = 0
        self._state, self._since = "empty", perf_counter()
        self._seconds = {"empty": 0.0, "between": 0.0, "full": 0.0}

    def set(self, size: int) -> None:
        self.size = size
        if size > self.peak:
            self.peak = size
        capacity = self.capacity
        full = capacity is not None and size >= capacity
        state = "empty" if not size else "full" if full else "between"
        if state is not self._state:
            now = perf_counter()
            self._seconds[self._state] += now - self._since
            self._state, self._since = state, now

    def stats(self) -> BufferStats:
        seconds = dict(self._seconds)
        seconds[self._state] += perf_counter() - self._since
        return BufferStats(
            self.name, self.size, self.peak, self.capacity, seconds["full"], seconds["empty"]
        )
