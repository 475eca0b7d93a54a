"""What every sampler does: passes, epochs, and a state that can be saved mid-pass."""

import copy
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import chain, islice, pairwise
from operator import length_hint
from typing import Any, Generic, TypeVar

import numpy as np

from shardloader.arguments import Ints, whole_number
from shardloader.errors import CheckpointError
from shardloader.ordering import derive_seed, in_plan, planned_seeds, resolve_seed

Item = TypeVar("Item")

_planned_epoch = ContextVar("shardloader_planned_epoch", default=0)


@contextmanager
def planned_epoch(epoch: int) -> Iterator[None]:
    """For a pass within a plan over another library's sampler, which may hold one of ours. If that
    has a seed of its own, only the epoch can make its passes differ."""
    token = _planned_epoch.set(epoch)
    try:
        yield
    finally:
        _planned_epoch.reset(token)


class Sampler(ABC, Generic[Item]):
    """The base class of the samplers. Each loop over one is a pass, and starts a new epoch.

    A pass depends only on the settings, the seed and the epoch. Within a loader's plan a sampler
    keeps no count of passes, so it does not matter which worker has used it before.
    """

    #: So many items are made at a time, and a loop takes them without running any Python.
    _at_once = 16
    #: The latest version of its class's states, and the one that this run began with.
    _newest = _version = 1

    def __init__(self, seed: int | None = None) -> None:
        self._own_seed = seed is not None
        self._seed = resolve_seed(seed)
        self._summary: dict[str, Any] | None = None
        self._move_to(0, 0)

    @abstractmethod
    def __len__(self) -> int:
        """The items in a whole pass."""

    @abstractmethod
    def _items(self, epoch: int, seed: int, start: int) -> Iterator[Item]:
        """That pass from its item `start` on. It changes nothing."""

    @abstractmethod
    def _settings(self) -> dict[str, Any]:
        """What a state is valid for: JSON values and integer arrays."""

    def __iter__(self) -> Iterator[Item]:
        if in_plan():
            epoch = max(self._epoch, _planned_epoch.get() if self._own_seed else 0)
            return self._items(epoch, self._planned_seed(), 0)
        return chain.from_iterable(self._counted_pass())

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. Without this call, passes count up from 0.

        Args:
            epoch: Counted from 0. A position that was just restored in that epoch is kept.

        Raises:
            ConfigError: `epoch` is not an integer of 0 or more.

        Example:
            >>> sampler = sl.RandomSampler(10, seed=0)
            >>> first = list(sampler)
            >>> sampler.set_epoch(0)
            >>> list(sampler) == first
            True
        """
        epoch = whole_number(epoch, "epoch", 0)
        if self._pass is not None or epoch != self._epoch:
            self._move_to(epoch, 0)

    def for_epoch(self, epoch: int, seed: int) -> list[Item]:
        """List the whole pass of an epoch, and leave the sampler's position as it is.

        Args:
            epoch: Counted from 0.
            seed: The seed to use, unless the sampler was given one of its own.

        Returns:
            The indices, or the batches of indices.

        Example:
            >>> sampler = sl.RandomSampler(10)
            >>> sampler.for_epoch(3, seed=0) == sampler.for_epoch(3, seed=0)
            True
        """
        if self._customised():
            with planned_seeds(derive_seed(seed, epoch)):
                twin = copy.copy(self)
                twin._move_to(epoch, 0)
                return list(twin)
        return list(self._items(epoch, self._seed if self._own_seed else seed, 0))

    def state_dict(self) -> dict[str, Any]:
        """Save the position, which may be in the middle of a pass.

        Returns:
            A small dict of JSON values: the settings, the seed, the epoch and the items given.

        Example:
            >>> sampler = sl.SequentialSampler(5)
            >>> next(iter(sampler)), sampler.state_dict()["position"]
            (0, 1)
        """
        if self._summary is None:
            self._summary = _summarise(self._settings())
        return {
            "version": self._version,
            "sampler": type(self).__name__,
            "settings": dict(self._summary),
            "seed": self._seed,
            "epoch": self._epoch,
            "position": self._given(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved position, with the seed that it had.

        Args:
            state: What `state_dict` returned.

        Raises:
            CheckpointError: The state is damaged, or is of another class, other settings or a
                newer version.

        Example:
            >>> sampler, resumed = sl.SequentialSampler(4), sl.SequentialSampler(4)
            >>> first = next(iter(sampler))
            >>> resumed.load_state_dict(sampler.state_dict())
            >>> list(resumed)
            [1, 2, 3]
        """
        _check_state(state, self.state_dict(), len(self), self._newest)
        self._seed, self._version = state["seed"], state["version"]
        self._move_to(state["epoch"], state["position"])

    def __getstate__(self) -> dict[str, Any]:
        """A copy goes on from where this one is."""
        return {**vars(self), "_pass": None, "_position": self._given()}

    def __repr__(self) -> str:
        shown = (f"{k}={v!r}" for k, v in self._settings().items() if np.ndim(v) == 0)
        return f"{type(self).__name__}({', '.join(shown)})"

    def _move_to(self, epoch: int, position: int) -> None:
        self._epoch, self._position = epoch, position
        #: While a loop moves the position, the items before it that have yet to be taken.
        self._pass: Iterator[Item] | None = None

    def _given(self) -> int:
        return self._position - length_hint(self._pass)

    def _begin_pass(self) -> None:
        if self._pass is not None:  # the last one was left unfinished
            self._move_to(self._epoch + 1, 0)
        self._pass = iter([])

    def _counted_pass(self) -> Iterator[Iterator[Item]]:
        # A generator does nothing until it is asked, and torch's DataLoader makes unused ones.
        self._begin_pass()
        mine, items = self._pass, self._items(self._epoch, self._seed, self._position)
        while some := list(islice(items, self._at_once)):
            left = iter(some)
            if self._pass is mine:
                self._pass, self._position = (mine := left), self._position + len(some)
            yield left
        if self._pass is mine:
            self._move_to(self._epoch + 1, 0)

    def _planned_seed(self) -> int:
        return resolve_seed(self._seed if self._own_seed else None)

    def _customised(self) -> bool:
        """Whether a user's subclass has its own iteration, which no short cut may bypass."""
        return type(self).__iter__ is not Sampler.__iter__


class IndexSampler(Sampler[int]):
    """A sampler of single indices."""

    _at_once = 4096

    @abstractmethod
    def _indices(self, seed: int) -> Ints:
        """The pass that this seed stands for."""

    def _items(self, epoch: int, seed: int, start: int) -> Iterator[int]:
        indices = self._indices(derive_seed(seed, epoch))
        firsts = range(start, len(indices), self._at_once)
        return chain.from_iterable(indices[at : at + self._at_once].tolist() for at in firsts)


class BatchSampler(Sampler[Item]):
    """A sampler of batches of indices."""

    @abstractmethod
    def _batches(self, seed: int) -> tuple[Ints, Ints]:
        """The pass that this seed stands for, in arrays that the caller may keep and change."""

    def _item(self, rows: Ints) -> Any:
        return rows.tolist()

    def _items(self, epoch: int, seed: int, start: int) -> Iterator[Item]:
        rows, bounds = self._batches(derive_seed(seed, epoch))
        return (self._item(rows[a:b]) for a, b in pairwise(bounds[start:].tolist()))

    def as_arrays(self) -> tuple[Ints, Ints]:
        """Take the next pass as two arrays, which is faster than a loop over it.

        Returns:
            `(rows, bounds)`, where batch `b` is `rows[bounds[b]:bounds[b + 1]]`.

        Example:
            >>> sl.SortedBucketSampler([5, 9, 7], batch_size=2).as_arrays()
            (array([1, 2, 0]), array([0, 2, 3]))
        """
        if self._customised():
            batches = [np.empty(0, np.int64), *(np.asarray(batch, np.int64) for batch in self)]
            return np.concatenate(batches), np.cumsum([len(batch) for batch in batches])
        if in_plan():
            return self._batches(derive_seed(self._planned_seed(), self._epoch))
        self._begin_pass()
        rows, bounds = self._batches(derive_seed(self._seed, self._epoch))
        rest = bounds[self._position :]
        self._move_to(self._epoch + 1, 0)
        return rows[rest[0] :], rest - rest[0]


def _summarise(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings as small JSON, with a digest in place of each array."""
    return {k: _digest(v) if isinstance(v, np.ndarray) else v for k, v in settings.items()}


def _digest(array: Any) -> str:
    return hashlib.sha256(np.ascontiguousarray(array, "<i8").data).hexdigest()[:16]


def _check_state(state: Any, own: Mapping[str, Any], length: int, newest: int) -> None:
    """Refuse a state that does not belong to the sampler whose state is `own`."""
    name = own["sampler"]
    if not isinstance(state, Mapping) or type(state.get("version")) is not int:
        raise CheckpointError(f"this is not a sampler's state; pass what {name}.state_dict() gave")
    if state["version"] > newest:
        raise CheckpointError(
            f"the state has version {state['version']}, and this shardloader reads up to "
            f"{newest}; upgrade shardloader"
        )
    damaged = [key for key, value in own.items() if type(state.get(key)) is not type(value)]
    if damaged:
        raise CheckpointError(f"the state is damaged: {damaged} missing or of the wrong type")
    if state["sampler"] != name:
        raise CheckpointError(f"the state is a {state['sampler']}'s, and this is a {name}")
    differences = [
        f"{key} was {state['settings'].get(key)!r} and is {value!r}"
        for key, value in own["settings"].items()
        if state["settings"].get(key) != value
    ]
    if differences:
        raise CheckpointError(
            f"the state is from another {name}: {'; '.join(differences)}; "
            "build the sampler as it was built then"
        )
    if state["epoch"] < 0 or not 0 <= state["position"] <= length:
        raise CheckpointError(
            f"the state is at item {state['position']} of epoch {state['epoch']}, "
            f"which a {name} of {length} items does not have"
        )
