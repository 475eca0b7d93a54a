"""`Deferred`: a value in a NumPy batch that becomes a tensor only on its device."""

from abc import ABC, abstractmethod
from typing import Any


class Deferred(ABC):
    """A worker makes it without torch, and the converter calls `build` off the trainer's thread."""

    @abstractmethod
    def build(self, device: Any) -> Any:
        """The finished tensor on this `torch.device`. Its work is queued on the current stream."""
