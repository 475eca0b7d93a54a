"""A loader in a pickle: its public arguments, and one versioned record of plain data.

The record has what the loader has learned of its files, and its position. So it goes on exactly
though its folder has gained files, and reads no header again. It holds only dicts, lists, tuples,
numbers, strings, bytes and NumPy arrays. To add a key, raise `VERSION`, and give the key its value
for older records in `legacy/loaders.py`.
"""

import copy
import pickle
from contextlib import suppress
from dataclasses import replace
from typing import Any

from shardloader import pickles
from shardloader.collate import file_window, parts
from shardloader.collate.file_dataset import open_numpy_files
from shardloader.collate.spec import BatchSpec
from shardloader.columns.kernel import NATIVE
from shardloader.errors import ShardloaderError
from shardloader.formats.info import collector_paused
from shardloader.legacy.loaders import upgraded_loader
from shardloader.loader.bind import MeasuredBy, with_meanings
from shardloader.loader.file_reader import FileSpec
from shardloader.loader.shard_reader import ShardSpec
from shardloader.loader.spec import LoaderSpec, Options
from shardloader.outputs.output import Converter
from shardloader.plan.position import Position
from shardloader.plan.recipes.rows import Rows
from shardloader.sources.items import Datasets
from shardloader.sources.records import Record, RecordReader, RecordWriter

VERSION = 3
Arguments = dict[str, Any]
_OPTIONS = (
    *("seed", "ranks", "steps", "on_error", "timeout", "workers"),
    *("dataset_prefetch", "batch_prefetch", "memory_budget"),
)
_FUNCTIONS = (
    *("dataset_fn", "dataset_params"),
    *("batch_sampler_fn", "batch_sampler_params", "batchify_fn"),
)
_LEARNED = "order", "carries", "fine", "guessed"  # of a `CorpusSampler`
_POSITION = "epoch", "splits", "window", "history"


@collector_paused()
def saved_loader(spec: LoaderSpec, position: Position) -> dict[str, Any]:
    """The state for a pickle. The arguments, with the user's functions, go to the user's pickler.
    The record is pickled here, since other picklers call Python for each of its many values."""
    options = spec.options
    if isinstance(spec, ShardSpec):
        arguments, record = _saved_shards(spec)
    else:
        assert isinstance(spec, FileSpec)
        arguments, record = _saved_files(spec)
    arguments |= {name: getattr(options, name) for name in _OPTIONS}
    arguments["converter"] = options.converter.__getstate__()
    record |= {"version": VERSION, "threads": options.threads}
    record |= {"auto_workers": options.auto_workers, "apart": spec.context.apart}
    record["position"] = {name: getattr(position, name) for name in _POSITION}
    return {
        "first": getattr(spec.context, "unpickled_first", None),
        "arguments": {name: pickles.by_public_name(value) for name, value in arguments.items()},
        "record": pickle.dumps(record, 5),
    }


@collector_paused()
def restored_loader(state: Any) -> tuple[LoaderSpec, Position]:
    """It opens no shard, and imports no framework."""
    arguments, record = upgraded_loader(state)
    pickles.check_version("the loader's record", record["version"], VERSION)
    converter = Converter.__new__(Converter)  # its constructor would import the framework
    converter.__setstate__(arguments["converter"])
    options = Options(
        converter=converter,
        threads=record["threads"] and NATIVE,
        auto_workers=record["auto_workers"],
        **{name: arguments[name] for name in _OPTIONS},
    )
    restore = _restored_shards if "corpus" in record else _restored_files
    return restore(options, arguments, record), Position(**record["position"])


def _saved_shards(spec: ShardSpec) -> tuple[Arguments, Record]:
    context, writer, sampler = spec.context, RecordWriter(), spec.sampler
    batch, datasets, scan = context.batch_spec, context.datasets, sampler.scans.get(None)
    if scan and scan.tables and not context.skip:
        scan = None  # They are large. Reading them again gives the same, or an error.
    recipe: Any = batch.recipe
    measured = isinstance(getattr(recipe, _measured_by(recipe)), MeasuredBy)
    record = {
        "corpus": writer.corpus(spec.corpus),
        "schema": writer.schema(context.schema),
        "by": context.by,
        "has_pads": True,
        "by_is_measured": measured,
        "places": batch.by,
        "follows": batch.follows,
        "named": batch.named,
        "keeps_named": batch.keeps_named,
        "optional": batch.optional,
        "items": datasets and (datasets.lengths, datasets.probed),
        **{name: copy.copy(getattr(sampler, name)) for name in _LEARNED},
        "scan": scan and (getattr(scan.recipe, "_keys", None), scan.histograms),
        "tables": scan and scan.tables and (scan.tables, scan.possible),
        "unmeasured": scan.unmeasured if scan else {},
    }
    arguments = {
        "data": writer.data,
        "datasets": datasets and datasets.datasets,
        "batches": replace(recipe, **{_measured_by(recipe): None}) if measured else recipe,
        "fill": spec.corpus.options.fill,
        "collate_fn": batch.collate_fn,
        **{name: getattr(batch, name) for name in ("fields", "made", "causal", "index")},
        **{name: getattr(context, name) for name in ("decoders", "transform", "batch_transform")},
        "shuffle": sampler.shuffle,
        "window": sampler.window,
        "cache": spec.cache,
    }
    return arguments, record


def _restored_shards(options: Options, arguments: Arguments, record: Record) -> LoaderSpec:
    reader, recipe = RecordReader(arguments["data"]), arguments["batches"]
    corpus = reader.corpus(record["corpus"], arguments["fill"], options.on_error == "skip")
    if record["by_is_measured"]:
        recipe = replace(recipe, **{_measured_by(recipe): MeasuredBy()})
    if not record["has_pads"]:  # whether the fields have the pad ids that `prepare` recorded
        with suppress(ShardloaderError):  # the loader must go on
            arguments["fields"] = with_meanings(arguments["fields"], corpus, check=False)
    batch = BatchSpec(
        recipe=recipe,
        by=record["places"],
        follows=record["follows"],
        named=record["named"],
        keeps_named=record["keeps_named"],
        optional=record["optional"],
        collate_fn=arguments["collate_fn"],
        source=bool(arguments["index"] and corpus.mix and corpus.mix.names),
        **{name: arguments[name] for name in ("fields", "made", "causal", "index")},
    )
    context = parts.Context(
        batch,
        by=record["by"],
        schema=reader.schema(record["schema"]),
        options=corpus.options,
        skip=corpus.skip,
        apart=record["apart"],
        datasets=record["items"] and Datasets(arguments["datasets"], *record["items"]),
        **{name: arguments[name] for name in ("decoders", "transform", "batch_transform")},
    )
    settings = {name: arguments[name] for name in ("shuffle", "window")}
    settings |= {name: record[name] for name in _LEARNED}
    spec = ShardSpec(options, context, corpus, arguments["cache"], **settings)
    if record["scan"]:
        spec.sampler.scans[None] = scan = spec.sampler.new_scan(context.by, None)
        bucket_keys, scan.histograms = record["scan"]
        scan.unmeasured = record["unmeasured"]
        if record["tables"]:
            scan.tables, scan.possible = record["tables"]
        if bucket_keys is not None:
            scan.recipe = copy.copy(recipe)
            object.__setattr__(scan.recipe, "_keys", bucket_keys)
    return spec


def _measured_by(recipe: Any) -> str:
    """The argument of a recipe that may have been a column function."""
    return "group" if isinstance(recipe, Rows) else "by"


def _saved_files(spec: FileSpec) -> tuple[Arguments, Record]:
    arguments = {name: getattr(spec.context, name) for name in _FUNCTIONS}
    if arguments["dataset_fn"] is open_numpy_files:
        arguments["dataset_fn"] = None
    arguments |= {"file_sampler": spec.file_sampler, "circle_length": spec.circle_length}
    arguments["num_max_dataset_cached"] = spec.most_cached
    record = {"files": spec.files, "sizes": spec.sizes}
    return arguments, {**record, "orders": spec.file_order.known, "passes": spec.file_order.passes}


def _restored_files(options: Options, arguments: Arguments, record: Record) -> LoaderSpec:
    functions = {name: arguments[name] for name in _FUNCTIONS}
    functions["dataset_fn"] = functions["dataset_fn"] or open_numpy_files
    spec = FileSpec(
        options,
        file_window.FileContext(
            **functions, skip=options.on_error == "skip", apart=record["apart"]
        ),
        record["files"],
        arguments["file_sampler"],
        arguments["circle_length"],
        arguments["num_max_dataset_cached"],
    )
    spec.sizes = record["sizes"]
    spec.file_order.known, spec.file_order.passes = record["orders"], record["passes"]
    return spec
