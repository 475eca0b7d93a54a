"""A folder of image or sound files: one row a file, which stays encoded."""

import hashlib
import logging
import os
from collections.abc import Iterator
from functools import partial
from glob import iglob
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from shardloader.collate.decoders.audio import Audio
from shardloader.collate.decoders.image import Image
from shardloader.collate.decoders.image_files import ImageFile
from shardloader.collate.decoders.sound_files import duration
from shardloader.columns.fetched import fetch
from shardloader.errors import ConfigError, DataError, redacted
from shardloader.formats.files.contents import FileColumn
from shardloader.formats.files.listing import Listing, list_files
from shardloader.prep.media_types import DECODABLE
from shardloader.prep.read import chunk
from shardloader.prep.read.chunk import Advance, Chunk, Parse
from shardloader.prep.read.inputs import list_inputs, stamp
from shardloader.prep.settings import ReadSettings
from shardloader.sources.files import Files

LABEL = "label"
_SAMPLED_NAMES = 1000

logger = logging.getLogger("shardloader")


def find_media(inputs: Any, input_format: str | None, out: Path) -> "MediaFiles | None":
    """The inputs as media, if they are images or sound, or folders with those and no data file."""
    if isinstance(inputs, Files) or input_format == "files":
        return MediaFiles(inputs, out)
    entries = inputs if isinstance(inputs, list | tuple) else [inputs]
    if input_format or not all(isinstance(entry, str | os.PathLike) for entry in entries):
        return None
    if entries and all(_kind(os.fspath(entry)) for entry in entries):
        return MediaFiles(entries, out)
    try:
        names = [group[""] for group in list_inputs(entries, warn=False)]
    except ConfigError:
        try:
            listings = list_files(entries)
        except ConfigError:
            return None  # the caller gives the first error
        has_any = any(_kind(path) for listing in listings for path in listing.tree.paths)
        return MediaFiles(entries, out, listings) if has_any else None
    if any(map(_kind, names)):
        return MediaFiles(entries, out)
    for folder in filter(os.path.isdir, entries):
        if any(map(_kind, islice(iglob("**", root_dir=folder, recursive=True), _SAMPLED_NAMES))):
            logger.warning(
                "%s: reading its data files, such as %r; to pack its image or sound files "
                "instead, pass --input-format files",
                *(folder, os.path.basename(names[0])),
            )
    return None


def _kind(path: str) -> str | None:
    _, dot, suffix = path.rpartition(".")
    return DECODABLE.get(suffix.partition("?")[0].lower()) if dot else None


class MediaFiles:
    """Image or sound files as rows, in the order and with the classes of `sl.Files`.

    The fields are `data`, `path`, `label` if the files are in folders, and `seconds` for sound.
    """

    is_lines = has_cells = False

    def __init__(self, inputs: Any, out: Path, listings: list[Listing] | None = None) -> None:
        source = inputs.source if isinstance(inputs, Files) else inputs
        listings = listings or list_files(source)
        self.names = [redacted(listing.root) for listing in listings]
        self._parts: list[tuple[FileColumn, Any]] = []  # each listing, and its rows that are kept
        examples: dict[str | None, str] = {}
        for listing in listings:
            tree, kinds = listing.tree, list(map(_kind, listing.tree.paths))
            files = FileColumn(listing.root, tree.paths, tree.sizes, 0)
            files.mean_bytes = files.sampled_mean()
            self._parts.append((files, np.flatnonzero([bool(kind) for kind in kinds])))
            examples = {kind: files.origin(kinds.index(kind)) for kind in set(kinds)} | examples
        self._is_sound = _one_kind(examples, self.names[0]) == "audio"
        (Audio if self._is_sound else Image)._check_installed()
        if None in examples:
            logger.warning(
                "passing over files that are neither images nor sound (%s in all), such as %s",
                f"{sum(len(files) - len(rows) for files, rows in self._parts):,}",
                redacted(examples[None]),
            )
        is_unlabelled = isinstance(inputs, Files) and not inputs.label
        self.classes = [] if is_unlabelled else self._find_classes(source, out)

    @property
    def nbytes(self) -> int:
        """An estimate, for the progress bar."""
        return sum(files.mean_bytes * len(rows) for files, rows in self._parts)

    def identity(self) -> str:
        """A hash of the classes, and of each file's path, size and time."""
        digest = hashlib.sha256(ascii(self.classes).encode())
        for files, rows in self._parts:
            for row in rows.tolist():
                digest.update(ascii(stamp(files.origin(row))).encode())
        return digest.hexdigest()

    def read(self, reading: ReadSettings, advance: Advance) -> Iterator[Parse]:
        for files, rows in self._parts:
            step = max(chunk.CHUNK_BYTES // max(files.mean_bytes, 1024), 1)
            for start in range(0, len(rows), step):
                own = rows[start : start + step].tolist()
                advance(files.mean_bytes * len(own))
                yield partial(self._parse, files, own, reading)

    def _find_classes(self, source: Any, out: Path) -> list[str]:
        folders = {
            _folder(files.paths[row]) for files, rows in self._parts for row in rows.tolist()
        }
        if "" in folders:
            if len(folders) > 1:
                logger.warning(
                    "%s: some files are in no folder, so there are no labels; for labels, give a "
                    "glob like '*/*.jpg'",
                    self.names[0],
                )
            return []
        roots = [Path(files.root).resolve() for files, _ in self._parts]
        return [
            name
            for name in Files(source, label="folder").classes
            if name in folders or not any(out.resolve().is_relative_to(r / name) for r in roots)
        ]

    def _parse(self, files: FileColumn, rows: list[int], reading: ReadSettings) -> Chunk:
        def locate(row: int) -> str:
            return redacted(files.origin(rows[row]))

        contents, seconds = [b""] * len(rows), [0.0] * len(rows)
        if reading.needs("data") or (self._is_sound and reading.needs("seconds")):
            contents = fetch(files, rows)
            seconds = [self._check(data, locate(row)) for row, data in enumerate(contents)]
        paths = [files.paths[row] for row in rows]
        try:
            columns = {
                "data": pa.array(contents, pa.large_binary()),
                "path": pa.array(paths, pa.large_string()),
            }
        except UnicodeEncodeError as error:
            raise DataError(f"{files.root}: {error.object!a} is not UTF-8; rename it") from None
        if self.classes:
            columns[LABEL] = pa.array(map(_folder, paths), pa.large_string())
        if self._is_sound:
            columns["seconds"] = pa.array(seconds, pa.float64())
        chosen = {name: values for name, values in columns.items() if reading.wants(name)}
        return Chunk(chosen, len(rows), locate, tuple(columns))

    def _check(self, data: bytes, path: str) -> float:
        """Reads the header. Returns the seconds of a sound, and 0 for an image."""
        try:
            if self._is_sound:
                return duration(data)
            ImageFile(data)
        except DataError as error:
            raise DataError(
                f"{path}: {error}".replace('pass on_error="skip"', "remove it")
            ) from None
        return 0.0


def _one_kind(examples: dict[str | None, str], name: str) -> str:
    kinds = [kind for kind in examples if kind]
    if not kinds:
        raise ConfigError(f"{name}: no file has the suffix of an image or of sound; check the path")
    if len(kinds) > 1:
        raise ConfigError(
            f"there are both images ({examples['image']}) and sound ({examples['audio']}); choose "
            "one kind with a glob like '**/*.flac'"
        )
    return kinds[0]


def _folder(path: str) -> str:
    folder, slash, _ = path.partition("/")
    return folder if slash else ""
