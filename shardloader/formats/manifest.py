"""manifest.json: what is known of a folder's shards, so that planning need not open them.

Its length histograms are packed, since a corpus has millions of such numbers.
"""

import base64
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shardloader.columns.column import FieldType
from shardloader.columns.dtypes import dtype_of
from shardloader.errors import DataError
from shardloader.formats.info import MAX_ROWS, Histogram, ShardInfo
from shardloader.formats.storage.atomic import atomic_file
from shardloader.formats.storage.file_systems import MANIFEST, locate

MANIFEST_VERSION = 1
MAX_MANIFEST_BYTES = 1 << 30

_FORMAT = "shardloader-manifest"
_CHECKSUM = re.compile(r"sha256:[0-9a-f]{64}")
_PREPARED_NAME = re.compile(r"shard-\d+\.(npz|parquet)")
_NO_FOLDER = re.compile(r"[^:]+://($|\?)")  # what lies above a host or a bucket
_PLAIN_NAME = re.compile(r"\w[\w.-]*")  # Quicker to tell than the next.
_OUTSIDE = re.compile(r"^/|^[A-Za-z]:[/\\]|(^|[/\\])\.\.([/\\]|$)|\x00|^$")
# Far above any real length or count, and low enough that sums of them cannot wrap around.
_LARGEST = 1 << 48


def checksum(path: str | os.PathLike[str]) -> str:
    """A local file's checksum, as the manifest holds it."""
    with open(path, "rb") as file:
        return "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()


def write_manifest(folder: str | os.PathLike[str], shards: Mapping[str, ShardInfo]) -> None:
    """Write or replace a folder's manifest, atomically, with one shard a line."""
    schema = next((info.schema for info in shards.values()), {})
    head = {"format": _FORMAT, "version": MANIFEST_VERSION, "schema": dump_schema(schema)}
    lines = (json.dumps(_dump_shard(name, info, schema)) for name, info in shards.items())
    text = json.dumps(head)[:-1] + ', "shards": [\n' + ",\n".join(lines) + "\n]}\n"
    with atomic_file(Path(folder, MANIFEST)) as file:
        file.write(text.encode())


def read_manifest(folder: str | os.PathLike[str]) -> dict[str, ShardInfo] | None:
    """Each shard's entry by name, or None if the folder has no manifest of ours."""
    fs, folder = locate(folder)
    path = fs.join(folder, MANIFEST)
    try:
        text = fs.load(path, MAX_MANIFEST_BYTES)
    except OSError as error:
        raise DataError(f"{path}: the manifest cannot be read ({error})") from error
    return None if text is None else parse_manifest(path, text)


def parse_manifest(path: str, text: bytes) -> dict[str, ShardInfo] | None:
    try:
        document = json.loads(text)
        if not isinstance(document, dict) or document.get("format") != _FORMAT:
            return None  # Other tools use the name too.
        (version,) = _counts(document["version"])
        if version <= MANIFEST_VERSION:
            schema = load_schema(document["schema"])
            entries, damaged = document["shards"], partial(_damaged, path)
            return dict(_load_shard(entry, schema, damaged) for entry in entries)
    except KeyError as error:
        raise _damaged(path, f"no {error}") from None
    except Exception as error:  # JSON of the wrong shape fails in many ways.
        raise _damaged(path, str(error)) from None
    raise DataError(
        f"{path}: the manifest has format version {version}, and this release reads version "
        f"{MANIFEST_VERSION}; upgrade shardloader"
    )


class PrepRecord(NamedTuple):
    """The prep.json that `prepare` writes beside a manifest, or above those of its splits."""

    folder: str
    content: dict[str, Any]
    #: The fields that a loader knows under other names, as it does those of paired files.
    renamed: Mapping[str, str]


def find_prep_record(shard: str, renamed: Mapping[str, str]) -> PrepRecord | None:
    """The record of the corpus that a shard belongs to, if `prepare` wrote that shard."""
    fs, path = locate(shard)
    folder, name = fs.split(path)
    above, split = fs.split(folder)
    if not _PREPARED_NAME.fullmatch(name):
        return None
    for place in (folder,) if _NO_FOLDER.match(above) else (folder, above):
        path = fs.join(place, "prep.json")
        try:
            text = fs.load(path, MAX_MANIFEST_BYTES)
            if text and b'"shardloader-prep"' in text:  # other tools may use the name too
                content = json.loads(text)
                if place == folder or split in content["splits"]:
                    return PrepRecord(place, content, renamed)
        except (OSError, ValueError, KeyError) as error:
            raise DataError(f"{path}: it cannot be read ({error}); copy it again") from error
    return None


def _damaged(path: str, cause: str) -> DataError:
    return DataError(
        f"{path}: the manifest is damaged ({cause[:200]}); "
        "delete it, or write it again with `shardloader index`"
    )


def dump_schema(schema: Mapping[str, FieldType]) -> dict[str, Any]:
    return {
        name: {"kind": type_.kind}
        if type_.dtype is None
        else {"kind": type_.kind, "dtype": type_.dtype.str, "shape": list(type_.shape)}
        | ({"classes": list(type_.classes)} if type_.classes else {})
        for name, type_ in schema.items()
    }


def load_schema(entries: dict[str, Any]) -> dict[str, FieldType]:
    schema = {}
    for name, entry in entries.items():
        kind = entry["kind"]
        if kind in ("text", "binary", "object"):
            schema[name] = FieldType(kind)
        elif kind in ("dense", "ragged") and re.fullmatch(r"[<>|][biufcmMV].*", entry["dtype"]):
            dtype = dtype_of(entry["dtype"]).newbyteorder("=")
            shape, classes = _counts(*entry["shape"]), map(str, entry.get("classes", ()))
            schema[name] = FieldType(kind, dtype, shape, tuple(classes))
        else:
            raise ValueError(f"field {name!r} has an unknown type")
    return schema


def _dump_shard(name: str, info: ShardInfo, schema: Mapping[str, FieldType]) -> dict[str, Any]:
    entry = {
        "name": name,
        "rows": info.rows,
        "file_bytes": info.file_bytes,
        "data_bytes": info.data_bytes,
        "sliceable": info.sliceable,
        "blocks": info.blocks,
        "checksum": info.checksum,
        "lengths": {field: pack(blocks) for field, blocks in info.lengths.items()},
    }
    if info.valueless:
        entry["valueless"] = sorted(info.valueless)
    if info.unread:
        entry["unread"] = info.unread
    if info.index_file:
        entry["index_file"] = dict(zip(("bytes", "checksum"), info.index_file, strict=True))
    if info.flat:
        entry["flat"] = dict(zip(("dtype", "header_bytes", "eos"), info.flat, strict=True))
    if info.schema is not schema and [*dump_schema(info.schema).items()] != [
        *dump_schema(schema).items()
    ]:
        entry["schema"] = dump_schema(info.schema)
    return entry


def _load_shard(
    entry: dict[str, Any], schema: dict[str, FieldType], damaged: Callable[[str], DataError]
) -> tuple[str, ShardInfo]:
    name, digest, sliceable = entry["name"], entry["checksum"], entry["sliceable"]
    rows, blocks = entry["rows"], tuple(entry["blocks"])
    file_bytes, data_bytes = entry["file_bytes"], entry["data_bytes"]
    _counts(rows, file_bytes, data_bytes, *blocks)
    if not _PLAIN_NAME.fullmatch(name) and _OUTSIDE.search(name):
        raise ValueError(f"{name!r} is not a file inside the folder")
    if sum(blocks) != rows or 0 in blocks or rows > MAX_ROWS:
        raise ValueError(f"the blocks of {name!r} do not make {rows:,} rows")
    if not isinstance(sliceable, bool) or not (digest is None or _CHECKSUM.fullmatch(digest)):
        raise ValueError(f"the entry of {name!r} is malformed")
    if "schema" in entry:
        schema = load_schema(entry["schema"])
    packed = entry["lengths"]
    if not isinstance(packed, dict):
        raise ValueError(f"the lengths of {name!r} are malformed")
    lengths = PackedHistograms(packed, blocks, damaged) if packed else packed
    info = ShardInfo(rows, file_bytes, data_bytes, schema, blocks, sliceable, lengths, digest)
    if "valueless" in entry or "unread" in entry:
        valueless = frozenset(entry.get("valueless", ()))
        info = replace(info, valueless=valueless, unread=entry.get("unread"))
    if "index_file" in entry:
        size, digest = entry["index_file"]["bytes"], entry["index_file"]["checksum"]
        if not _CHECKSUM.fullmatch(digest):
            raise ValueError(f"the entry of {name!r} is malformed")
        info = replace(info, index_file=(_counts(size)[0], digest))
    if "flat" in entry:
        dtype, start, eos = (entry["flat"][key] for key in ("dtype", "header_bytes", "eos"))
        info = replace(
            info, flat=(str(dtype), _counts(start)[0], None if eos is None else int(eos))
        )
    return name, info


def _counts(*values: Any) -> tuple[int, ...]:
    for value in values:
        if type(value) is not int or not 0 <= value < 1 << 63:
            raise ValueError(f"{value!r} is not a count")
    return values


def pack(blocks: list[Histogram]) -> dict[str, Any]:
    parts = [values for values, _ in blocks] + [counts for _, counts in blocks]
    numbers = np.concatenate([np.zeros(0, np.int64), *parts])
    width = np.min_scalar_type(int(numbers.max(initial=0))).itemsize
    packed = base64.b64encode(numbers.astype(f"<u{width}").tobytes()).decode()
    return {"sizes": [len(values) for values, _ in blocks], "width": width, "packed": packed}


class PackedHistograms(Mapping[str, list[Histogram]]):
    """Unpacks and checks a field's histograms when they are first asked for."""

    def __init__(
        self, packed: dict[str, Any], blocks: tuple[int, ...], damaged: Callable[[str], DataError]
    ) -> None:
        self._packed = packed
        self._blocks = blocks
        self._damaged = damaged
        self._unpacked: dict[str, list[Histogram]] = {}

    def __getitem__(self, field: str) -> list[Histogram]:
        if field not in self._unpacked:
            entry = self._packed[field]
            try:
                self._unpacked[field] = _unpack(self._blocks, **entry)
            except (ValueError, TypeError) as error:
                raise self._damaged(f"a histogram of {field!r} is wrong: {error}") from None
        return self._unpacked[field]

    def __contains__(self, field: object) -> bool:
        return field in self._packed

    def __iter__(self) -> Iterator[str]:
        return iter(self._packed)

    def __len__(self) -> int:
        return len(self._packed)

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedHistograms, (self._packed, self._blocks, self._damaged)


def _unpack(blocks: tuple[int, ...], sizes: list[int], width: int, packed: str) -> list[Histogram]:
    if width not in (1, 2, 4, 8) or any(type(size) is not int or size < 1 for size in sizes):
        raise ValueError("its sizes are not counts")
    numbers = np.frombuffer(base64.b64decode(packed), f"<u{width}")
    bounds = [0, *accumulate(sizes)]
    if len(numbers) != 2 * bounds[-1] or (width == 8 and (numbers > _LARGEST).any()):
        raise ValueError("its numbers do not match its sizes")
    values, counts = numbers.astype(np.int64).reshape(2, bounds[-1])
    if tuple(np.add.reduceat(counts, bounds[:-1]).tolist() if sizes else ()) != blocks:
        raise ValueError("it does not count the rows of its block")
    return [(values[start:stop], counts[start:stop]) for start, stop in pairwise(bounds)]
