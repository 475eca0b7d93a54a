"""Has the dataset workers read the headers and versions of many shards."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any, TypeVar

from shardloader.errors import DataError
from shardloader.execution import Future
from shardloader.loader.engine.workers import Workers
from shardloader.memory import FileStamp, guard, stamps
from shardloader.sources.corpus import Corpus, describe_shards
from shardloader.sources.shard import Shard

T = TypeVar("T")
_SHARDS_A_TASK = 256


def describe_all(corpus: Corpus, lengths: bool, workers: Workers) -> None:
    def start(numbers: list[int]) -> Future[list[Shard | DataError]]:
        shards = [corpus.shards[number] for number in numbers]
        arguments = describe_shards, shards, corpus.options, lengths
        return workers.submit(guarded_task, *arguments, label=label(shards))

    unknown = corpus.unknown
    outcomes = chain.from_iterable(workers.map(start, _chunks(unknown, workers)))
    for number, outcome in zip(unknown, outcomes, strict=True):
        corpus.learn(number, outcome)


def stamp_all(
    files: list[FileStamp], whole: bool, since: int, workers: Workers
) -> Iterator[FileStamp]:
    def start(chunk: list[FileStamp]) -> Future[list[FileStamp]]:
        return workers.submit(_stamp, chunk, whole, since, label=chunk[0].path)

    chunks = (files[at : at + _SHARDS_A_TASK] for at in range(0, len(files), _SHARDS_A_TASK))
    return chain.from_iterable(workers.map(start, chunks))


def _stamp(context: object, *arguments: Any) -> list[FileStamp]:
    return stamps.stamp_files(*arguments)


def guarded_task(context: object, read: Callable[..., T], *args: Any) -> T:
    return guard.guarded(read, context, *args)


def label(shards: Sequence[Shard]) -> str:
    """What errors call a task on these shards."""
    paths = list(dict.fromkeys(shard.path for shard in shards))
    return ", ".join(paths[:8]) + (f" and {len(paths) - 8:,} more" if len(paths) > 8 else "")


def task_size(shards: int, workers: Workers) -> int:
    """How many of these shards one task takes."""
    return min(max(shards // (4 * workers.depth + 4), 1), _SHARDS_A_TASK)


def _chunks(items: list[T], workers: Workers) -> Iterator[list[T]]:
    size = task_size(len(items), workers)
    return (items[start : start + size] for start in range(0, len(items), size))
