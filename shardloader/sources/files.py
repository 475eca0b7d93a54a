"""A folder tree as a source, with one file a row."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from shardloader.columns.column import Column, DenseColumn, FieldType, Ints
from shardloader.errors import ConfigError
from shardloader.formats.files.classes import (
    classes_left_out,
    folders_of,
    in_folders,
    training_classes,
)
from shardloader.formats.files.contents import FileColumn
from shardloader.formats.files.listing import Listing, list_files
from shardloader.formats.info import ReadOptions, ShardInfo, cut_evenly, some_of
from shardloader.formats.storage.content import errors_with_path
from shardloader.sources.kinds import Paths
from shardloader.sources.shard import Shard
from shardloader.sources.source import Contents, Source

# Neighbouring files mostly share their class, so windows are made of many small blocks. These
# two numbers decide users' streams.
_MOST_BLOCKS, _LEAST_BLOCK_ROWS = 1024, 16


@dataclass(frozen=True, init=False)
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
        classes: The names of the labels, in order, such as `train.classes` for a validation
            split. By default they are the folders, sorted.

    Raises:
        ConfigError: `label` is something else. Once listed: no file matches, the files belong to
            several splits, a folder is not in `classes`, or without `classes`, the labels would
            differ from those of the training split beside this one, or of a list's whole folder.

    Example:
        >>> photos = sl.Files("photos/*/*.jpg", label="folder")
        >>> photos.classes
        ['cat', 'dog']
        >>> loader = sl.load(photos, 64, fields={"image": sl.Image("data"), "label": "label"})
    """

    source: Paths
    label: Literal["folder"] | None = None
    _classes: tuple[str, ...] | None = field(default=None, repr=False)

    def __init__(
        self,
        source: Paths,
        *,
        label: Literal["folder"] | None = None,
        classes: Sequence[str] | None = None,
    ) -> None:
        if label is not None and not (isinstance(label, str) and label == "folder"):
            raise ConfigError(
                f'label must be "folder" or None, not {label!r:.80}; for other labels, look them '
                "up by the field `path` in a transform"
            )
        if classes is not None and not label:
            raise ConfigError('classes are the names of folders, and need label="folder"')
        if isinstance(source, Iterator):  # such as that of Path.glob, which has no order
            source = sorted(source)  # type: ignore[type-var]
        names = None if classes is None else _class_names(classes)
        vars(self).update(source=source, label=label, _classes=names)

    def __getstate__(self) -> dict[str, Any]:
        return {"source": self.source, "label": self.label, "_classes": self._classes}

    @property
    def classes(self) -> list[str]:
        """The names of the labels: those given, or the folders, sorted. It needs `label`."""
        if not self.label:
            raise ConfigError('only sl.Files(..., label="folder") has classes')
        return list(self._classes or folders_of(self._listings))

    @cached_property
    def _listings(self) -> list[Listing]:
        listings = list_files(self.source)
        return list(map(in_folders, listings)) if self.label else listings

    def _contents(self, options: ReadOptions) -> Contents:
        numbers = {name: n for n, name in enumerate(self.classes)} if self.label else None
        if numbers:
            self._check_classes()
        return Contents([_shard(listing, numbers) for listing in self._listings])

    def _check_classes(self) -> None:
        if self._classes is None:
            if other := training_classes(self._listings, self.classes):
                raise ConfigError(
                    f"{other.cause}; pass classes=sl.Files({other.source}, label='folder').classes"
                    f", or keep these numbers with the source {other.as_is!r}"
                )
            if other := classes_left_out(self._listings, self.classes):
                raise ConfigError(
                    f"{other.cause}; pass classes=sl.Files({other.source}, label='folder').classes"
                    ", or keep these numbers by giving the list's own folders, sorted, as classes"
                )
        elif unknown := sorted({*folders_of(self._listings, empty=False)} - {*self._classes}):
            raise ConfigError(
                f"{self._listings[0].root}: its folders {some_of(unknown, 5)} are not among the "
                "classes; add them to the end of classes=, or leave them out with a glob"
            )


def _class_names(classes: Any) -> tuple[str, ...]:
    is_ordered = isinstance(classes, Sequence | np.ndarray) and not isinstance(classes, str)
    names = tuple(classes) if is_ordered else ()
    if not names or not all(isinstance(n, str) for n in names) or len(set(names)) < len(names):
        raise ConfigError(f"classes must be a list of distinct names, not {classes!r:.80}")
    return tuple(map(str, names))


def _shard(listing: Listing, numbers: dict[str, int] | None) -> "FilesShard":
    tree, labels = listing.tree, None
    schema = {"data": FieldType("binary"), "path": FieldType("text")}
    if numbers is not None:
        schema["label"] = FieldType("dense", np.dtype(np.int64), classes=tuple(numbers))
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
