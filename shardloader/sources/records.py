"""A corpus as plain data, for the record in a loader's pickle, and back.

The keys here are a stored format, and the classes are not. To change a key, raise `VERSION` in
`loader/pickling.py` and convert older records in `legacy/loaders.py`.
"""

from collections.abc import Mapping
from dataclasses import astuple, replace
from functools import cache, partial
from typing import Any

import numpy as np

from shardloader.columns.column import FieldType, TextColumn
from shardloader.formats.documents import TokenFormat
from shardloader.formats.files.contents import FileColumn
from shardloader.formats.info import ReadOptions, ShardInfo
from shardloader.formats.manifest import PackedHistograms, _damaged
from shardloader.plan.choices import Choice, Draws, Subset
from shardloader.sources.corpus import Corpus
from shardloader.sources.documents import DocumentShard
from shardloader.sources.files import FilesShard
from shardloader.sources.in_memory import InMemory, MemoryShard
from shardloader.sources.items import ItemShard
from shardloader.sources.mix import Mix
from shardloader.sources.problems import Problem
from shardloader.sources.shard import FileShard, PairedShard, Shard
from shardloader.sources.sliding_shard import Series, SlidingShard, Spans
from shardloader.sources.tokens import Tokens, TokenShard

Record = dict[str, Any]
Schema = Mapping[str, FieldType]
# The attributes of a ShardInfo that are plain data as they are.
_INFO = (
    *("rows", "file_bytes", "data_bytes", "blocks", "sliceable"),
    *("checksum", "unread", "index_file", "flat", "listing_only"),
)
_OPTIONS = "fields", "optional", "allow_pickle", "max_bytes"
# Those of a FileShard, with their values in records that lack them.
_FILE: Record = {"partitioned": False, "logged": None, "nullable": (), "as_is": True}


class RecordWriter:
    """Makes records. The user's own data in memory goes to `data`, and records hold its index."""

    def __init__(self) -> None:
        self.data: list[Any] = []
        self._schemas: dict[int, Record] = {}  # by id, as the shards of a manifest share one

    def corpus(self, corpus: Corpus) -> Record:
        """Everything but the fills of its options, which are arguments of the user's."""
        options, mix, model = corpus.options, corpus.mix, corpus._model
        return {
            "shards": list(map(self._shard, corpus.shards)),
            "sources": [(source.start, source.stop) for source in corpus.sources],
            "options": {name: getattr(options, name) for name in _OPTIONS},
            "schema": self.schema(corpus.schema),
            "casts": {name: _dtype_record(dtype) for name, dtype in corpus._casts.items()},
            "partition_types": self.schema(corpus._partition_types),
            "guessed": sorted(corpus._guessed),
            "model": model and self._shard(model),
            "warned": corpus._warned,
            "problems": list(map(tuple, corpus.problems)),
            "fingerprint": corpus.fingerprint,
            "mix": mix and _mix_record(mix),
            "choices": [choice and _choice_record(choice) for choice in corpus.choices],
            "sized_by": corpus.sized_by,
            "sizes": corpus.sizes if corpus.sized_by else None,
        }

    def schema(self, schema: Schema | None) -> Record | None:
        if schema is None:
            return None
        if (record := self._schemas.get(id(schema))) is None:
            record = self._schemas[id(schema)] = {n: _field_record(f) for n, f in schema.items()}
        return record

    def _shard(self, shard: Shard) -> Record:
        info = shard.info and self._info(shard.info)
        return {"path": shard.path, "name": shard.name, "info": info, **self._particulars(shard)}

    def _particulars(self, shard: Shard) -> Record:
        """The kind of the shard, and what only that kind has."""
        layout: tuple[Any, ...]
        match shard:
            case FileShard():
                plain = {name: getattr(shard, name) for name in _FILE}
                return {"kind": "file", "types": self.schema(shard.types), **plain}
            case PairedShard():
                members = {name: self._shard(member) for name, member in shard.members.items()}
                return {"kind": "paired", "members": members}
            case TokenShard(tokens=own):
                layout = own.length, own.stride, _dtype_record(own.dtype), own.header_bytes
                return {"kind": "tokens", "layout": layout, "cast": _dtype_record(shard.cast_to)}
            case DocumentShard(form=form):
                layout = form.eos, _dtype_record(form.dtype), form.header_bytes, shard.starts
                return {"kind": "documents", "layout": layout, "cast": _dtype_record(shard.cast_to)}
            case FilesShard(files=files):
                listing = files.paths.utf8, files.paths.offsets, files.sizes, files.mean_bytes
                return {"kind": "files", "listing": listing, "labels": shard.labels}
            case SlidingShard():
                return {
                    "kind": "sliding",
                    "parts": list(map(self._shard, shard.parts)),
                    "spans": astuple(shard.spans),
                    "series": tuple(shard.series),
                    "others": (shard.short_series, shard.indexed),
                }
            case MemoryShard():
                if not any(data is shard.memory.data for data in self.data):
                    self.data.append(shard.memory.data)
                index = [data is shard.memory.data for data in self.data].index(True)
                kind = "items" if isinstance(shard, ItemShard) else "memory"
                return {"kind": kind, "data": index, "types": self.schema(shard.types)}
        raise TypeError(f"{type(shard).__name__} has no record; add one in {__name__}")

    def _info(self, info: ShardInfo) -> Record:
        record = {name: getattr(info, name) for name in _INFO}
        record["schema"], record["valueless"] = self.schema(info.schema), sorted(info.valueless)
        if isinstance(lengths := info.lengths, PackedHistograms):  # they stay packed
            packed, _, damaged = lengths.__reduce__()[1]
            record["lengths"], record["manifest"] = packed, damaged.args[0]
        else:
            record["lengths"], record["manifest"] = lengths, None
        return record


class RecordReader:
    """Makes the objects again, from the records and the `data` of a `RecordWriter`."""

    def __init__(self, data: list[Any]) -> None:
        self._memories = list(map(InMemory, data))
        self._schemas: dict[int, dict[str, FieldType]] = {}
        self._damaged = cache(partial(partial, _damaged))

    def corpus(self, record: Record, fill: Mapping[str, Any], skip: bool) -> Corpus:
        """It reads no file, so it does not go through the constructor."""
        corpus = Corpus.__new__(Corpus)
        corpus.shards = list(map(self._shard, record["shards"]))
        corpus.sources = [range(*source) for source in record["sources"]]
        corpus.options, corpus.skip = ReadOptions(fill=fill, **record["options"]), skip
        corpus.schema = dict(self.schema(record["schema"]))
        corpus._casts = {name: _dtype(dtype) for name, dtype in record["casts"].items()}
        corpus.options = replace(corpus.options, casts=corpus._casts)
        corpus._partition_types = self.schema(record["partition_types"])
        corpus._guessed, corpus._warned = frozenset(record["guessed"]), record["warned"]
        corpus._model, corpus._agreed = record["model"] and self._shard(record["model"]), None
        corpus.problems = [Problem(*problem) for problem in record["problems"]]
        corpus.fingerprint = record["fingerprint"]
        corpus.mix = record["mix"] and _mix(record["mix"])
        corpus.choices = [choice and _choice(choice) for choice in record["choices"]]
        corpus.sized_by, corpus.sizes = record["sized_by"], record["sizes"]
        return corpus

    def schema(self, record: Record | None) -> Any:
        if record is None:
            return None
        if (schema := self._schemas.get(id(record))) is None:
            schema = self._schemas[id(record)] = {
                name: FieldType(kind, _dtype(dtype), shape)
                for name, (kind, dtype, shape) in record.items()
            }
        return schema

    def _shard(self, record: Record) -> Any:
        common = record["path"], record["name"], record["info"] and self._info(record["info"])
        match record["kind"]:
            case "file":
                plain: Record = {name: record.get(name, old) for name, old in _FILE.items()}
                return FileShard(*common, types=self.schema(record["types"]), **plain)
            case "paired":
                members = {name: self._shard(own) for name, own in record["members"].items()}
                return PairedShard(*common, members)
            case "tokens":
                length, stride, dtype, header_bytes = record["layout"]
                tokens = Tokens(record["path"], length, stride, _dtype(dtype), header_bytes)
                return TokenShard(*common, tokens, _dtype(record["cast"]))
            case "documents":
                eos, dtype, header_bytes, starts = record["layout"]
                form = TokenFormat(eos, _dtype(dtype), header_bytes)
                return DocumentShard(*common, form, starts, _dtype(record["cast"]))
            case "files":
                utf8, offsets, sizes, mean_bytes = record["listing"]
                files = FileColumn(record["path"], TextColumn(utf8, offsets), sizes, mean_bytes)
                return FilesShard(*common, files, record["labels"])
            case "sliding":
                parts, spans = tuple(map(self._shard, record["parts"])), Spans(*record["spans"])
                series = Series(*record["series"])
                return SlidingShard(*common, parts, spans, series, *record["others"])
        kind = {"items": ItemShard, "memory": MemoryShard}[record["kind"]]
        return kind(*common, self._memories[record["data"]], self.schema(record["types"]))

    def _info(self, record: Record) -> ShardInfo:
        lengths = record["lengths"]
        if manifest := record["manifest"]:
            lengths = PackedHistograms(lengths, record["blocks"], self._damaged(manifest))
        return ShardInfo(
            schema=self.schema(record["schema"]),
            lengths=lengths,
            valueless=frozenset(record["valueless"]),
            **{name: record[name] for name in _INFO},
        )


@cache
def _dtype_record(dtype: Any) -> Any:
    """An empty array, since a string cannot name every dtype: bfloat16 would come back as bytes."""
    return None if dtype is None else np.empty(0, dtype)


def _dtype(record: Any) -> Any:
    return None if record is None else record.dtype


def _field_record(field: FieldType) -> tuple[Any, ...]:
    return field.kind, _dtype_record(field.dtype), field.shape


def _mix_record(mix: Mix) -> Record:
    """Without the sources themselves: the corpus has their shards and their choices of rows."""
    record = {name: getattr(mix, name) for name in ("rows", "unit", "names", "schedules")}
    return {**record, "weights": [weight for _, weight in mix.sources]}


def _mix(record: Record) -> Mix:
    weights = [dict(schedule) for schedule in record["schedules"]] or record["weights"]
    pairs = [("", weight) for weight in weights]
    named = dict(zip(record["names"], pairs, strict=False))
    return Mix(named or pairs, record["rows"], unit=record["unit"])


def _choice_record(choice: Choice) -> tuple[Any, ...]:
    if isinstance(choice, Draws):
        return "draws", choice.units, choice.scale, choice.rows, choice.seed
    assert isinstance(choice, Subset)
    return "subset", choice.bits, choice.stored, choice.rows


def _choice(record: tuple[Any, ...]) -> Choice:
    kind, *fields = record
    return Draws(*fields) if kind == "draws" else Subset(*fields)
