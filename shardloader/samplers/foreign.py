"""Makes the samplers of other libraries, such as torch's, give one order in every process."""

import random
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from shardloader.ordering import derive_seed, planned_seeds
from shardloader.samplers.base import Sampler, planned_epoch


def samplers_in(data: Any) -> Iterator[Any]:
    """`data`, and the samplers within it if it is a batch sampler or a torch `DataLoader`."""
    yield data
    own = getattr(data, "__dict__", {})
    inner = (own.get(name) for name in ("batch_sampler", "sampler"))
    if (sampler := next((one for one in inner if one is not None), None)) is not None:
        yield from samplers_in(sampler)


def seeded_list(sampler: Iterable[Any], epoch: int, seed: int) -> list[Any]:
    """A whole pass, for which the global generators are seeded and then put back."""
    seed = derive_seed(seed, epoch)
    with ExitStack() as undo, planned_seeds(seed), planned_epoch(epoch):
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state(legacy=False))
        random.seed(seed)
        np.random.seed(seed >> 32)
        if torch := sys.modules.get("torch"):
            undo.callback(torch.set_rng_state, torch.get_rng_state())
            torch.default_generator.manual_seed(seed)
        return list(sampler)


def lacks_seed(data: Any) -> bool:
    """Whether it is, or holds, a random sampler of torch's or of ours that was given no seed."""
    *_, sampler = samplers_in(data)
    if isinstance(sampler, Sampler):
        return not sampler._own_seed and getattr(sampler, "shuffle", True)
    kind = getattr(sys.modules.get("torch.utils.data"), "Sampler", ())
    return isinstance(sampler, kind) and getattr(sampler, "generator", False) is None


@contextmanager
def lending_seed(data: Any, seed: int) -> Iterator[None]:
    """Seed a pass that gives its first item within the block, over data that `lacks_seed`. It
    leaves the global generators alone, so any thread may use it."""
    *_, sampler = samplers_in(data)
    with ExitStack() as undo:
        if isinstance(sampler, Sampler):
            undo.enter_context(planned_seeds(seed))
        else:
            undo.callback(setattr, sampler, "generator", None)
            sampler.generator = sys.modules["torch"].Generator().manual_seed(seed)
        yield
