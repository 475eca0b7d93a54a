"""torch's current device and stream belong to a thread. The iterating thread's are used."""

import sys
from contextvars import ContextVar
from typing import Any

#: The accelerators that converters use. Asking any other for its device would open a context.
in_use: set[Any] = set()
_inherited: ContextVar[dict[Any, tuple[int, Any]] | None] = ContextVar("devices", default=None)


def inherit_devices() -> None:
    """Call this on the iterating thread, in the context in which another will read ahead for it."""
    if _inherited.get() is None:
        backends = filter(None, map(sys.modules.get, ("torch.cuda", "torch.xpu")))
        used = (backend for backend in backends if backend in in_use or backend.is_initialized())
        indices = {backend: backend.current_device() for backend in used}
        _inherited.set({b: (index, b.current_stream(index)) for b, index in indices.items()})


def current_device(backend: Any) -> int:
    inherited = (_inherited.get() or {}).get(backend)
    return inherited[0] if inherited else int(backend.current_device())


def current_stream(backend: Any, index: int) -> Any:
    inherited = (_inherited.get() or {}).get(backend)
    return inherited[1] if inherited and inherited[0] == index else backend.current_stream(index)
