"""`load`: the short way to a loader."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from shardloader.collate.assembly import Form
from shardloader.collate.causal import CausalLM
from shardloader.collate.decoders.choosing import decoded_types, decoders_in, undecoded
from shardloader.collate.fields import (
    Field,
    Fields,
    checked_fields,
    column_type,
)
from shardloader.collate.items import Fetcher
from shardloader.collate.parts import Context
from shardloader.columns.kernel import NATIVE
from shardloader.errors import ConfigError
from shardloader.execution import can_start_workers
from shardloader.formats import ReadOptions
from shardloader.loader.dataset_loader import DatasetLoader, check_callable
from shardloader.loader.engine.options import OnError, Options
from shardloader.loader.shards.measures import resolve_by
from shardloader.loader.shards.opening import OpenedSource
from shardloader.loader.steps.job import shard_job
from shardloader.loader.token_fields import as_long, implied_fields
from shardloader.memory import available_cores
from shardloader.outputs import Converter
from shardloader.plan.ranks import Ranks, checked_ranks
from shardloader.plan.recipes import Recipe, Rows
from shardloader.plan.steps import Steps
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
    steps: Steps | None = None,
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
    """A loader of batches, each a dict of arrays, from the rows of `source`.

    Args:
        source: A folder, file, glob or URL, or a list or dict of these; an array, a dict of
            arrays, a DataFrame or a table; any dataset with a length; or `Select`, `Weighted`,
            `Mix`, `Items`, `Files`, `Tokens` or `Documents`.
        batches: A number of rows, or `Rows`, `Buckets`, `Budget`, `Packed` or `Concat`.
        fields: The names to read, or a dict from a batch's names to stored names, or to a `Field`,
            an `Image` or an `Audio`.
        index: Whether to add each row's number as `_index`.
        shuffle: Whether each epoch has an order of its own.
        seed: Decides that order, and the draws in transforms. All ranks need the same.
        window: How many rows are shuffled together; by default about 512 MiB of them.
        steps: Groups the batches into steps that are the same on every world size.
        transform: A function from a row's dict to another.
        batch_transform: A function from a batch to anything, or a `CausalLM`.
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
    check_callable(transform=transform, batch_transform=batch_transform)
    causal = None
    if type(batch_transform) is CausalLM:  # the kernel does its work; a subclass is the user's
        causal, batch_transform = batch_transform, None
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
        steps=steps,
    )

    decoders = decoders_in(fields)
    chosen = checked_fields(undecoded(fields, decoders)) or {}
    given = fields.items() if transform and isinstance(fields, Mapping) else ()
    own = [name for name, field in given if isinstance(field, Field) and field.stored_name is None]
    reading = ReadOptions(allow_pickle=bool(allow_pickle), max_bytes=memory_budget)
    implied = {} if transform else implied_fields(chosen, causal)
    opened = OpenedSource(
        source,
        chosen | implied,
        [*own, *implied],
        reading,
        on_error == "skip",
        options.seed,
        decoders,
    )
    decoders, chosen = opened.decoders, undecoded(chosen, opened.decoders)
    corpus, made = opened.corpus, {n: f for n, f in opened.made.items() if n not in implied}
    if opened.datasets:  # their fields show only once they are fetched
        made = {name: chosen[name] for name in own}
    else:
        chosen = {name: f for name, f in (chosen | implied).items() if name not in opened.made}
        chosen = chosen or {name: Field(name) for name in corpus.schema}
    recipe, by = resolve_by(recipe, chosen, opened, causal)
    named = chosen or {name: Field(name) for name in by}
    keys = {name: name if name in decoders else f.stored_name for name, f in named.items()}
    places = {name: by.index(key) for name, key in keys.items() if key in by}
    has_source = bool(index and corpus.mix and corpus.mix.names)
    form = Form(chosen, places, recipe, bool(index), made, has_source, causal)
    if opened.datasets:
        transform, by = opened.fetcher(transform, bool(by)), ()
    else:
        types = {name: column_type(name, field, corpus.schema) for name, field in chosen.items()}
        types |= decoded_types(decoders, corpus.schema)
        by = () if corpus.sized_by else by
        form = form.with_along(types, partial(as_long, corpus))
        if transform is None:  # else it is the transform's rows that must fit
            form.check(types)

    context = Context(
        form,
        by,
        dict(corpus.schema),
        corpus.options,
        corpus.skip,
        transform,
        batch_transform,
        decoders,
    )
    calls_user = bool(transform or batch_transform)
    # Users' functions draw from the global generators, and only a process can be timed out.
    threads = workers == "auto" and NATIVE and not calls_user and timeout is None
    counts = fixed_workers or _worker_counts(corpus, calls_user or bool(decoders), threads)
    if workers == "auto" and not (threads or can_start_workers()):
        counts = 0, 0
    if isinstance(transform, Fetcher):
        # There is nothing to read, and a dataset worker would only import the dataset's libraries.
        counts = fixed_workers or (0, counts[1])
        if any(counts):
            transform.check_pickles()
    options = replace(options, workers=counts, threads=threads)
    return DatasetLoader._of(
        shard_job(options, context, corpus, bool(shuffle), window, bool(cache))
    )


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


def _worker_counts(corpus: Corpus, slow_rows: bool, threads: bool) -> tuple[int, int]:
    cores = available_cores()
    decodes = any(s.remote or (s.info and not s.info.sliceable) for s in corpus.shards)
    # For mapped shards they only wait for the disk. That is worth a thread, but hardly a process.
    dataset = cores if decodes or threads else max(cores // 4, 1)
    return min(dataset, _MOST_DATASET_WORKERS), min(
        cores, _MOST_WORKERS if slow_rows else _MOST_KERNEL_WORKERS
    )
