"""GluonNLP's split into contiguous parts: of indices, and of another sampler's batches."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from shardloader.arguments import MOST_PARTS, MOST_ROWS, Ints, place_among, whole_number
from shardloader.errors import ConfigError
from shardloader.ordering import derive_seed, in_plan, permutation
from shardloader.samplers.base import IndexSampler, Sampler
from shardloader.samplers.foreign import seeded_list


class _Part:
    """One contiguous part of `range(total)`."""

    def __init__(self, total: int, num_parts: int, part_index: int, even_size: bool) -> None:
        self._total, self._index = total, part_index
        if even_size:
            self.size = -(-total // num_parts)
            self._start = min(part_index * self.size, total)
        else:
            shortest, longer = divmod(total, num_parts)
            self.size = shortest + (part_index < longer)
            self._start = part_index * shortest + min(part_index, longer)

    def indices(self, seed: int) -> Ints:
        """The part, filled up to its size with distinct random indices."""
        own = np.arange(self._start, min(self._start + self.size, self._total), dtype=np.int64)
        if len(own) == self.size:
            return own
        filler = permutation(derive_seed(seed, "filler", self._index), self._total)
        return np.concatenate([own, filler[: self.size - len(own)]])


class SplitSampler(IndexSampler):
    """One contiguous part of the indices below `length`, such as one rank's files.

    Args:
        length: The number of indices in all parts together.
        num_parts: The number of parts. The first `length % num_parts` have one index more.
        part_index: The part to give, from 0.
        even_size: Whether all parts are as long as the longest. Short ones are then filled with
            random indices.
        repeat: How many times a pass goes through the part.
        shuffle: Whether the part is shuffled anew each time.
        seed: Decides the order. With None, a loader supplies one, or else it is random.

    Raises:
        ConfigError: There are more parts than indices, or `part_index` is not below `num_parts`.

    Example:
        >>> [list(sl.SplitSampler(5, 2, part, shuffle=False)) for part in range(2)]
        [[0, 1, 2], [3, 4]]
    """

    def __init__(
        self,
        length: int,
        num_parts: int = 1,
        part_index: int = 0,
        even_size: bool = False,
        repeat: int = 1,
        shuffle: bool = True,
        seed: int | None = None,
    ) -> None:
        super().__init__(seed)
        self.length = whole_number(length, "length", most=MOST_ROWS)
        self.part_index, self.num_parts = place_among(
            part_index, num_parts, "part_index", "num_parts"
        )
        if self.length < self.num_parts:
            raise ConfigError(
                f"a length of {length} cannot be split into {num_parts} parts; "
                "use fewer parts, or more files"
            )
        self.even_size, self.shuffle = bool(even_size), bool(shuffle)
        self.repeat = whole_number(repeat, "repeat", most=MOST_PARTS)

    @property
    def _part(self) -> _Part:
        return _Part(self.length, self.num_parts, self.part_index, self.even_size)

    def __len__(self) -> int:
        return self._part.size * self.repeat

    def _indices(self, seed: int) -> Ints:
        rounds = []
        for turn in range(self.repeat):
            turn_seed = derive_seed(seed, self.part_index, turn)
            part = self._part.indices(turn_seed)
            rounds.append(part[permutation(turn_seed, len(part))] if self.shuffle else part)
        return np.concatenate(rounds)

    def _settings(self) -> dict[str, Any]:
        names = ("length", "num_parts", "even_size", "repeat", "shuffle")
        return {name: getattr(self, name) for name in names}


class ShardedIterator(Sampler[Any]):
    """One contiguous part of another sampler's batches, such as one rank's. It may be empty.

    Args:
        sampler: Any iterable with a length. One of shardloader's samplers is run at this one's
            epoch and, if it has no seed, with this one's, so that all parts divide the same pass.
            For any other, this one's seed sets the global generators during the pass.
        num_parts: The number of parts.
        part_index: The part to give, from 0.
        even_size: Whether all parts are as long as the longest. Short ones are then filled with
            random batches.
        seed: All parts need the same. With None, a loader supplies one; or else it is 0 if there
            are several parts, and random if there is one.

    Raises:
        ConfigError: `sampler` has no length, or `part_index` is not below `num_parts`.

    Example:
        >>> list(sl.ShardedIterator([[0, 1], [2, 3], [4]], num_parts=2, part_index=1))
        [[4]]
    """

    _newest = 2  # in which it seeds the pass of another library's sampler

    def __init__(
        self,
        sampler: Any,
        num_parts: int = 1,
        part_index: int = 0,
        even_size: bool = False,
        seed: int | None = None,
    ) -> None:
        if not hasattr(sampler, "__len__"):
            raise ConfigError(f"ShardedIterator needs a sampler with a len(), not {sampler!r}")
        self.part_index, self.num_parts = place_among(
            part_index, num_parts, "part_index", "num_parts"
        )
        super().__init__(0 if seed is None and self.num_parts > 1 else seed)
        self._own_seed = seed is not None
        self.even_size = bool(even_size)
        self._sampler = sampler
        self._version = 1 if isinstance(sampler, Sampler | Sequence) else 2

    def __len__(self) -> int:
        return self._part(len(self._sampler)).size

    def _part(self, total: int) -> _Part:
        return _Part(total, self.num_parts, self.part_index, self.even_size)

    def _items(self, epoch: int, seed: int, start: int) -> Iterator[Any]:
        if isinstance(self._sampler, Sampler):
            batches = self._sampler.for_epoch(epoch, seed)
        else:
            if hasattr(self._sampler, "set_epoch"):
                self._sampler.set_epoch(epoch)
            seeds = self._version > 1 and self.num_parts > 1 and not in_plan()
            batches = seeded_list(self._sampler, epoch, seed) if seeds else list(self._sampler)
        chosen = self._part(len(batches)).indices(derive_seed(seed, epoch))
        return (batches[i] for i in chosen[start:].tolist())

    def _settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = {
            "batches": len(self._sampler),
            "num_parts": self.num_parts,
            "even_size": self.even_size,
        }
        if isinstance(self._sampler, Sampler):
            inner = self._sampler
            settings |= {f"sampler.{key}": value for key, value in inner._settings().items()}
            settings["sampler.seed"] = inner._seed if inner._own_seed else None
        return settings
