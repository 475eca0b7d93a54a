"""The classes of a tree that has a folder for each."""

import fnmatch
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from shardloader.errors import ConfigError
from shardloader.formats.files.listing import STRAY_FILES, Listing
from shardloader.formats.files.tree import EVERY_FILE, FileFolder
from shardloader.formats.info import some_of, warn
from shardloader.formats.storage.doubts import Doubt, Given, split_of, without_split
from shardloader.formats.storage.file_systems import is_url, locate
from shardloader.formats.storage.folders import JUNK
from shardloader.formats.storage.patterns import braced, walk


class OtherClasses(NamedTuple):
    cause: str
    source: str  # code for the training split
    as_is: str  # the source that keeps its own numbers


def folders_of(listings: Sequence[Listing], empty: bool = True) -> list[str]:
    """As in torchvision an empty folder counts, so that all splits number their classes alike."""
    names = {
        folder.partition("/")[0]
        for listing in listings
        for folder, count in zip(listing.tree.folders, listing.tree.counts, strict=True)
        if folder and (count or (empty and listing.whole))
    }
    return sorted(names)


def in_folders(listing: Listing) -> Listing:
    """The listing without the files at its top, such as a README, which have no label."""
    tree, kept = listing.tree, listing.tree.matching([f"*/{EVERY_FILE}"])
    if not len(kept.paths):
        raise ConfigError(
            f'{listing.root}: label="folder" needs a folder for each class, and {tree.paths[0]!r} '
            "and the other files are in none; give the folder above, or leave label out"
        )
    if len(kept.paths) < len(tree.paths):
        suffixes = {_suffix(path) for path in kept.sample(STRAY_FILES)}
        loose = [path for path in tree.matching(["*"]).paths if _suffix(path) in suffixes]
        if (given := listing.given) and len(loose) > min(1 + len(kept.paths) // 100, STRAY_FILES):
            cause = (
                f"{some_of(loose, 3)} are in no folder, so only sl.Files with no label reads them"
            )
            readings = {"those in folders": given.source([f"*/{EVERY_FILE}"])}
            given.refuse([Doubt(cause, readings)], len(kept.paths))
        if loose:
            warn(
                listing.root, f"passing over {some_of(loose, 3)}: a file in no folder has no label"
            )
    return replace(listing, tree=kept)


def training_classes(listings: Sequence[Listing], classes: list[str]) -> OtherClasses | None:
    """Says so if a training split lies beside this one, and numbers the classes otherwise."""
    roots = {listing.root for listing in listings}
    for given in filter(None, (listing.given for listing in listings)):
        with suppress(OSError):
            if not (train := _training_folder(given)) or train in roots:
                continue
            theirs = _class_folders(given, train)
            if cause := _difference(f"{given.path}: it", classes, train, theirs):
                return OtherClasses(cause, repr(train), braced(given.path))
    return None


def classes_left_out(listings: Sequence[Listing], classes: list[str]) -> OtherClasses | None:
    """Says so if a list of local files lacks a class of its folder, or of the training split
    beside that. Another list from the same tree would then number the classes otherwise."""
    for listing in (own for own in listings if own.singly and not is_url(own.root)):
        with suppress(OSError):
            root, suffix = listing.root, os.path.splitext(listing.tree.paths[0])[1]
            given = Given(locate(root)[0], root, root)
            whole = _training_folder(given) or root
            # A folder with no such file, as one of annotations, is no class.
            theirs = [
                name
                for name in _class_folders(given, whole)
                if name in classes or _holds(given, os.path.join(whole, name), suffix)
            ]
            if cause := _difference("the list of files", classes, whole, theirs):
                return OtherClasses(cause, repr(whole), root)
    return None


def _holds(given: Given, folder: str, suffix: str) -> bool:
    matches = walk(lambda below: FileFolder(given.fs, f"{folder}/{below}"), [f"**/*{suffix}"])
    return any(match.files for match in matches)


def _class_folders(given: Given, root: str) -> list[str]:
    first = given.pattern.partition("/")[0] or "*"
    names = sorted(n for n in FileFolder(given.fs, root).match("*")[1] if not JUNK.fullmatch(n))
    return names if "{" in first else fnmatch.filter(names, first)


def _difference(name: str, classes: list[str], other: str, theirs: list[str]) -> str | None:
    pairs = zip(classes, theirs, strict=False)
    differing = next((pair for pair in pairs if pair[0] != pair[1]), None)
    if not (differing and set(classes).intersection(theirs)):
        return None
    return (
        f"{name} has other classes than {other}, so one label would mean {differing[0]!r} here "
        f"and {differing[1]!r} there"
    )


def _training_folder(given: Given) -> str | None:
    """`d/train` for `d/val`. The split may lie a folder higher, as in `d/val/images`."""
    fs, above = given.fs, given.root
    below: list[str] = []
    for _ in range(2):
        above, name = fs.split(above)
        if split_of(name) not in ("", "train"):
            for other in sorted(FileFolder(fs, above).match("*")[1]):
                if split_of(other) == "train" and without_split(other) == without_split(name):
                    inner = [other if own == name else own for own in below]
                    return fs.join(above, "/".join([other, *inner]))
        below.insert(0, name)
    return None


def _suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()
