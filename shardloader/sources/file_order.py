"""The order in which the full form reads its files, as its `file_sampler` gives it."""

import itertools
import numbers
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardloader.errors import ConfigError
from shardloader.execution.generators import call_seeded, generators_kept
from shardloader.ordering import derive_seed, planned_seeds
from shardloader.samplers import RandomSampler, Sampler, SequentialSampler, SplitSampler

_MOST_FILES_AN_EPOCH = 1 << 24
_MOST_REPLAYS = 10_000
_FIXED = list, tuple, range, np.ndarray, SequentialSampler


@dataclass(eq=False)
class FileOrder:
    """`known` has the order of some epochs, as a foreign sampler may never give one again.
    `passes` counts how often the sampler has been read."""

    sampler: Iterable[int]
    files: int
    seed: int
    known: dict[int, list[int]] = field(default_factory=dict, repr=False)
    passes: int = 0

    @property
    def fixed(self) -> bool:
        """Whether all epochs are known to have the same order."""
        return type(self.sampler) in _FIXED

    @property
    def plain(self) -> bool:
        """Whether the sampler is known to leave the global generators alone."""
        return self.fixed or type(self.sampler) in (RandomSampler, SplitSampler)

    @property
    def divides(self) -> bool:
        """Whether the sampler gives this process a part of its own."""
        if isinstance(sampler := self.sampler, Sequence | np.ndarray):
            return len(set(self.of(0))) < self.files
        return getattr(sampler, "num_parts", getattr(sampler, "num_replicas", 1)) != 1

    def of(self, epoch: int) -> list[int]:
        if epoch not in self.known:
            # One that keeps a state of its own reaches an epoch only through those before it.
            stateful = not isinstance(self.sampler, Sequence | np.ndarray)
            stateful = stateful and not hasattr(self.sampler, "set_epoch")
            first = self.passes if stateful and self.passes <= epoch < _MOST_REPLAYS else epoch
            for turn in range(first, epoch + 1):
                # It is not `kept_apart`, since a sampler has drawn before a state can be loaded.
                seed = derive_seed(self.seed, turn, "files")
                with planned_seeds(seed) if self.plain else generators_kept():
                    drawn = self._draw(turn) if self.plain else call_seeded(seed, self._draw, turn)
                order = self._checked(drawn)
                kept = {e: known for e, known in self.known.items() if abs(e - turn) < 3 or not e}
                self.known, self.passes = {**kept, turn: order}, self.passes + 1
        return self.known[epoch]

    def _checked(self, order: list[Any]) -> list[int]:
        for index in order:
            if not isinstance(index, numbers.Integral) or not 0 <= int(index) < self.files:
                raise ConfigError(
                    f"file_sampler gave {index!r}, but {self.files:,} files match; "
                    "it must yield their numbers, from 0"
                )
        return list(map(int, order))

    def _draw(self, epoch: int) -> list[Any]:
        if isinstance(sampler := self.sampler, Sampler):
            return sampler.for_epoch(epoch, self.seed)
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)
        order = list(itertools.islice(sampler, _MOST_FILES_AN_EPOCH + 1))
        if len(order) > _MOST_FILES_AN_EPOCH:
            raise ConfigError(f"file_sampler gave over {_MOST_FILES_AN_EPOCH:,} files; it must end")
        return order
