"""`load`: the short way to a loader."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal

from shardloader.collate.assembly import Form
from shardloader.collate.fields import (
    Field,
    Fields,
    casts,
    checked_fields,
    column_type,
    fills,
    stored_names,
)
from shardloader.collate.parts import Context
from shardloader.columns import FieldType
from shardloader.columns.kernel import NATIVE
from shardloader.errors import ConfigError
from shardloader.execution import can_start_workers
from shardloader.formats import ReadOptions
from shardloader.loader.dataset_loader import DatasetLoader, check_callable
from shardloader.loader.engine.options import OnError, Options
from shardloader.loader.shards.planner import ShardJob
from shardloader.memory import available_cores
from shardloader.outputs import Converter
from shardloader.plan.ranks import Ranks, checked_ranks
from shardloader.plan.recipes import Recipe, Rows
from shardloader.plan.recipes.sampling import choose_by
from shardloader.samplers.arguments import whole_number
from shardloader.sources.corpus import Corpus
from shardloader.sources.kinds import Source

# One window is being delivered while this many more are made ready.
_WINDOWS_AHEAD = 2
# Without Python code in them, this many batch workers already outrun any training loop.
_MOST_KERNEL_WORKERS, _MOST_WORKERS = 4, 16
_MOST_DATASET_WORKERS = 8


def load(
    source: Source,
    batches: int | Recipe,
    *,
    fields: Fields = None,
    index: bool = False,
    shuffle: bool = False,
    seed: int = 0,
    window: int | None = None,
    transform: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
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
    """A loader of batches, each a dict of arrays, from the shards of `source`.

    Args:
        source: A folder, file, glob or URL, a list or dict of these, `Tokens` or a `Mix`.
        batches: A number of rows, or `Rows`, `Buckets`, `Budget` or `Packed`.
        fields: The names to read, or a dict from a batch's names to stored names or `Field`s.
        index: Whether to add each row's number as `_index`.
        shuffle: Whether each epoch has an order of its own.
        seed: Decides that order, and the draws in transforms. All ranks need the same.
        window: How many rows are shuffled together; by default about 512 MiB of them.
        transform: A function from a row's dict to another.
        batch_transform: A function from a batch to anything.
        workers: `"auto"` for threads, or processes if there is a transform or a `timeout`;
            `"processes"`; (dataset processes, batch processes); or 0 for none.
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
        A loader, each loop over which is one epoch. Its batches depend on none of `workers`,
        `cache` and `memory_budget`.

    Raises:
        ConfigError: An argument cannot work, or no file matches.
        DataError: A shard is damaged, or disagrees with the others.

    Example:
        >>> for batch in sl.load("shards", sl.Buckets(64), shuffle=True):
        ...     ids, lengths = batch["ids"], batch["ids_length"]
    """
    recipe = batches if isinstance(batches, Recipe) else Rows(batches)
    window = None if window is None else whole_number(window, "window")
    check_callable(transform=transform, batch_transform=batch_transform)
    converter, fixed_workers = Converter(output, pin_memory, device), _checked_workers(workers)
    options = Options(
        seed,
        checked_ranks(ranks),
        converter,
        on_error,
        timeout,
        (0, 0),
        _WINDOWS_AHEAD,
        None,
        memory_budget,
    )

    chosen = checked_fields(fields) or {}
    given = fields.items() if transform and isinstance(fields, Mapping) else ()
    own = [name for name, field in given if isinstance(field, Field) and field.stored_name is None]
    reading = ReadOptions(allow_pickle=bool(allow_pickle), max_bytes=memory_budget)
    corpus, made = _corpus(source, chosen, own, reading, on_error == "skip")
    chosen = {name: field for name, field in chosen.items() if name not in made}
    chosen = chosen or {name: Field(name) for name in corpus.schema}
    by = _stored_by(recipe, chosen, corpus.schema)
    places = {n: by.index(f.stored_name) for n, f in chosen.items() if f.stored_name in by}
    form = Form(chosen, places, recipe, bool(index), made)
    types = {name: column_type(name, field, corpus.schema) for name, field in chosen.items()}
    if transform is None:  # else it is the transform's rows that must fit
        form.check(types)

    context = Context(
        form, by, dict(corpus.schema), corpus.options, corpus.skip, transform, batch_transform
    )
    calls_user = bool(transform or batch_transform)
    # Users' functions draw from the global generators, and only a process can be timed out.
    threads = workers == "auto" and NATIVE and not calls_user and timeout is None
    counts = fixed_workers or _worker_counts(corpus, calls_user, threads)
    if workers == "auto" and not (threads or can_start_workers()):
        counts = 0, 0
    options = replace(options, workers=counts, threads=threads)
    return DatasetLoader._of(ShardJob(options, context, corpus, bool(shuffle), window, bool(cache)))


def _corpus(
    source: Any, fields: Mapping[str, Field], own: list[str], reading: ReadOptions, skip: bool
) -> tuple[Corpus, dict[str, Field]]:
    """The corpus, and those of the fields `own` that it lacks, which the transform is to make."""
    source = list(source) if isinstance(source, Iterator) else source  # it may be listed again
    made: dict[str, Field] = {}
    while True:
        read = {name: field for name, field in fields.items() if name not in made}
        stored = tuple(dict.fromkeys(n for field in read.values() for n in stored_names(field)))
        options = replace(reading, fields=stored or None, fill=fills(read))
        try:
            return Corpus(source, options, skip, casts(read)), made
        except ConfigError as error:
            lacking = [n for n in own if n in read and f"there is no field {n!r};" in str(error)]
            if not lacking:
                raise
            made[lacking[0]] = fields[lacking[0]]


def _stored_by(
    recipe: Recipe, fields: Mapping[str, Field], schema: Mapping[str, FieldType]
) -> tuple[str, ...]:
    """The stored names of the fields whose lengths count. `by` may use either name."""
    if not recipe._by_length:
        return ()
    names = [recipe.by] if isinstance(recipe.by, str) else recipe.by
    stored = names and [str(fields[n].stored_name) if n in fields else n for n in names]
    by = choose_by(stored, [name for name, field in schema.items() if field.kind == "ragged"])
    if names and len(by) != len(names):
        raise ConfigError(f"by={recipe.by!r} names one stored field twice; once is enough")
    return by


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


def _worker_counts(corpus: Corpus, calls_user: bool, threads: bool) -> tuple[int, int]:
    cores = available_cores()
    decodes = any(s.remote or (s.info and not s.info.sliceable) for s in corpus.shards)
    # For mapped shards they only wait for the disk. That is worth a thread, but hardly a process.
    dataset = cores if decodes or threads else max(cores // 4, 1)
    return min(dataset, _MOST_DATASET_WORKERS), min(
        cores, _MOST_WORKERS if calls_user else _MOST_KERNEL_WORKERS
    )
