"""A loader's job in a pickle: its arguments, and what it has learned about its files.

The second part lets it go on exactly though its folder has gained files, and spares it the scans.
"""

import pickle
from dataclasses import replace
from typing import Any

from shardloader import pickles
from shardloader.collate import file_window, parts
from shardloader.collate.file_dataset import open_numpy_files
from shardloader.collate.spec import BatchSpec
from shardloader.columns.kernel import NATIVE
from shardloader.legacy.items import upgraded_items
from shardloader.loader.file_reader import FileSpec
from shardloader.loader.options import Options
from shardloader.loader.shard_reader import ShardSpec
from shardloader.loader.spec import LoaderSpec
from shardloader.sources.lengths import LengthScan


class SavedJob:
    """Unpickles as a copy of the job. The user's functions are left to the user's pickler."""

    def __init__(self, job: LoaderSpec) -> None:
        self._job = job

    def __reduce__(self) -> tuple[Any, ...]:
        job, options, context = self._job, self._job.options, self._job.context
        # A converter goes as it is, since making one imports its framework.
        learned: dict[str, Any] = {"converter": options.converter}
        arguments = {name: getattr(options, name) for name in (*_OPTIONS, "threads", "steps")}
        if isinstance(job, ShardSpec):
            form, scan = context.batch_spec, job.scans.get(None)
            arguments |= {"batches": form.recipe, "fields": form.fields, "index": form.index}
            arguments |= {"made": form.made} if form.made else {}
            arguments |= {"decoders": context.decoders} if context.decoders else {}
            arguments |= {"datasets": context.datasets} if context.datasets else {}
            arguments |= {"causal": form.causal, "along": form.follows, "places": form.by}
            arguments |= {"shuffle": job.shuffle, "window": job.window, "cache": job.cache}
            arguments |= {name: getattr(context, name) for name in ("by", *_TRANSFORMS)}
            learned |= {"corpus": job.corpus, "schema": context.schema}
            learned["scan"] = scan and (scan.recipe, scan.histograms)
        else:
            assert isinstance(job, FileSpec)
            arguments |= {name: getattr(context, name) for name in _FUNCTIONS}
            arguments |= {"file_sampler": job.file_sampler, "circle_length": job.circle_length}
            arguments["num_max_dataset_cached"] = job.most_cached
            if context.dataset_fn is open_numpy_files:
                arguments["dataset_fn"] = None
            learned |= {"files": job.files, "sizes": job.sizes}
            learned |= {"orders": job._orders, "passes": job._passes}
        first = getattr(context, "unpickled_first", None)
        return pickles.reduced("loader job", first, arguments, pickles.dumps(learned))


_OPTIONS = (
    *("seed", "ranks", "on_error", "timeout", "workers"),
    *("dataset_prefetch", "batch_prefetch", "memory_budget"),
)
_TRANSFORMS = ("transform", "batch_transform")
_FUNCTIONS = (
    *("dataset_fn", "dataset_params"),
    *("batch_sampler_fn", "batch_sampler_params", "batchify_fn"),
)


def rebuild_job(first: object, arguments: dict[str, Any], records: bytes) -> LoaderSpec:
    learned = pickle.loads(records)
    options = Options(
        converter=learned["converter"],
        steps=arguments.get("steps"),
        threads=arguments["threads"] and NATIVE,
        **{name: arguments[name] for name in _OPTIONS},
    )
    return (_shard_job if "corpus" in learned else _file_job)(options, arguments, learned)


def _shard_job(options: Options, arguments: dict[str, Any], learned: dict[str, Any]) -> LoaderSpec:
    arguments = upgraded_items(arguments, learned["corpus"])
    corpus, fields, by = learned["corpus"], arguments["fields"], arguments["by"]
    places = {name: by.index(f.stored_name) for name, f in fields.items() if f.stored_name in by}
    places = arguments.get("places", places)
    form = BatchSpec(
        fields, places, arguments["batches"], arguments["index"], arguments.get("made")
    )
    form = replace(form, source=bool(form.index and corpus.mix and corpus.mix.names))
    form = replace(form, causal=arguments.get("causal")).following(arguments.get("along"))
    transforms = (arguments[name] for name in _TRANSFORMS)
    context = parts.Context(form, by, learned["schema"], corpus.options, corpus.skip, *transforms)
    context = replace(
        context, decoders=arguments.get("decoders", {}), datasets=arguments.get("datasets")
    )
    window = arguments["window"]
    job = ShardSpec(options, context, corpus, arguments["shuffle"], window, arguments["cache"])
    if learned["scan"]:
        job.scans[None] = scan = LengthScan(corpus, form.recipe, by, window)
        scan.recipe, scan.histograms = learned["scan"]
    return job


def _file_job(options: Options, arguments: dict[str, Any], learned: dict[str, Any]) -> LoaderSpec:
    functions = {name: arguments[name] for name in _FUNCTIONS}
    functions["dataset_fn"] = functions["dataset_fn"] or open_numpy_files
    job = FileSpec(
        options,
        file_window.Context(**functions, skip=options.on_error == "skip"),
        learned["files"],
        arguments["file_sampler"],
        arguments["circle_length"],
        arguments["num_max_dataset_cached"],
    )
    job.sizes, job._orders, job._passes = learned["sizes"], learned["orders"], learned["passes"]
    return job
