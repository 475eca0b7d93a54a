"""Which files a Delta Lake table has now. Those that it has removed stay on disk for weeks."""

import json
import re
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from shardloader.errors import ConfigError, DataError
from shardloader.formats.manifest import MAX_MANIFEST_BYTES
from shardloader.formats.storage.file_systems import FileSystem, is_url
from shardloader.wording import install_hint

# The features that leave the rows of a table as its Parquet files have them, or are checked below.
_FEATURES = {
    *("timestampNtz", "v2Checkpoint", "vacuumProtocolCheck"),
    *("columnMapping", "deletionVectors"),
}
_OUTSIDE = re.compile(r"^/|^[\w+.-]+:|(^|/)\.\.(/|$)")


class Table(NamedTuple):
    #: The partition values of each file, by its path below the table's folder. None is a null.
    files: dict[str, Mapping[str, str | None]]
    #: The other columns with one value a row. A file lacks those that were added after it.
    columns: tuple[str, ...]


def read_table(fs: FileSystem, folder: str, log: str) -> Table:
    try:
        import deltalake
    except ImportError:
        raise ConfigError(
            f"{folder}: this is a Delta table, and reading its log needs a package; "
            f"{install_hint('delta')}"
        ) from None
    with ExitStack() as stack:
        local = folder
        if is_url(folder):  # deltalake knows fewer stores than fsspec, and has other credentials.
            local = stack.enter_context(tempfile.TemporaryDirectory())
            _download(fs, fs.join(folder, log), Path(local, log))
        try:
            return _current(deltalake.DeltaTable(Path(local).as_uri()))
        except Exception as error:  # deltalake raises plain exceptions too.
            cause = str(error).partition("\n")[0]
            raise DataError(
                f"{folder}: the rows of this Delta table cannot be told from its files ({cause}); "
                "export it to plain Parquet, or give a list of the files to read"
            ) from error


def _current(table: Any) -> Table:
    import pyarrow as pa

    metadata = table.metadata()
    if unknown := set(table.protocol().reader_features or ()) - _FEATURES:
        raise ValueError(f"it needs the reader feature {min(unknown)}")
    if metadata.configuration.get("delta.columnMapping.mode", "none") != "none":
        raise ValueError("it renames its columns")
    actions = pa.table(table.get_add_actions())
    wanted = {"path", "partition", "deletion_vector"}.intersection(actions.column_names)
    files: dict[str, Mapping[str, str | None]] = {}
    for action in actions.select(list(wanted)).to_pylist():
        if (action.get("deletion_vector") or {}).get("cardinality"):
            raise ValueError("it deletes rows with deletion vectors")
        if _OUTSIDE.search(action["path"]):
            raise ValueError("it has files outside its folder")
        values = action.get("partition") or {}
        files[unquote(action["path"])] = {name: _text(value) for name, value in values.items()}
    fields = json.loads(table.schema().to_json())["fields"]
    plain = (field["name"] for field in fields if isinstance(field["type"], str))
    return Table(files, tuple(name for name in plain if name not in metadata.partition_columns))


def _text(value: Any) -> str | None:
    """A partition's value as the name of a folder would have it."""
    if isinstance(value, bool):
        return str(value).lower()
    return None if value is None else str(value).removesuffix("+00:00" * (type(value) is not str))


def _download(fs: FileSystem, log: str, copy: Path) -> None:
    """Copy a log from its last checkpoint on."""
    copy.mkdir()
    pointer = fs.load(fs.join(log, "_last_checkpoint"), MAX_MANIFEST_BYTES) or b""
    found = re.search(rb'"version"\s*:\s*(\d+)', pointer)
    for name, is_folder in fs.entries(log).items():
        if is_folder and name == "_sidecars":
            _download(fs, fs.join(log, name), copy / name)
        elif not is_folder and not (found and name < f"{int(found[1]):020}"):
            (copy / name).write_bytes(fs.load(fs.join(log, name), MAX_MANIFEST_BYTES) or b"")
