"""Samplers over `range(size)`, whole or shared among replicas."""

from collections.abc import Sized
from typing import Any

import numpy as np

from shardloader.arguments import MOST_ROWS, Ints, place_among, whole_number
from shardloader.errors import ConfigError
from shardloader.memory.host import refuse_copies
from shardloader.ordering import permutation, random_bits
from shardloader.samplers.base import IndexSampler


class _RangeSampler(IndexSampler):
    def __init__(self, size: int | Sized, seed: int | None) -> None:
        super().__init__(seed)
        self.size = self._checked_size(size)

    def reset(self, new_size: int | Sized | None = None) -> None:
        """Go back to the start of the current epoch.

        Args:
            new_size: Another size to sample from, or a dataset of that length.

        Raises:
            ConfigError: The sampler could not have been made with that size.

        Example:
            >>> sampler = sl.SequentialSampler(5)
            >>> sampler.reset(2)
            >>> list(sampler)
            [0, 1]
        """
        if new_size is not None:
            self.size = self._checked_size(new_size)
            self._summary = None
        self._move_to(self._epoch, 0)

    def __len__(self) -> int:
        return self.size

    def _checked_size(self, size: int | Sized) -> int:
        is_dataset = isinstance(size, Sized) and not isinstance(size, str)
        return whole_number(len(size) if is_dataset else size, "size", 0, MOST_ROWS)  # type: ignore[arg-type]

    def _settings(self) -> dict[str, Any]:
        return {"size": self.size}


class SequentialSampler(_RangeSampler):
    """The indices from 0 to `size - 1`, in order.

    Args:
        size: The number of indices, or a dataset of that length.

    Raises:
        ConfigError: `size` is negative, or is neither an integer nor a dataset.

    Example:
        >>> list(sl.SequentialSampler(3))
        [0, 1, 2]
    """

    def __init__(self, size: int | Sized) -> None:
        super().__init__(size, 0)

    def _indices(self, seed: int) -> Ints:
        return np.arange(self.size, dtype=np.int64)


class RandomSampler(_RangeSampler):
    """Indices below `size`, in a new random order each epoch.

    Args:
        size: The number of indices, or a dataset of that length.
        replacement: Whether each draw is independent. Otherwise no index comes again until all
            have come.
        num_samples: The draws in a pass; by default `size`.
        seed: Decides the order. With None, a loader supplies one, or else it is random.

    Raises:
        ConfigError: A number is not whole or is out of range, or there is nothing to draw from.

    Example:
        >>> sorted(sl.RandomSampler(3, num_samples=6, seed=0))
        [0, 0, 1, 1, 2, 2]
    """

    def __init__(
        self,
        size: int | Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        seed: int | None = None,
    ) -> None:
        self.replacement = bool(replacement)
        if num_samples is not None:  # A pass is drawn at once, and takes 8 bytes a sample.
            num_samples = whole_number(num_samples, "num_samples", most=2**34)
        self.num_samples = num_samples
        super().__init__(size, seed)

    def __len__(self) -> int:
        return self.num_samples or self.size

    def _checked_size(self, size: int | Sized) -> int:
        size = super()._checked_size(size)
        if self.num_samples and not size:
            raise ConfigError(f"num_samples={self.num_samples} cannot be drawn from a size of 0")
        return size

    def _indices(self, seed: int) -> Ints:
        if self.replacement or not self.size:
            # The remainder's bias is below size / 2**64.
            return (random_bits(seed, len(self)) % np.uint64(self.size or 1)).astype(np.int64)
        rounds = range(-(-len(self) // self.size))
        return np.concatenate([permutation(seed + i, self.size) for i in rounds])[: len(self)]

    def _settings(self) -> dict[str, Any]:
        return {"size": self.size, "replacement": self.replacement, "num_samples": self.num_samples}


class _DistributedSampler(_RangeSampler):
    def __init__(
        self,
        size: int | Sized,
        num_replicas: int | None,
        rank: int | None,
        allow_duplicates: bool,
        seed: int,
    ) -> None:
        if num_replicas is None or (rank is None and num_replicas != 1):
            refuse_copies(
                type(self).__name__,
                "to divide it, pass num_replicas= and rank=; if each process is to have all of it, "
                "pass num_replicas=1",
            )
        place = 0 if rank is None else rank, 1 if num_replicas is None else num_replicas
        self.part_index, self.num_parts = place_among(*place, "rank", "num_replicas")
        self.allow_duplicates = bool(allow_duplicates)
        super().__init__(size, seed)

    def __len__(self) -> int:
        filler = self.num_parts - 1 if self.allow_duplicates else 0
        return (self.size + filler) // self.num_parts

    def _checked_size(self, size: int | Sized) -> int:
        size = super()._checked_size(size)
        if 0 < size < self.num_parts and not self.allow_duplicates:
            raise ConfigError(
                f"a size of {size} leaves all {self.num_parts} replicas empty; "
                "use allow_duplicates=True, or fewer replicas"
            )
        return size

    def _places(self) -> Ints:
        """This rank's stretch of the common order, which wraps around at the end."""
        start = self.part_index * len(self)
        return np.arange(start, start + len(self), dtype=np.int64) % (self.size or 1)

    def _settings(self) -> dict[str, Any]:
        # Without the rank, so that one rank's state restores them all.
        return {
            "size": self.size,
            "num_replicas": self.num_parts,
            "allow_duplicates": self.allow_duplicates,
        }


class DistributedSequentialSampler(_DistributedSampler):
    """One rank's part of the indices below `size`. Parts are contiguous and equally long.

    Args:
        size: The number of indices, or a dataset of that length.
        num_replicas: The number of ranks. A job of one process may leave it out.
        rank: This rank, from 0. A job of one process may leave it out.
        allow_duplicates: Whether parts are made equal by going on from index 0 again. Otherwise
            the last indices are left out.

    Raises:
        ConfigError: `rank` is not below `num_replicas`, a job of several processes leaves them
            out, or every part would be empty because indices are left out.

    Example:
        >>> [list(sl.DistributedSequentialSampler(5, 2, rank)) for rank in range(2)]
        [[0, 1, 2], [3, 4, 0]]
    """

    def __init__(
        self,
        size: int | Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        allow_duplicates: bool = True,
    ) -> None:
        super().__init__(size, num_replicas, rank, allow_duplicates, 0)

    def _indices(self, seed: int) -> Ints:
        return self._places()


class DistributedRandomSampler(_DistributedSampler):
    """One rank's part of a shuffle that all ranks share. Parts are equally long.

    Args:
        size: The number of indices, or a dataset of that length.
        num_replicas: The number of ranks. A job of one process may leave it out.
        rank: This rank, from 0. A job of one process may leave it out.
        allow_duplicates: Whether parts are made equal by repeating the shuffle's first indices.
            Otherwise its last are left out.
        seed: Decides each epoch's shuffle, so all ranks need the same. With None, a loader
            supplies one, or else it is 0.

    Raises:
        ConfigError: `rank` is not below `num_replicas`, a job of several processes leaves them
            out, or every part would be empty because indices are left out.

    Example:
        >>> first, second = (list(sl.DistributedRandomSampler(6, 2, rank)) for rank in range(2))
        >>> sorted(first + second)
        [0, 1, 2, 3, 4, 5]
    """

    def __init__(
        self,
        size: int | Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        allow_duplicates: bool = True,
        seed: int | None = 0,
    ) -> None:
        super().__init__(size, num_replicas, rank, allow_duplicates, 0 if seed is None else seed)
        self._own_seed = seed is not None

    def _indices(self, seed: int) -> Ints:
        return permutation(seed, self.size)[self._places()]
