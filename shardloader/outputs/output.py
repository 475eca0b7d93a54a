"""The last part of a run's way to the training loop: its settings, and the `Output` they open."""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import islice, repeat
from pkgutil import resolve_name
from typing import Any, Literal, NamedTuple, Self

from shardloader.columns.allocator import UNPOOLED, Allocator, Pool, RunWriter
from shardloader.errors import ConfigError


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


class Output(Allocator):
    """The allocator of one stream of batches, and their way to the trainer. This one gives NumPy
    arrays. A run takes three steps:

    1. `stage`, on the thread that made it, leaves it in the host memory from which it is sent.
    2. `OutputRun.send` starts its copy to the device, a few runs ahead of the trainer.
    3. `OutputRun.take`, on the trainer's thread, hands it over.
    """

    #: Whether batches pass through an accelerator's pinned memory.
    pins = False
    #: Whether sending is work for other threads than the trainer's.
    sends_ahead = False
    #: A run's objects are all made at once, and the trainer may have to wait for that.
    most_batches = 4096
    _joins: bool
    _settings: Any

    def __init__(self, pin_memory: bool, device: Any) -> None:
        """Checks the arguments. It touches no device until it is opened."""

    def opened(self, pool: Pool, joins: bool) -> Self:
        """A copy that has this thread's settings, such as its current device."""
        output = copy.copy(self)
        output.pool, output._joins, output._settings = pool, joins, self._thread_settings()
        return output

    @property
    def outdated(self) -> bool:
        """Whether this thread's settings have changed, so that what was sent is of no use."""
        return bool(self._settings != self._thread_settings())

    def make(self, run: RunWriter) -> Any:
        return self.pool.make(run)

    def stage(self, batches: Any) -> OutputRun:
        """Takes what `make` gave, a run that another process packed, or a list of batches."""
        if isinstance(batches, RunWriter):
            batches = self.make(batches)
        if isinstance(batches, OutputRun):
            return batches
        return self._stage(removable(batches))

    def _stage(self, batches: Any) -> OutputRun:
        return OutputRun(Sent(batches))

    def _thread_settings(self) -> Any:
        return None


def removable(batches: Any) -> Any:
    """The batches in a form from which they can be removed, so that each is freed when it is
    dropped."""
    return deque(batches) if isinstance(batches, list | tuple) else batches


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


# Each framework's kind of `Output`, which is imported only if it is asked for.
_OUTPUTS = {
    "numpy": "output:Output",
    "torch": "to_torch_device:torch_output",
    "jax": "to_jax:ToJax",
    "mxnet": "to_mxnet:ToMXNet",
}


class Converter:
    """Which framework's arrays batches have, and where. The arguments are checked at once."""

    #: Whether a JAX sharding over several processes gets a part of the rows from each.
    joins = True

    def __init__(self, output: str = "numpy", pin_memory: bool = False, device: Any = None) -> None:
        if output not in tuple(_OUTPUTS):
            raise ConfigError(f'output must be "numpy", "torch", "jax" or "mxnet", not {output!r}')
        if output == "numpy" and device is not None:
            raise ConfigError(
                f"device={device!r} needs a framework, as NumPy arrays have no device; "
                'add output="torch", "jax" or "mxnet"'
            )
        self.output, self.pin_memory, self.device = output, bool(pin_memory), device
        self._loaded = self._new_output()

    @cached_property
    def _loaded(self) -> Output:
        """An unpickled converter imports its framework only when it is used."""
        return self._new_output()

    def _new_output(self) -> Output:
        kind: Callable[..., Output] = resolve_name(f"{__package__}.{_OUTPUTS[self.output]}")
        return kind(self.pin_memory, self.device)

    @property
    def identity(self) -> bool:
        """Whether batches are delivered as they are."""
        return self.output == "numpy"

    @property
    def locks_arena(self) -> bool:
        """Whether pinning falls to the pool and the arena, for want of an accelerator."""
        return self.pin_memory and not self._loaded.pins

    @property
    def pinning(self) -> Literal["off", "framework", "mlock"]:
        return "framework" if self._loaded.pins else "mlock" if self.pin_memory else "off"

    def open(self, pool: Pool = UNPOOLED) -> Output:
        """The output for one stream of batches. Call this on the thread that will take them."""
        return self._loaded.opened(pool, self.joins)

    def __call__(self, batch: Any) -> Any:
        """One batch, converted now."""
        return self.open().stage([batch]).take()[0]

    def __getstate__(self) -> dict[str, Any]:
        device = self.device
        if self.output == "jax" and hasattr(device, "client"):  # JAX's devices do not pickle
            device = f"{device.platform}:{device.client.local_devices().index(device)}"
        return {"device": device, **{name: getattr(self, name) for name in _SAVED}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[name] for name in ("device", *_SAVED) if name in state})


_SAVED = "output", "pin_memory", "joins"
