"""The last step of a loader: from a NumPy batch to what the training loop asked for."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Literal

from shardloader.errors import ConfigError
from shardloader.outputs.framework import Framework
from shardloader.outputs.to_jax import ToJax
from shardloader.outputs.to_mxnet import ToMXNet
from shardloader.outputs.to_torch import ToTorch

_FRAMEWORKS: dict[str, Callable[[bool, Any], Framework]] = {
    "torch": ToTorch,
    "jax": ToJax,
    "mxnet": ToMXNet,
}


class Converter:
    """Converts, pins and moves batches. The arguments and the framework are checked at once."""

    #: Whether a JAX sharding over several processes gets a part of the rows from each.
    joins = True

    def __init__(self, output: str = "numpy", pin_memory: bool = False, device: Any = None) -> None:
        if output not in ("numpy", *_FRAMEWORKS):
            raise ConfigError(f'output must be "numpy", "torch", "jax" or "mxnet", not {output!r}')
        if output == "numpy" and device is not None:
            raise ConfigError(
                f"device={device!r} needs a framework, as NumPy arrays have no device; "
                'add output="torch", "jax" or "mxnet"'
            )
        self.output, self.pin_memory, self.device = output, bool(pin_memory), device
        self._framework: Framework | None = None
        self._executor: ThreadPoolExecutor | None = None
        #: Whether batches are delivered as they are.
        self.identity = output == "numpy"
        pins = not self.identity and self._loaded().pins
        #: Whether the caller should `start` each batch one step before it is needed.
        self.ahead = pins or device is not None
        #: Whether pinning falls to the arena, for want of an accelerator.
        self.locks_arena = self.pin_memory and not pins
        self.pinning: Literal["off", "framework", "mlock"] = (
            "framework" if pins else "mlock" if self.locks_arena else "off"
        )

    def __call__(self, batch: Any) -> Any:
        """The converted batch."""
        if self.identity:
            return batch
        return self.start(batch)() if self.ahead else self._loaded().convert(batch)

    def start(self, batch: Any) -> Callable[[], Any]:
        """Begin converting off this thread. Calling the result gives the batch, or its error."""
        if not self.ahead:
            return lambda: self(batch)
        if self._executor is None:
            self._executor = ThreadPoolExecutor(1, thread_name_prefix="shardloader-output")
        try:
            return self._loaded().start(batch, self._executor)
        except Exception as error:
            # It belongs to this batch, and the one before has not been delivered yet.
            failed: Future[Any] = Future()
            failed.set_exception(error)
            return failed.result

    def stop_joining(self) -> None:
        self.joins = self._loaded().joins = False

    def close(self) -> None:
        """Finish what was started and end the thread. Later use starts another."""
        executor, self._executor = self._executor, None
        if executor is not None:
            executor.shutdown()

    def _loaded(self) -> Framework:
        if self._framework is None:
            self._framework = _FRAMEWORKS[self.output](self.pin_memory, self.device)
            self._framework.joins = self.joins
        return self._framework

    def __getstate__(self) -> dict[str, Any]:
        # A process that only carries a converter need not import the framework.
        device = self.device
        if self.output == "jax" and hasattr(device, "client"):  # JAX's devices do not pickle
            device = f"{device.platform}:{device.client.local_devices().index(device)}"
        return {**vars(self), "device": device, "_framework": None, "_executor": None}
