"""The dataset workers' part of the full form: `dataset_fn`, then `batch_sampler_fn`."""

from copy import copy
from typing import Any, NamedTuple

import numpy as np

from shardloader.collate.file_window import FileContext, FileWindow, LoadedDataset
from shardloader.columns.column import Ints, chain, offsets_of
from shardloader.columns.datasets import ArrayDataset, Dataset
from shardloader.errors import ConfigError, DataError
from shardloader.execution.failures import note_users_code
from shardloader.execution.generators import call_seeded, generators_kept, holding
from shardloader.execution.task import Keep, SharedValue, section
from shardloader.formats.numpy_dataset import NumpyDataset
from shardloader.memory import stamps
from shardloader.memory.mapping import (
    file_origin,
    guarded,
    native_guard,
    read_ahead,
    recording_files,
    watched_mappings,
)
from shardloader.memory.stamps import FileWatch
from shardloader.ordering import derive_seed, kept_apart
from shardloader.plan.recipes.base import Batches, PlannedBatches
from shardloader.samplers import BatchSampler
from shardloader.sources.problems import Problem, skippable, summary_of


class Summary(NamedTuple):
    sizes: Ints  # into how many parts each step could be divided
    dropped_rows: int
    nbytes: int
    problems: tuple[Problem, ...]


def open_numpy_files(paths: list[str], **options: Any) -> Dataset:
    """The default `dataset_fn`: the files' rows, one file after another."""
    datasets = [NumpyDataset(path, **options) for path in paths]
    if len(datasets) == 1:
        return datasets[0]
    for path, dataset in zip(paths, datasets, strict=True):
        if dataset.keys != datasets[0].keys:
            raise DataError(f"{path}: it has {dataset.keys}, but {paths[0]} has {datasets[0].keys}")
    joined = ArrayDataset(*map(chain, zip(*(d.columns for d in datasets), strict=True)))
    joined.names = datasets[0].names
    return joined


def open_window(
    context: FileContext,
    paths: list[str],
    cached: SharedValue[FileWindow] | None,
    seeds: tuple[int, int],
    boundaries: tuple[int, ...],
) -> Keep[FileWindow]:
    """`seeds` are the dataset's and the window's. The dataset of `cached` is used again."""
    from shardloader.execution.held import held_by  # `load` imports this module too

    label = ", ".join(paths)
    functions = {
        "dataset_fn": (context.dataset_fn, context.dataset_params),
        "batch_sampler_fn": (context.batch_sampler_fn, context.batch_sampler_params),
    }
    with holding(held_by(context, **functions)), generators_kept():
        loaded = cached.get().loaded if cached else _load(context, paths, seeds[0])
        for error in FileWatch(loaded.mapped).changed().values():
            raise error
        try:
            seed = kept_apart(derive_seed(seeds[1], "sampler"), context.apart)
            with section("batch_sampler_fn"):
                batches, devices, dropped = call_seeded(seed, _sample, context, loaded.dataset)
        except Exception as error:
            note_users_code(error, f"batch_sampler_fn, on {label}")
            raise
    batches = batches.divided(boundaries)
    window = FileWindow(cached or loaded, label, batches, devices, seeds[1])
    sizes = batches.sizes if devices is None else np.ones(len(devices) - 1, np.int64)
    if getattr(context.batch_sampler_fn, "last", None) == "drop":  # a part could not be padded
        sizes = np.ones_like(sizes)
    columns = loaded.dataset.columns if isinstance(loaded.dataset, Dataset) else None
    nbytes = sum(c.nbytes for c in columns or ()) or sum(file.size for file in loaded.mapped)
    return Keep(window, Summary(sizes, dropped, nbytes, loaded.problems))


class Unreadable(DataError):
    """No file of a window could be loaded, and `on_error="skip"` was given."""


def _load(context: FileContext, paths: list[str], seed: int) -> LoadedDataset:
    seed = kept_apart(seed, context.apart)

    def load(paths: list[str]) -> Any:
        try:
            return guarded(
                call_seeded, seed, lambda: context.dataset_fn(list(paths), **context.dataset_params)
            )
        except Exception as error:
            note_users_code(error, f"dataset_fn, on {', '.join(paths)}")
            raise

    problems = []
    with recording_files() as mapped, section("dataset_fn"):
        try:
            dataset = load(paths)
        except Exception as error:
            if not skippable(error, context.skip):
                raise
            for path in paths if len(paths) > 1 else ():  # alone, each shows if it is at fault
                try:
                    load([path])
                except Exception as own:
                    if not skippable(own, True):
                        raise
                    problems.append(Problem(summary_of(own), shard=path))
            good = [path for path in paths if all(path != bad.shard for bad in problems)]
            if not problems or not good:
                raise Unreadable(summary_of(error)) from error
            mapped.clear()
            dataset = load(good)
    if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__"):
        raise ConfigError(f"dataset_fn must return rows with a len() and indexing: {dataset!r:.80}")
    columns = dataset.columns or () if isinstance(dataset, Dataset) else ()
    buffers = [buffer for column in columns for buffer in column.buffers()]
    for buffer in buffers:
        read_ahead(buffer)
    mapped &= {mapping.file for mapping in watched_mappings()}  # the others are free to change
    buffers += [dataset] if isinstance(dataset, np.ndarray) else []
    foreign = {origin[0] for origin in map(file_origin, buffers) if origin} - mapped
    gone = FileWatch(files := mapped | foreign).changed()  # such as a download, deleted again
    kept = [file for file in files if file.path not in gone]
    kept = stamps.stamp_files(kept, sum(file.size for file in kept) <= stamps.WHOLE_BYTES)
    return LoadedDataset(dataset, set(kept), tuple(problems), bool(native_guard) and not foreign)


def _sample(context: FileContext, dataset: Any) -> tuple[Batches, Ints | None, int]:
    """The batches; the bounds of each step's batches if it has one a device; the rows dropped."""
    count = len(dataset)
    sampler = context.batch_sampler_fn(dataset, **context.batch_sampler_params) if count else ()
    if isinstance(sampler, PlannedBatches):
        return sampler.batches, None, sampler.dropped
    devices = None
    if isinstance(sampler, BatchSampler):
        rows, bounds = sampler.as_arrays()
        sizes = np.diff(bounds)
    else:
        # Copied as they come, since a sampler may fill one list again and again.
        steps = [copy(step) for step in sampler if not hasattr(step, "__len__") or len(step)]
        if not all(hasattr(step, "__len__") for step in steps):
            _refuse(next(step for step in steps if not hasattr(step, "__len__")))
        if steps and hasattr(steps[0][0], "__len__") and np.ndim(steps[0][0]):
            devices = offsets_of([len(step) for step in steps])
            steps = [batch for step in steps for batch in step]
        rows = np.concatenate([np.empty(0, np.int64), *map(_indices, steps)])
        sizes = np.array([len(step) for step in steps], np.int64)
    if len(rows) and not -count <= rows.min() <= rows.max() < count:
        outside = rows[(rows < -count) | (rows >= count)][0]
        raise IndexError(f"the batch sampler gave row {outside}, and the dataset has {count:,}")
    return Batches.consecutive(np.where(rows < 0, rows + count, rows), sizes), devices, 0


def _indices(batch: Any) -> Ints:
    rows = np.asarray(batch)
    if rows.ndim != 1 or (len(rows) and rows.dtype.kind not in "iu"):
        _refuse(batch)
    return rows.astype(np.int64)


def _refuse(step: Any) -> None:
    raise ConfigError(f"a batch sampler must yield lists of row numbers, not {step!r:.80}")
