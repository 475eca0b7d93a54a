"""A folder as its writer meant it: with the files that it promises, and without its leftovers."""

import fnmatch
import json
import posixpath
import re
from collections.abc import Collection
from functools import cached_property

from shardloader.formats.info import ShardInfo, warn
from shardloader.formats.manifest import MAX_MANIFEST_BYTES, read_manifest
from shardloader.formats.storage import delta
from shardloader.formats.storage.places import MANIFEST, Place
from shardloader.formats.storage.remote import is_url

_UNFINISHED = "_temporary"
# What Spark, Hadoop, Delta Lake, Dask and macOS leave beside the data.
_LEFTOVERS = re.compile(
    r"\..*|_(temporary|SUCCESS|(common_|spark_)?metadata|delta_log|change_data|_MACOSX"
    r"|(started|committed)_.*|symlink_format_manifest)"
)
_DATASETS_STATE = "state.json"


class Folder:
    """Asks the file system for each thing once, and only when it is needed."""

    def __init__(self, place: Place, path: str, parent: "Folder | None" = None) -> None:
        self.place, self.path, self._parent = place, path, parent
        self._children: dict[str, Folder] = {}
        self._warned = False

    def below(self, path: str) -> "Folder":
        name, _, rest = path.partition("/")
        if not name:
            return self
        if name not in self._children:
            self._children[name] = Folder(self.place, self.place.join(self.path, name), self)
        return self._children[name].below(rest)

    def load(self, name: str) -> bytes | None:
        if not self._may_have(name):
            return None
        return self.place.load(self.place.join(self.path, name), MAX_MANIFEST_BYTES)

    @cached_property
    def manifest(self) -> dict[str, ShardInfo]:
        return (self._may_have(MANIFEST) and read_manifest(self.path)) or {}

    @cached_property
    def saved_dataset(self) -> set[str]:
        """The files that Hugging Face's `save_to_disk` wrote here."""
        text = self.load(_DATASETS_STATE) if _DATASETS_STATE in self._found else None
        try:
            return {
                posixpath.basename(f["filename"]) for f in json.loads(text or "")["_data_files"]
            }
        except (ValueError, TypeError, KeyError, RecursionError):
            return set()  # Another program's state.json.

    @cached_property
    def logged(self) -> bool:
        """Whether this is part of a Delta table, whose log alone says which files count."""
        above = self._above
        return delta.LOG in self.names_if_readable() or bool(above and above.logged)

    def match(self, pattern: str) -> tuple[list[str], list[str]]:
        """The files and the folders whose names match. Leftovers must be asked for by name."""
        entries = self._entries
        names = entries if pattern == "*" else fnmatch.filter(entries, pattern)
        unwanted = {name for name in self._leftovers if name[0] != pattern[0]}
        if _UNFINISHED in unwanted.intersection(names) and not self._warned:
            self._warned = True
            warn(self.path, f"passing over {_UNFINISHED}, the files of a job that has not finished")
        files = [n for n in names if not entries[n] and n not in unwanted and n[0] != "."]
        return files, [name for name in names if entries[name] and name not in unwanted]

    def names_if_readable(self) -> Collection[str]:
        """What is here, for a folder that is not the source and so need not be readable."""
        try:
            return self._found
        except PermissionError:
            return ()

    def _may_have(self, name: str) -> bool:
        # A web server may list nothing, and a reader may be allowed to read but not to list.
        listed = self._parent and self.names_if_readable()
        return not listed or name in listed

    @cached_property
    def _found(self) -> dict[str, bool]:
        try:
            return self.place.entries(self.path)
        except (FileNotFoundError, NotADirectoryError):
            return {}

    @cached_property
    def _above(self) -> "Folder | None":
        """The parent, also of a source that is one partition of a table."""
        path, name = self.place.split(self.path)
        return self._parent or (Folder(self.place, path) if "=" in name else None)

    @cached_property
    def _promised(self) -> dict[str, list[str]]:
        """The files that must be here or below: under each name, the rest of their paths."""
        if delta.LOG in self.names_if_readable():
            paths = delta.current_files(self.place, self.path)
        elif (above := self._above) and (self._parent or above.logged):
            paths = above._promised.get(self.place.split(self.path)[1], [])
        else:
            paths = []
        promised: dict[str, list[str]] = {}
        if not self.logged:
            paths = list({*paths, *self.manifest, *self.saved_dataset} - self._found.keys())
        for path in paths:
            name, _, rest = path.partition("/")
            promised.setdefault(name, []).append(rest)
        return promised

    @cached_property
    def _entries(self) -> dict[str, bool]:
        """Each name, and whether it is a folder. A missing file fails when it is read."""
        try:
            found = self._found
        except PermissionError:
            if is_url(self.path) or not self._parent:
                raise
            warn(self.path, "passing over this folder, which may not be read")
            return {}
        self._check_table_format()
        promised = {name: bool(rests[0]) for name, rests in self._promised.items()}
        return promised if self.logged else promised | found

    @cached_property
    def _leftovers(self) -> list[str]:
        names = [name for name in self._entries if name[0] in "._" and _LEFTOVERS.fullmatch(name)]
        if _DATASETS_STATE in self._entries or "dataset_info.json" in self._entries:
            names += fnmatch.filter(self._entries, "cache-*.arrow")
        return names

    def _check_table_format(self) -> None:
        """Hudi and Iceberg keep replaced files too, but their logs are not read."""
        path, name = self.place.split(self.path)
        local_data = name == "data" and not is_url(path)
        metadata = (
            Folder(self.place, path).below("metadata").names_if_readable() if local_data else ()
        )
        iceberg = any(name.endswith(".metadata.json") for name in metadata)
        if iceberg or ".hoodie" in self._found:
            warn(
                self.path,
                f"these are the files of an Apache {'Iceberg' if iceberg else 'Hudi'} table, and "
                "rows that it has replaced or deleted are read too; export it to plain Parquet",
            )
