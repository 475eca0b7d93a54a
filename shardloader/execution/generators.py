"""Makes draws part of the plan: those from the global generators, and from the user's own."""

import ctypes
import importlib.util
import pickle
import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from shardloader.columns.kernel import NATIVE, kernel
from shardloader.errors import ConfigError
from shardloader.execution.task import current_task
from shardloader.ordering import planned_seeds

if TYPE_CHECKING:
    from shardloader.execution.held import HeldGenerators

T = TypeVar("T")
# A Mersenne Twister is given this seed before the words of a longer one are mixed into its state.
_BEFORE_WORDS = 19650218
_held: ContextVar["HeldGenerators | None"] = ContextVar("held generators", default=None)
_refusal: ContextVar[str | None] = ContextVar("refusal of a global draw", default=None)


def _torch_generator() -> Any:
    return getattr(sys.modules.get("torch"), "default_generator", None)


class _TorchImport:
    """An import hook that seeds torch at once, if a seeded function is the first to import it."""

    seed: ContextVar[int | None] = ContextVar("seed for torch", default=None)
    unseeded: Any = None  # the state that torch began with

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name != "torch" or (seed := self.seed.get()) is None:
            return None
        token = self.seed.set(None)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.seed.reset(token)
        if run := spec and getattr(spec.loader, "exec_module", None):

            def exec_module(module: Any) -> None:
                spec.loader.exec_module = run
                with generators_put_back():  # the stream must not depend on where the import falls
                    run(module)
                if (generator := _torch_generator()) is not None:
                    self.unseeded = generator.get_state()
                    generator.manual_seed(seed)

            spec.loader.exec_module = exec_module
        return spec


_torch_import = _TorchImport()


def call_seeded(seed: int, fn: Callable[..., T], *args: Any) -> T:
    """`fn(*args)` with `random`, `np.random`, torch and unseeded samplers all set by `seed`, and
    so too the generators of the `holding` block that it is in. See `kept_apart` for the seed."""
    for_random, seed = seed, seed % 2**64
    if held := _held.get():
        held.seed(seed)
    if _refusal.get():
        with planned_seeds(seed):
            return fn(*args)
    random.seed(for_random)
    _seed_numpy(seed)
    if (generator := _torch_generator()) is not None:
        generator.manual_seed(seed)
    elif _torch_import not in sys.meta_path:
        sys.meta_path = [_torch_import, *sys.meta_path]  # another thread may be going through it
    token = _torch_import.seed.set(seed)
    try:
        with planned_seeds(seed):
            return fn(*args)
    finally:
        _torch_import.seed.reset(token)


@cache
def _words_of(bits: Any) -> Any:
    """A view of a Mersenne Twister's state and position, or None for any other bit generator.
    NumPy's functions take many times longer to read, set and seed those than the work needs."""
    if type(bits) is not np.random.MT19937:
        return None
    words = np.ctypeslib.as_array((ctypes.c_uint32 * 625).from_address(bits.ctypes.state_address))
    state = bits.state["state"]
    return words if words.tolist() == [*state["key"], state["pos"]] else None


def _seed_numpy(seed: int) -> None:
    if NATIVE and (words := _words_of(np.random.mtrand._rand._bit_generator)) is not None:
        np.random.seed(_BEFORE_WORDS)
        kernel.mix_seed(words, seed)
    else:
        np.random.seed([seed & 0xFFFFFFFF, seed >> 32])


def _saved_numpy() -> Callable[[], None]:
    """A function that gives `np.random` back the state that it has now."""
    if (words := _words_of(np.random.mtrand._rand._bit_generator)) is None:
        return partial(np.random.set_state, np.random.get_state(False))
    before = words.copy()
    # Normal numbers are made in pairs. If one is waiting, drawing it leaves the words as they are.
    normal, waited = np.random.standard_normal(), words.tobytes() == before.tobytes()

    def put_back() -> None:
        if waited:
            np.random.set_state(("MT19937", before[:-1].tolist(), int(before[-1]), 1, normal))
        else:
            np.random.seed(0)  # which drops a waiting number
            words[:] = before

    put_back()
    return put_back


@contextmanager
def holding(held: "HeldGenerators | None") -> Iterator[None]:
    """Within the block, these are seeded and put back together with the global generators."""
    token = _held.set(held)
    try:
        yield
    finally:
        _held.reset(token)


def made_generators() -> bool:
    """Whether the first seeded call made generators at their first use, and so drew from them
    unseeded. It must then be made again."""
    held = _held.get()
    return held is not None and not held.settled and held.settle()


def on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def on_another_thread(what: str, advice: str) -> Iterator[None]:
    """For something that was made on the main thread, and runs the user's code on another.

    The threads share the global generators, so seeding those would change the draws of both.
    Within the block they are left alone, which is right for as long as nobody draws from them."""
    token = _refusal.set(
        f"{what} is read on another thread than the one that made it, where it cannot seed the "
        f"global random generators, and your code has drawn from them meanwhile; {advice}"
    )
    try:
        yield
    finally:
        _refusal.reset(token)


def generators_kept() -> AbstractContextManager[None]:
    """Leave the trainer's own generators as they were."""
    return _held_put_back() if current_task().remote else generators_put_back()


def generators_put_back() -> AbstractContextManager[None]:
    return _unchanged(refusal) if (refusal := _refusal.get()) else _all_put_back()


@contextmanager
def _unchanged(refusal: str) -> Iterator[None]:
    generator = _torch_generator()

    def states() -> bytes:
        torch = None if generator is None else generator.get_state().numpy()
        return pickle.dumps((random.getstate(), np.random.get_state(False), torch))

    before = states()
    with _held_put_back():
        yield
    if states() != before:
        raise ConfigError(refusal)


@contextmanager
def _all_put_back() -> Iterator[None]:
    python, put_back_numpy, generator = random.getstate(), _saved_numpy(), _torch_generator()
    torch = None if generator is None else generator.get_state()
    try:
        with _held_put_back():
            yield
    finally:
        random.setstate(python)
        put_back_numpy()
        if (torch := _torch_import.unseeded if torch is None else torch) is not None:
            _torch_generator().set_state(torch)


@contextmanager
def _held_put_back() -> Iterator[None]:
    """In workers too, where a later search tells from their states which are twins."""
    states = held.states() if (held := _held.get()) else ()
    try:
        yield
    finally:
        for put, state in states:
            put(state)
