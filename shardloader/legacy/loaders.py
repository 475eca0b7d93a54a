"""Converts the pickled state of a loader from any release into today's arguments and record.

Release 0.1.0 pickled its engine's own objects. Release 0.2.0 pickled its arguments and the objects
that described its files, which counts as version 1 of the record. Version 2 is plain data, and
version 3 also says how each source is shuffled, and how the user's functions are seeded.
"""

import pickle
from dataclasses import replace
from typing import Any

import numpy as np

from shardloader.legacy.stand_ins import Fetcher, Marker

Record = dict[str, Any]
_START = {"epoch": 0, "splits": (), "window": None, "history": ()}
# What the objects of 0.2.0 had by default, where those of 0.1.0 had no such attribute.
_ARGUMENTS: Record = {"steps": None, "threads": False, "made": None, "causal": None, "decoders": {}}
_CORPUS = {"_guessed": (), "_partition_types": {}, "_warned": False, "choices": (), "sized_by": ()}
_INFO = {"valueless": (), "unread": None, "index_file": None, "flat": None, "listing_only": False}


def upgraded_loader(state: Any) -> tuple[dict[str, Any], Record]:
    """The arguments and the record. A record that is newer than this release stays as it is."""
    if isinstance(state, dict) and "record" in state:
        arguments, record = state["arguments"], pickle.loads(state["record"])
    else:
        arguments, record = _from_objects(state)
    if record["version"] < 3:
        record["apart"] = record["auto_workers"] = False
    if record["version"] < 3 and "corpus" in record:
        record |= {"order": ("grouped",) * len(record["corpus"]["sources"]), "tables": None}
        record |= {"has_pads": False, "guessed": {}}  # all tokens were padded with 0
        if record["scan"] and any(own is None for own in record["scan"][1]):
            record["scan"] = None  # `Weighted` now needs the lengths of all rows
        for key in ("fields", "made"):  # 0 was the default pad, which is now None
            for name, field in (arguments[key] or {}).items():
                if type(field.pad) is int and field.pad == 0:
                    arguments[key][name] = replace(field, pad=None)
        record |= {"unmeasured": {}, "carries": False, "fine": False}
        record |= {"named": (), "optional": None}
        record["keeps_named"], arguments["collate_fn"] = False, None
    return arguments, record


def _from_objects(state: Any) -> tuple[dict[str, Any], Record]:
    """The arguments, and a record of version 2, from the state of 0.1.0 or 0.2.0."""
    if isinstance(state, dict):  # a loader of 0.2.0
        job, position = state["job"], state
    elif isinstance(state, tuple):  # a loader of 0.1.0
        job, position = state[0], dict(vars(state[1]))
    else:  # a loader's pipe
        job, position = state, _START
    arguments, record = _version_2(*(job.parts if isinstance(job, Job) else _version_1(job)))
    record["position"] = {name: position.get(name, value) for name, value in _START.items()}
    return arguments, record


class Job:
    """The settings of a loader in 0.2.0. Their first part only had to be unpickled first."""

    def __init__(self, first: object, arguments: dict[str, Any], learned: bytes) -> None:
        self.parts = arguments, pickle.loads(learned)


def _version_1(job: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arguments and the learned objects of a job of 0.1.0."""
    arguments = {**vars(job.options), **vars(job.context)}
    learned = {"converter": arguments.pop("converter")}
    if hasattr(job, "corpus"):
        form, census = job.context.form, job.census
        arguments |= {"batches": form.recipe, "fields": form.fields, "index": form.index}
        arguments |= {"shuffle": job.shuffle, "window": job.window, "cache": job.cache}
        learned |= {"corpus": job.corpus, "schema": job.context.schema}
        learned["scan"] = census and (census.recipe, census.histograms)
    else:
        arguments |= {"file_sampler": job.file_sampler, "circle_length": job.circle_length}
        arguments["num_max_dataset_cached"] = job.most_cached
        if arguments["dataset_fn"] is Marker:
            arguments["dataset_fn"] = None
        learned |= {"files": job.files, "sizes": job.sizes}
        learned |= {"orders": job._orders, "passes": job._passes}
    return arguments, learned


def _version_2(arguments: dict[str, Any], learned: dict[str, Any]) -> tuple[dict[str, Any], Record]:
    arguments = _ARGUMENTS | arguments | {"converter": vars(learned.pop("converter"))}
    record = {"version": 2, "threads": arguments["threads"]}
    if "corpus" not in learned:
        return arguments, record | learned
    corpus, scan, by = learned["corpus"], learned["scan"], arguments["by"]
    arguments |= {"data": [], "datasets": None, "fill": corpus.options.fill}
    record["items"] = None
    if isinstance(fetcher := arguments["transform"], Fetcher):
        arguments |= {"datasets": fetcher.datasets, "transform": fetcher.transform}
        record["items"] = fetcher.items
    if measured := isinstance(getattr(arguments["batches"], "by", None), Marker):
        arguments["batches"] = replace(arguments["batches"], by=None)
    fields = arguments["fields"]
    places = {name: by.index(f.stored_name) for name, f in fields.items() if f.stored_name in by}
    return arguments, record | {
        "corpus": _corpus(_CORPUS | vars(corpus), arguments["data"]),
        "schema": _schema(learned["schema"]),
        "by": by,
        "by_is_measured": measured,
        "places": arguments.get("places", places),
        "follows": arguments.get("along"),
        "scan": scan and (getattr(scan[0], "_keys", None), scan[1]),
    }


def _corpus(old: dict[str, Any], data: list[Any]) -> Record:
    options, mix = old["options"], old["mix"]
    schemas: dict[int, Any] = {}  # by id, as the shards of a manifest share one
    if mix:
        weights = [weight for _, weight in mix.sources]
        mix = {name: getattr(mix, name) for name in ("rows", "unit", "names", "schedules")}
        mix["weights"] = weights
    return {
        "shards": [_shard(shard, data, schemas) for shard in old["shards"]],
        "sources": [(source.start, source.stop) for source in old["sources"]],
        "options": {name: vars(options)[name] for name in ("fields", "allow_pickle", "max_bytes")},
        "schema": _schema(old["schema"]),
        "casts": {name: _dtype(dtype) for name, dtype in old["_casts"].items()},
        "partition_types": _schema(old["_partition_types"]),
        "guessed": sorted(old["_guessed"]),
        "model": old["_model"] and _shard(old["_model"], data, schemas),
        "warned": old["_warned"],
        "problems": old["problems"],
        "fingerprint": old["fingerprint"],
        "mix": mix,
        "choices": [choice and _choice(choice) for choice in old["choices"]],
        "sized_by": old["sized_by"],
        "sizes": old.get("sizes"),
    }


def _choice(old: Any) -> tuple[Any, ...]:
    if hasattr(old, "units"):
        return "draws", old.units, old.scale, old.rows, old.seed
    return "subset", old.bits, old.stored, old.rows


def _shard(shard: Any, data: list[Any], schemas: dict[int, Any]) -> Record:
    old, kind = vars(shard), type(shard).__name__
    record = {"kind": kind, "path": shard.path, "name": shard.name}
    record["info"] = shard.info and _info(shard.info, schemas)
    record["partitioned"] = old.get("partitioned", False)
    record |= {"types": _schema(old.get("types")), "cast": _dtype(old.get("cast_to"))}
    if kind == "paired":
        record["members"] = {
            n: _shard(member, data, schemas) for n, member in shard.members.items()
        }
    elif kind == "tokens":
        own = shard.tokens
        record["layout"] = own.length, own.stride, _dtype(own.dtype), own.header_bytes
    elif kind == "documents":
        form = shard.form
        record["layout"] = form.eos, _dtype(form.dtype), form.header_bytes, shard.starts
    elif kind == "files":
        files, record["labels"] = shard.files, shard.labels
        record["listing"] = files.paths.utf8, files.paths.offsets, files.sizes, files.mean_bytes
    elif kind in ("memory", "items"):
        if not any(own is shard.memory for own in data):
            data.append(shard.memory)
        record["data"] = [own is shard.memory for own in data].index(True)
    return record


def _info(info: Any, schemas: dict[int, Any]) -> Record:
    if id(info.schema) not in schemas:
        schemas[id(info.schema)] = _schema(info.schema)
    record: Record = _INFO | vars(info) | {"schema": schemas[id(info.schema)], "manifest": None}
    if hasattr(lengths := info.lengths, "_packed"):
        record |= {"lengths": lengths._packed, "manifest": lengths._damaged.args[0]}
    return record


def _schema(schema: Any) -> Record | None:
    return schema and {name: (f.kind, _dtype(f.dtype), f.shape) for name, f in schema.items()}


def _dtype(dtype: Any) -> Any:
    return None if dtype is None else np.empty(0, dtype)
