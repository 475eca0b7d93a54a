"""`load`: the short way to a loader."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

from shardloader.arguments import whole_number
from shardloader.collate.parts import Context
from shardloader.collate.spec import Fields
from shardloader.columns.kernel import NATIVE
from shardloader.errors import ConfigError
from shardloader.execution.processes.executor import can_start_workers
from shardloader.formats.info import ReadOptions
from shardloader.loader.bind import bind
from shardloader.loader.dataset_loader import DatasetLoader, check_callable
from shardloader.loader.shard_reader import ShardSpec
from shardloader.loader.spec import OnError, Options
from shardloader.memory.host import available_cores
from shardloader.outputs.output import Converter
from shardloader.plan.ranks import Ranks, checked_ranks
from shardloader.plan.recipes.base import Recipe
from shardloader.plan.recipes.rows import Rows
from shardloader.plan.steps.settings import Steps
from shardloader.sources.corpus import Corpus
from shardloader.sources.kinds import SourceLike

# One window is being delivered while at least this many more are made ready.
_WINDOWS_AHEAD = 2
# More than this would only wait for the training loop, and each process costs memory.
_MOST_WORKERS, _MOST_DATASET_PROCESSES = 32, 8
# Decoders hold the GIL for a part of each row, so threads stop scaling beyond this many.
_MOST_DECODING_THREADS = 4


def load(
    source: SourceLike,
    batches: int | Recipe,
    *,
    fields: Fields = None,
    index: bool = False,
    shuffle: bool = False,
    seed: int = 0,
    window: int | None = None,
    steps: Steps | None = None,
    transform: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    batch_transform: Callable[[dict[str, Any]], Any] | None = None,
    workers: Literal["auto", "processes", 0] | tuple[int, int] = "auto",
    ranks: Ranks | Literal["auto"] | None = "auto",
    output: str = "numpy",
    pin_memory: bool = False,
    device: Any = None,
    allow_pickle: bool = False,
    on_error: OnError = "raise",
    timeout: float | None = None,
    cache: bool = True,
    memory_budget: int | None = None,
) -> DatasetLoader:
    """A loader of batches, each a dict of arrays, from the rows of `source`.

    Args:
        source: A folder, file, glob or URL, or a list or dict of these; an array, a dict of
            arrays, a DataFrame or a table; any dataset with a length; or `Select`, `Weighted`,
            `Mix`, `Items`, `Files`, `Sliding`, `Tokens` or `Documents`.
        batches: A number of rows, or `Rows`, `Buckets`, `Budget`, `Packed` or `Concat`.
        fields: The names to read, or a dict from a batch's names to stored names, or to a `Field`,
            an `Image`, an `Audio` or an `Array`.
        index: Whether to add each row's number as `_index`.
        shuffle: Whether each epoch has an order of its own. Rows are shuffled within windows, each
            of small pieces from all over the source. Compressed blocks stay whole, and remote
            shards are mixed 16 at a time.
        seed: Decides that order, and the draws in transforms. All ranks need the same.
        window: How many rows are shuffled together; by default about 512 MiB of them and at most
            1,048,576. It grows to up to 2 GiB to hold eight row groups.
        steps: Groups the batches into steps that are the same on every world size.
        transform: A function from a row's dict to another.
        collate_fn: A function from the list of a batch's rows, after `transform`, to the batch. It
            takes the place of the loader's padding. Stored rows are dicts of arrays.
        batch_transform: A function from a batch to anything, or a `CausalLM`.
        workers: `"auto"` for threads, or for processes if there is a function or dataset of
            yours, a `timeout`, or decoding on over four cores; `"processes"`;
            (dataset processes, batch processes); or 0 for none.
        ranks: This process among several; found from the launcher by default.
        output: `"numpy"`, `"torch"`, `"jax"` or `"mxnet"`.
        pin_memory: Whether batches come in page-locked memory.
        device: Where to move them.
        allow_pickle: Whether to read pickled objects, which can run code.
        on_error: `"skip"` leaves out, logs and counts bad shards and rows.
        timeout: The seconds that one task may take.
        cache: Whether to keep loaded shards for later epochs.
        memory_budget: The bytes of the cache and the prefetch together.

    Returns:
        A loader, each loop over which is one epoch, unless `steps` has a total. Its batches depend
        on none of `workers`, `cache` and `memory_budget`.

    Raises:
        ConfigError: An argument cannot work, or no file matches.
        DataError: A shard is damaged, or disagrees with the others.

    Example:
        >>> for batch in sl.load("shards", sl.Buckets(64), shuffle=True):
        ...     ids, lengths = batch["ids"], batch["ids_length"]
    """
    recipe = batches if isinstance(batches, Recipe) else Rows(batches)
    window = None if window is None else whole_number(window, "window")
    check_callable(transform=transform, collate_fn=collate_fn, batch_transform=batch_transform)
    converter, fixed_workers = Converter(output, pin_memory, device), _checked_workers(workers)
    cores = min(available_cores(), _MOST_WORKERS)
    options = Options(
        seed=seed,
        ranks=_ranks(ranks, recipe, shuffle, steps, index),
        converter=converter,
        on_error=on_error,
        timeout=timeout,
        workers=(0, 0),
        auto_workers=not fixed_workers,
        dataset_prefetch=max(_WINDOWS_AHEAD, cores // 4),
        batch_prefetch=None,
        memory_budget=memory_budget,
        steps=steps,
    )

    reading = ReadOptions(allow_pickle=bool(allow_pickle), max_bytes=memory_budget)
    context, corpus = bind(
        source,
        recipe,
        fields,
        index=bool(index),
        transform=transform,
        batch_transform=batch_transform,
        reading=reading,
        converter=converter,
        skip=on_error == "skip",
        seed=options.seed,
        collate_fn=collate_fn,
    )

    counts, threads = _choose_workers(workers, context, corpus, cores, timeout)
    options = replace(options, workers=fixed_workers or counts, threads=threads)
    if context.datasets and any(options.workers) and not threads:
        context.datasets.check_pickles()
    spec = ShardSpec(options, context, corpus, bool(cache), shuffle=bool(shuffle), window=window)
    return DatasetLoader._of(spec)


def _ranks(given: object, recipe: Recipe, shuffle: bool, steps: object, index: bool) -> Ranks:
    ranks = checked_ranks(given)
    if steps is not None and ranks.tail == "split":
        raise ConfigError(
            'with steps a batch is the same on every world size, so tail="split" cannot divide it; '
            'use "repeat" or "drop"'
        )
    if shuffle or steps is not None:
        return ranks._by_default("repeat")
    # Divided batches would be filled up with rows that nothing marks and nobody has asked for.
    return ranks._by_default("drop" if recipe.last == "drop" and not index else "split")


def _checked_workers(workers: Any) -> tuple[int, int] | None:
    if isinstance(workers, tuple | list) and len(workers) == 2:
        dataset, batch = (whole_number(count, "a number of workers", 0) for count in workers)
        return dataset, batch
    if workers not in ("auto", "processes", 0):
        raise ConfigError(
            'workers must be "auto", "processes", 0 or (dataset_workers, batch_workers), '
            f"such as (1, 4); not {workers!r}"
        )
    return (0, 0) if workers == 0 else None


def _choose_workers(
    workers: object, context: Context, corpus: Corpus, cores: int, timeout: float | None
) -> tuple[tuple[int, int], bool]:
    """The numbers of dataset and batch workers, and whether they are threads."""
    # Users' functions draw from the global generators, and only a process can be timed out.
    threads = NATIVE and not context.calls_user and timeout is None
    if context.decoders and cores > _MOST_DECODING_THREADS and can_start_workers():
        threads = False
    if workers == "auto" and threads:
        return (cores, cores), True
    if workers == "auto" and not can_start_workers():
        return (0, 0), False
    if context.datasets:
        # There is nothing to read, and a dataset worker would only import the dataset's libraries.
        return (0, cores), False
    decodes = any(s.remote or (s.info and not s.info.sliceable) for s in corpus.shards)
    # For mapped shards they only wait for the disk. That is worth a thread, but hardly a process.
    return (min(cores if decodes else max(cores // 4, 1), _MOST_DATASET_PROCESSES), cores), False
