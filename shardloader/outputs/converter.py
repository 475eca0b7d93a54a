"""The settings of a loader's last step: from NumPy batches to what the training loop asked for."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Literal

from shardloader.columns.allocator import UNPOOLED, Pool
from shardloader.errors import ConfigError
from shardloader.outputs.output import Output
from shardloader.outputs.to_jax import ToJax
from shardloader.outputs.to_mxnet import ToMXNet
from shardloader.outputs.to_torch_device import torch_output

_OUTPUTS: dict[str, Callable[[bool, Any], Output]] = {
    "numpy": Output,
    "torch": torch_output,
    "jax": ToJax,
    "mxnet": ToMXNet,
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
        self._loaded = _OUTPUTS[output](self.pin_memory, device)

    @cached_property
    def _loaded(self) -> Output:
        """An unpickled converter imports its framework only when it is used."""
        return _OUTPUTS[self.output](self.pin_memory, self.device)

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
