"""What a cursor inherits from the one that opens it, and the hook for profilers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

Step = Callable[..., Any]
Wrap = Callable[[Any, Step], Step]


@dataclass(frozen=True)
class Scope:
    wrap: Wrap | None = None
    #: Set while `element_spec` looks at elements: state that is normally shared goes here instead.
    probe: dict[int, Any] | None = None
    #: Workers page-lock their shared memory, for a `convert(pin_memory=True)` downstream.
    lock_memory: bool = False
    #: The `Loop` that this pass belongs to, if any.
    loop: Any = None
    #: A `shard` downstream needs the same order in every process.
    sharded: bool = False


_scope = ContextVar("shardloader_scope", default=Scope())  # noqa: B039 (it is frozen)


def current_scope() -> Scope:
    return _scope.get()


@contextmanager
def watching(wrap: Wrap) -> Iterator[None]:
    """Let `wrap(pipe, step)` replace the step of every cursor opened inside the block.

    A cursor's step is called as `step(cursor)` for each element. It stays wrapped after the block,
    and so are the cursors it opens later. A `MapPipe` has no cursor: each read made inside the
    block is wrapped, and called as `step(pipe, index)`. A wrapper must not keep the cursor alive.
    """
    token = _scope.set(replace(_scope.get(), wrap=wrap))
    try:
        yield
    finally:
        _scope.reset(token)
