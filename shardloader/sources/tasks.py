"""Tasks on many shards, for the dataset workers of a loader."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, Protocol, TypeVar

from shardloader.errors import DataError
from shardloader.execution.task import Future
from shardloader.memory import guard
from shardloader.sources.corpus import Corpus, describe_shards
from shardloader.sources.shard import Shard

_SHARDS_A_TASK = 256
T = TypeVar("T")


class Tasks(Protocol):
    """The dataset workers of a loader."""

    @property
    def depth(self) -> int:
        """How many small tasks keep them busy."""

    @property
    def alone(self) -> bool:
        """Whether no other rank must take the same steps."""

    def submit(self, fn: Callable[..., Any], *args: Any, label: str) -> Future[Any]: ...

    def map(self, start: Callable[[Any], Future[T]], items: Iterable[Any]) -> Iterator[T]: ...


def describe_all(corpus: Corpus, lengths: bool, workers: Tasks) -> None:
    """Have the workers read the headers that have not been read yet."""

    def start(numbers: list[int]) -> Future[list[Shard | DataError]]:
        shards = [corpus.shards[number] for number in numbers]
        arguments = describe_shards, shards, corpus.options, lengths
        return workers.submit(guarded_task, *arguments, label=label(shards))

    size = task_size(len(unknown := corpus.unknown), workers)
    chunks = (unknown[first : first + size] for first in range(0, len(unknown), size))
    outcomes = chain.from_iterable(workers.map(start, chunks))
    for number, outcome in zip(unknown, outcomes, strict=True):
        corpus.learn(number, outcome)


def guarded_task(context: object, read: Callable[..., T], *args: Any) -> T:
    return guard.guarded(read, context, *args)


def label(shards: Sequence[Shard]) -> str:
    """What errors call a task on these shards."""
    paths = list(dict.fromkeys(shard.path for shard in shards))
    return ", ".join(paths[:8]) + (f" and {len(paths) - 8:,} more" if len(paths) > 8 else "")


def task_size(shards: int, workers: Tasks) -> int:
    """How many of these shards one task takes."""
    return min(max(shards // (4 * workers.depth + 4), 1), _SHARDS_A_TASK)
