"""Makes draws from the global generators part of the plan."""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from shardloader.execution.context import current_task
from shardloader.samplers.randomness import planned_seeds

T = TypeVar("T")


def _torch_generator() -> Any:
    return getattr(sys.modules.get("torch"), "default_generator", None)


def call_seeded(seed: int, fn: Callable[..., T], *args: Any) -> T:
    """`fn(*args)` with `random`, `np.random`, torch and unseeded samplers all set by `seed`."""
    random.seed(seed)
    np.random.seed([seed & 0xFFFFFFFF, seed >> 32 & 0xFFFFFFFF])
    if (generator := _torch_generator()) is not None:
        generator.manual_seed(seed)
    with planned_seeds(seed):
        result = fn(*args)
    if generator is None and (late := _torch_generator()) is not None:
        # `fn` imported torch itself. If it also drew from it, that draw had no seed.
        untouched = type(late)().manual_seed(late.initial_seed())
        if not late.get_state().equal(untouched.get_state()):
            return call_seeded(seed, fn, *args)
    return result


@contextmanager
def generators_kept() -> Iterator[None]:
    """Leave the trainer's own generators as they were."""
    if current_task().remote:
        yield
        return
    python, numpy, generator = random.getstate(), np.random.get_state(False), _torch_generator()
    torch = None if generator is None else generator.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        if generator is not None:
            generator.set_state(torch)
