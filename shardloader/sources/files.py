"""A folder tree as a source, with one file a row."""

import zlib
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from shardloader.columns.column import Column, DenseColumn, FieldType, Ints
from shardloader.errors import ConfigError
from shardloader.formats.files.contents import FileColumn
from shardloader.formats.files.listing import Listing, list_files
from shardloader.formats.files.tree import EVERY_FILE
from shardloader.formats.info import ReadOptions, ShardInfo, cut_evenly, some_of, warn
from shardloader.formats.storage.content import errors_with_path
from shardloader.formats.storage.folders import are_splits
from shardloader.sources.kinds import Paths
from shardloader.sources.shard import Shard
from shardloader.sources.source import Contents, Source

# Neighbouring files mostly share their class, so windows are made of many small blocks. These
# two numbers decide users' streams.
_MOST_BLOCKS, _LEAST_BLOCK_ROWS = 1024, 16


@dataclass(frozen=True)
class Files(Source):
    """Files as a source, one a row, with the fields `data` (its bytes) and `path`.

    A file is read when its batch is made, and only if `data` is among the fields. The source is
    listed once, when it is first used; `shardloader index --files` saves a folder's listing.

    Args:
        source: A folder, which means every file below it that is not hidden; a glob, whose suffix
            matches in any letter case; or a list of these or of files. Each may be a URL. `path`
            is relative to the folder, or to where the glob's wildcards begin.
        label: `"folder"` adds the field `label`: the place in `classes` of the first folder in
            `path`, as in torchvision's `ImageFolder`.

    Raises:
        ConfigError: `label` is something else. Once listed: no file matches, or none is in a
            folder that could be its label.

    Example:
        >>> photos = sl.Files("photos/*/*.jpg", label="folder")
        >>> photos.classes
        ['cat', 'dog']
        >>> loader = sl.load(photos, 64, fields={"image": sl.Image("data"), "label": "label"})
    """

    source: Paths
    _: KW_ONLY
    label: Literal["folder"] | None = None

    def __post_init__(self) -> None:
        if self.label not in (None, "folder"):
            raise ConfigError(f'label must be "folder" or None, not {self.label!r:.80}')
        if isinstance(self.source, Iterator):  # such as that of Path.glob, which has no order
            object.__setattr__(self, "source", sorted(self.source))

    def __getstate__(self) -> dict[str, Any]:
        return {"source": self.source, "label": self.label}

    @property
    def classes(self) -> list[str]:
        """The names of the labels: the folders, sorted. It needs `label="folder"`."""
        if not self.label:
            raise ConfigError('only sl.Files(..., label="folder") has classes')
        # As in torchvision an empty folder counts, so that all splits number their classes alike.
        names = {
            folder.partition("/")[0]
            for listing in self._listings
            for folder, count in zip(listing.tree.folders, listing.tree.counts, strict=True)
            if folder and (count or listing.whole)
        }
        return sorted(names)

    @cached_property
    def _listings(self) -> list[Listing]:
        listings = list_files(self.source)
        return list(map(_in_folders, listings)) if self.label else listings

    def _contents(self) -> Contents:
        numbers = {name: n for n, name in enumerate(self.classes)} if self.label else None
        if numbers and are_splits(numbers):
            warn(
                self._listings[0].root,
                f"its classes are {some_of(numbers)}, which seem to be splits; "
                "give the folder of one of them",
            )
        return Contents([_shard(listing, numbers) for listing in self._listings])


def _in_folders(listing: Listing) -> Listing:
    """The listing without the files at its top, such as a README, which have no label."""
    tree = listing.tree
    loose = [start for start, folder in zip(tree.bounds, tree.folders, strict=False) if not folder]
    kept = tree.matching([f"*/{EVERY_FILE}"])
    if not len(kept.paths):
        raise ConfigError(
            f'{listing.root}: label="folder" needs a folder for each class, and {tree.paths[0]!r} '
            "and the other files are in none; give the folder above, or leave label out"
        )
    if count := len(tree.paths) - len(kept.paths):
        warn(
            listing.root,
            f"passing over files that are in no folder and so have no label ({count:,} in all), "
            f"such as {tree.paths[loose[0]]!r}",
        )
    return replace(listing, tree=kept)


def _shard(listing: Listing, numbers: dict[str, int] | None) -> "FilesShard":
    tree, labels = listing.tree, None
    schema = {"data": FieldType("binary"), "path": FieldType("text")}
    if numbers is not None:
        schema["label"] = FieldType("dense", np.dtype(np.int64))
        of_folders = [numbers.get(folder.partition("/")[0], -1) for folder in tree.folders]
        labels = np.array(of_folders, np.int64).repeat(tree.counts)
    files = FileColumn(listing.root, tree.paths, tree.sizes, 0)
    files.mean_bytes, rows = files.sampled_mean(), len(files)
    blocks = cut_evenly(rows, min(-(-rows // _LEAST_BLOCK_ROWS), _MOST_BLOCKS))
    nbytes = files.nbytes if tree.sizes is None else int(tree.sizes.sum())
    # A window holds only the paths, so those are what counts towards its size.
    info = ShardInfo(
        rows, nbytes, tree.paths.nbytes, schema, blocks, sliceable=True, listing_only=True
    )
    return FilesShard(listing.root, "files", info, files, labels)


@dataclass(frozen=True, eq=False)
class FilesShard(Shard):
    """All the files of one folder or glob."""

    files: FileColumn
    labels: Ints | None

    in_memory = True  # or its listing would be sent with every task
    row_noun = "file"

    def read(self, start: int, stop: int, options: ReadOptions) -> dict[str, Column]:
        files = replace(self.files.slice(start, stop), max_bytes=options.max_bytes)
        columns: dict[str, Column] = {"data": files, "path": files.paths}
        if self.labels is not None:
            columns["label"] = DenseColumn(self.labels[start:stop])
        with errors_with_path(self.path):
            return {name: columns[name] for name in options.choose(columns)}

    def identity(self) -> list[object]:
        arrays = self.files.paths.buffers() + ([] if self.labels is None else [self.labels])
        return [[zlib.crc32(array.data) for array in arrays]]
