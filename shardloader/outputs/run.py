"""A run of batches on the last part of its way to the training loop."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import repeat
from typing import Any, NamedTuple


class Sent(NamedTuple):
    """Finished batches, in a deque or in the kernel's iterator. An `error` belongs to the batch
    after them. The thread that takes them calls `receive` first."""

    batches: Any
    error: Exception | None = None
    receive: Callable[[], None] | None = None


class OutputRun:
    """`send` finishes the batches and starts their copy to the device. `convert` is for a
    framework that has to convert each batch at the moment when it is taken."""

    #: Whether anything is gained if another thread sends it ahead of the trainer.
    worth_a_thread = True

    def __init__(
        self, send: Sent | Callable[[], Sent], convert: Callable[[Any], Any] | None = None
    ) -> None:
        self._state, self._convert = send, convert

    def send_ahead(self) -> None:
        if self.worth_a_thread:
            self.send()

    def send(self) -> Sent:
        """Only the first call does anything."""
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
        if self._convert:
            return deque([self._convert(next(taker(batches)))])
        return deque([next(taker(batches))]) if only_one else batches

    def __iter__(self) -> Iterator[Any]:
        batches, error, _ = self.send()
        while batches or error:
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
