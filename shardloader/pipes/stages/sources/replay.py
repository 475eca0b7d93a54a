"""Going back to a position in data that cannot seek, by reading it again."""

import itertools
import random
import sys
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from shardloader.errors import CheckpointError
from shardloader.pipes.errors import Raised, deliver, pull
from shardloader.pipes.pipe import Pipe

_CHECKED_ITEMS = 64  # of a list or an array in an element


def skip(
    items: Iterator[Any],
    count: int,
    failed: Sequence[int],
    pipe: Pipe,
    check: Callable[[Any], Any] = id,
) -> Iterator[Any]:
    """Read past `count` elements. Those at the positions in `failed` raised errors the first
    time, and may be missing now."""
    errors = set(failed)
    held: list[Any] = []
    for position in range(count):
        try:
            item = held.pop() if held else pull(items)
        except StopIteration:
            if position in errors:
                continue
            raise CheckpointError(
                f"{pipe!r} has {position} elements, but the state was saved after {count}; "
                "its data must be the same each time it is read"
            ) from None
        if position not in errors:
            check(deliver(item))  # a new error: going on would shift every later element
        elif type(item) is not Raised:
            held.append(item)
    return itertools.chain(held, items) if held else items


def checksum(value: Any, running: int) -> int:
    """`running`, continued over the integers and the text in an element.

    Those tell which row it is. Floats may be noise, and other objects differ between processes.
    """
    if isinstance(value, int | np.integer):
        return zlib.crc32(hex(value).encode(), running)
    if isinstance(value, str):
        return zlib.crc32(value.encode(errors="surrogatepass"), running)
    if isinstance(value, np.ndarray) and value.dtype.kind in "iu":
        return zlib.crc32(value.flat[:_CHECKED_ITEMS].tobytes(), running)
    if isinstance(value, dict):  # in any order of its keys
        return (running + sum(checksum(part, running) for part in value.values())) % 2**32
    if isinstance(value, list | tuple):
        for part in value[:_CHECKED_ITEMS]:
            running = checksum(part, running)
    return running


def generator_states() -> dict[str, Any]:
    """The states of the global generators, as plain values that compare with `==`."""
    numpy = np.random.get_state(legacy=False)
    inner = {name: np.asarray(part).tolist() for name, part in numpy["state"].items()}
    states = {"python": random.getstate(), "numpy": {**numpy, "state": inner}}
    if torch := sys.modules.get("torch"):
        states["torch"] = torch.get_rng_state().numpy().tobytes()
    return states


def generators_checksum(names: Collection[str]) -> int:
    states = generator_states() if names else {}
    return zlib.crc32(repr([states.get(name) for name in names]).encode())


@contextmanager
def drawing_again(states: Mapping[str, Any], checksum_at_save: int | None) -> Iterator[None]:
    """Set these generators for the block, and then give them back to the trainer.

    If they end as they were at the save, only the data drew from them, and it may go on doing so.
    """
    before = generator_states() if states else {}
    _set_generators(states)
    try:
        yield
    finally:
        if generators_checksum(states) != checksum_at_save:
            _set_generators(before)


def _set_generators(states: Mapping[str, Any]) -> None:
    if "python" in states:
        version, words, gauss = states["python"]
        random.setstate((version, tuple(words), gauss))
    if "numpy" in states:
        np.random.set_state(states["numpy"])
    if "torch" in states and (torch := sys.modules.get("torch")):
        torch.set_rng_state(torch.tensor(list(states["torch"]), dtype=torch.uint8))
