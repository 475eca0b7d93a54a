"""Which files a Delta Lake table has now. Those that it has removed stay on disk for weeks."""

import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from shardloader.errors import DataError
from shardloader.formats.manifest import MAX_MANIFEST_BYTES
from shardloader.formats.storage.file_systems import FileSystem

LOG = "_delta_log"

_COMMIT = re.compile(r"\d{20}\.json")
_CHECKPOINT = re.compile(r"(\d{20})\.checkpoint(?:\.\d{10}\.(\d{10}))?\.parquet")
_OUTSIDE = re.compile(r"^/|^[\w+.-]+:|(^|/)\.\.(/|$)")


def current_files(fs: FileSystem, table: str) -> list[str]:
    """The paths of the table's current files, relative to its folder."""
    files: dict[str, Any] = {}
    mapping = "none"
    try:
        for action in _actions(fs, fs.join(table, LOG)):
            if added := action.get("add"):
                files[added["path"]] = added.get("deletionVector")
            elif removed := action.get("remove"):
                # A file whose deleted rows change is added and removed in one commit.
                if files.get(removed["path"]) == removed.get("deletionVector"):
                    files.pop(removed["path"], None)
            elif metadata := action.get("metaData"):
                settings = dict(metadata.get("configuration") or {})
                mapping = settings.get("delta.columnMapping.mode", "none")
            elif action.get("sidecar"):
                raise ValueError("its checkpoint has sidecar files")
        if any(files.values()):
            raise ValueError("it deletes rows with deletion vectors")
        if mapping != "none":
            raise ValueError("it renames its columns")
        if any(map(_OUTSIDE.search, files)):
            raise ValueError("it has files outside its folder")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DataError(
            f"{table}: the rows of this Delta table cannot be told from its files ({error}); "
            "export it to plain Parquet, or give a list of the files to read"
        ) from error
    return list(map(unquote, files))


def _actions(fs: FileSystem, log: str) -> Iterator[dict[str, Any]]:
    """The actions of the last whole checkpoint, and of each commit after it."""
    names = sorted(fs.entries(log))
    checkpoints: dict[tuple[int, int], list[str]] = {}
    for found in filter(None, map(_CHECKPOINT.fullmatch, names)):
        checkpoints.setdefault((int(found[1]), int(found[2] or 1)), []).append(found[0])
    whole = [(version, own) for (version, parts), own in checkpoints.items() if len(own) == parts]
    version, parts = max(whole, default=(-1, []))
    commits = [name for name in names if _COMMIT.fullmatch(name) and int(name[:20]) > version]
    if commits and int(commits[-1][:20]) != version + len(commits):
        raise ValueError("its log lacks some commits")
    for name in parts + commits:
        data = fs.load(fs.join(log, name), MAX_MANIFEST_BYTES) or b""
        if name.endswith(".json"):
            yield from map(json.loads, filter(bytes.strip, data.splitlines()))
        else:
            import pyarrow as pa
            import pyarrow.parquet as pq

            columns = ["add.path", "add.deletionVector", "metaData.configuration", "sidecar"]
            yield from pq.ParquetFile(pa.BufferReader(data)).read(columns).to_pylist()
