"""A run of batches on the last part of its way to the training loop."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice, repeat
from typing import Any, NamedTuple


class Sent(NamedTuple):
    """Finished batches, in a deque or in the kernel's iterator. An `error` belongs to the batch
    after them. The thread that takes them calls `receive` first."""

    batches: Any
    error: Exception | None = None
    receive: Callable[[], None] | None = None


class OutputRun:
    """`send` finishes the batches and starts their copy to the device. Or else that is left to the
    thread that takes them, which calls `convert` on a list of `at_once`."""

    def __init__(
        self,
        send: Sent | Callable[[], Sent],
        convert: Callable[[list[Any]], Sent] | None = None,
        at_once: int = 1,
    ) -> None:
        self._state, self._convert, self._at_once = send, convert, at_once

    def send(self) -> Sent:
        """A thread may call this ahead of the trainer. Only the first call does anything."""
        if not isinstance(self._state, Sent):
            self._state = self._state()
        return self._state

    def take(self, only_one: bool = False) -> Any:
        """The next batches, to be removed with `taker`. Call it only if the run has more."""
        batches, error, receive = self.send()
        if error and not batches:
            raise error
        if receive:
            receive()
        if not (only_one or self._convert):
            return batches
        some = list(islice(taker(batches), min(1 if only_one else self._at_once, len(batches))))
        converted, error, _ = self._convert(some) if self._convert else Sent(deque(some))
        if error:
            self._state = Sent((), error)
        return converted or self.take()

    def __iter__(self) -> Iterator[Any]:
        while any(self.send()[:2]):  # batches, or an error
            ready = self.take()
            left = taker(ready)
            while ready:
                yield next(left)


def taker(batches: Any) -> Iterator[Any]:
    """Removes and gives each batch, in one step of C, and then stops or raises IndexError."""
    return map(deque.popleft, repeat(batches)) if isinstance(batches, deque) else iter(batches)


def each(convert: Callable[[Any], Any], batches: Iterable[Any]) -> Sent:
    """The converted batches, up to the first that fails."""
    made: deque[Any] = deque()
    try:
        made.extend(map(convert, batches))
    except Exception as error:
        return Sent(made, error)
    return Sent(made)
