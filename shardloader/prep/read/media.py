"""A folder of image or sound files: one row a file, which stays encoded."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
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
from shardloader.formats.decodable import DECODABLE
from shardloader.formats.files.classes import folders_of, in_folders, training_classes
from shardloader.formats.files.contents import FileColumn
from shardloader.formats.files.listing import Listing, list_files
from shardloader.formats.info import warn
from shardloader.formats.storage.doubts import AmbiguousError, Doubt
from shardloader.formats.storage.file_systems import LocalFileSystem
from shardloader.formats.storage.folders import ABOUT
from shardloader.prep.media_types import medium
from shardloader.prep.read import chunk
from shardloader.prep.read.chunk import Advance, Chunk, Parse
from shardloader.prep.read.inputs import list_inputs, matches_of, stamp
from shardloader.prep.settings import ReadSettings
from shardloader.sources.files import Files
from shardloader.wording import without_or_skip

LABEL = "label"
_SAMPLED_NAMES = 1000
_LABELS = re.compile(r"(?i)labels?|metadata|annotations?|classes|captions?")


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
        names = [group[""] for group in list_inputs(entries, as_is=True)]
    except ConfigError:
        try:
            listings = list_files(entries, as_is=True)
        except ConfigError:
            return None  # the caller gives the first error
        has_any = any(_kind(path) for listing in listings for path in listing.tree.paths)
        return MediaFiles(entries, out) if has_any else None
    if any(map(_kind, names)):
        return MediaFiles(entries, out)
    for folder in filter(os.path.isdir, entries):
        _refuse_both(os.fspath(folder), names)
    return None


def _refuse_both(folder: str, data: list[str]) -> None:
    """Refuse a folder whose data files seem to tell about its media. A plot beside them is fine."""
    sample: list[str] = []
    with suppress(OSError):  # A folder that is no input need not be readable.
        for match in islice(matches_of(LocalFileSystem(), folder, "**"), _SAMPLED_NAMES):
            sample += [match.prefix + name for name in match.files]
            if len(sample) >= _SAMPLED_NAMES:
                break
    own = {os.path.basename(path) for path in data}.intersection(sample)
    media = [name for name in sample if _kind(name)]
    about_media = any(_LABELS.fullmatch(name.partition(".")[0]) for name in own)
    if media and (about_media or len(media) >= max(2, 0.8 * len(own))):
        glob = os.path.join(folder, f"*{os.path.splitext(data[0])[1]}")
        raise AmbiguousError(
            f"{folder}: it holds both data files, such as {os.path.basename(data[0])!r}, and image "
            f"or sound files, such as {media[0]!r}; for the data files, give {glob!r}; for the "
            "others, pass --input-format files"
        )


def _kind(path: str) -> str | None:
    _, dot, suffix = path.rpartition(".")
    return DECODABLE.get(suffix.partition("?")[0].lower()) if dot else None


class MediaFiles:
    """Image or sound files as rows, in the order and with the classes of `sl.Files`.

    The fields are `data`, `path`, `label` if the files are in folders, and `seconds` for sound.
    """

    formats = frozenset[str]()

    def __init__(self, inputs: Any, out: Path) -> None:
        source = inputs.source if isinstance(inputs, Files) else inputs
        listings = list_files(source)
        is_labelled = not isinstance(inputs, Files) or inputs.label
        if is_labelled and all(map(_has_classes, listings)):
            listings = list(map(in_folders, listings))
        self._listings = listings
        self._given = inputs._classes if isinstance(inputs, Files) else None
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
            self._check_others()
        if self._given:
            inputs._check_classes()
        self.classes = list(self._given or self._find_classes(out)) if is_labelled else []

    def check_labels(self) -> None:
        """Refuse labels that mean something else in the training split beside this one."""
        is_found = self.classes and not self._given
        if is_found and (other := training_classes(self._listings, self.classes)):
            raise ConfigError(
                f"{other.cause}; prepare that first and name its corpus with --like, or keep "
                f"these numbers with the input {other.as_is!r}"
            )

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

    def _check_others(self) -> None:
        """Files of this medium that cannot be decoded are refused. Others are passed over."""
        for listing in self._listings:
            paths = listing.tree.paths.tolist()
            others = [p for p in paths if not (_kind(p) or ABOUT.fullmatch(p.rpartition("/")[2]))]
            kind = "audio" if self._is_sound else "image"
            lost = [p for p in others if medium(p) == kind and not p.endswith((".svg", ".ico"))]
            if lost and (given := listing.given):
                cause = f"it holds {lost[0]!r}, whose format is not decoded; convert such files"
                given.refuse([Doubt(cause)], len(paths) - len(others))
            if others:
                warn(
                    listing.root,
                    f"passing over files that are neither images nor sound ({len(others):,} in "
                    f"all), such as {others[0]}",
                )

    def _find_classes(self, out: Path) -> list[str]:
        folders = {
            _folder(files.paths[row]) for files, rows in self._parts for row in rows.tolist()
        }
        if "" in folders:
            if len(folders) > 1:
                raise ConfigError(
                    f"{self.names[0]}: some inputs have a folder for each class, and some have "
                    "none; prepare them one by one, or pass sl.Files(inputs) for no labels"
                )
            return []
        roots = [Path(files.root).resolve() for files, _ in self._parts]
        return [
            name
            for name in folders_of(self._listings)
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
            raise DataError(f"{path}: {without_or_skip(error)}, or remove it") from None
        return 0.0


def _has_classes(listing: Listing) -> bool:
    return any("/" in path and _kind(path) for path in listing.tree.paths)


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
