"""Refuses a folder or glob whose files can be read in several ways, and offers a source for each.

`load`, `Tokens`, `Documents`, `Files`, `prepare` and the commands all decide here, by the names of
the files below the folder in which the source begins.
"""

import fnmatch
import glob
import os
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice, pairwise
from typing import NamedTuple, TypeVar

from shardloader.errors import ConfigError
from shardloader.formats.info import some_of
from shardloader.formats.storage.file_systems import FileSystem
from shardloader.formats.storage.folders import shapes
from shardloader.formats.storage.patterns import braced
from shardloader.wording import counted

_HASH = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{16,}")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_]+")
_SPLIT_WORDS = ("trainval", "train", "test", "eval", "val", "dev", "holdout")
_SPLIT = re.compile(rf"(?i)({'|'.join(_SPLIT_WORDS)})(?:ing|id|idation|uation)?(?:set|data)?")
_LABELS = frozenset({"label", "labels", "target", "targets"})
_OUTPUTS = _LABELS | {"y", "mask", "masks", "output", "outputs", "tgt"}
_FIELDS = _OUTPUTS.union(
    ("x", "z", "input", "inputs", "ids", "data", "features", "image", "images", "tokens", "src")
)
_MOST_FIELDS = 8
_ONE_FIELD = (".npy", ".bin", ".txt", ".h5", ".hdf5", ".safetensors", ".zarr")
_ONE_OF = re.compile(r"(.*\D|)(\d+)([-_]of[-_](\d+))([^/]*)")
_MOST_NUMBERED = 1_000_000
_FORMAT = re.compile(
    r"(?i)(\.(np[yz]|parquet|pq|arrows?|feather|ipc|[ct]sv|jsonl?|txt|tar|tgz|bin|h5|hdf5?|safetensors|zarr))"
    r"(\.(gz|bz2|xz|zst))?$"
)

Key = TypeVar("Key", bound=Hashable)


class AmbiguousError(ConfigError):
    """A source that must say which of its files it means."""


class Doubt(NamedTuple):
    """`readings` has, for each thing that may be meant, a source as Python code."""

    cause: str
    readings: Mapping[str, str] = {}


@dataclass(frozen=True)
class Given:
    """A folder or glob: `pattern` below `root`. A folder has no pattern."""

    fs: FileSystem
    path: str
    root: str
    pattern: str = ""

    def source(self, patterns: Sequence[str]) -> str:
        """Code for the source that has these patterns below the root."""
        if len(patterns) > 1 and not re.search("[{},]", "".join(patterns)):
            patterns = ["{" + ",".join(patterns) + "}"]
        # Over HTTP, joining would escape the wildcards.
        paths = [self.fs.join(self.root, "*" * 9).replace("*" * 9, own) for own in patterns]
        return repr(paths[0] if len(paths) == 1 else paths)

    def narrowed(self, level: int, segment: str, is_folder: bool) -> str:
        """The pattern with `segment` for the names that lie `level` folders below the root."""
        segments = self.pattern.split("/") if self.pattern else []
        stop = segments.index("**") if "**" in segments[: level + 1] else level + 1
        above = [*segments[:stop], *["*"] * level][:level]
        return "/".join([*above, segment, *(segments[stop:] if is_folder else ())])

    def refuse(self, doubts: Iterable[Doubt], files: int) -> None:
        """Raise if there is a doubt. `files` is how many the source stands for as it is."""
        sentences = [
            "; ".join([cause, *(f"for {meant}, give {code}" for meant, code in readings.items())])
            for cause, readings in doubts
        ]
        if sentences:
            count = counted(files, "file")
            rest = f". To take its {count} all the same, give {braced(self.path)!r}"
            raise AmbiguousError(
                f"{self.path}: {'. Also, '.join(sentences)}{rest if files else ''}"
            )


def doubts_of_names(
    given: Given, names: Collection[str], rows_of: Callable[[str], int | None], selected: bool
) -> Iterator[Doubt]:
    """`rows_of` counts a file's rows if it can. With `selected`, the rows are chosen later."""
    # Most sources have few shapes, so each check first looks for its signs in those.
    distinct = shapes(names)
    text = "\0".join(distinct).lower()
    if splits := split_doubts(given, names, selected, text):
        yield from splits
    elif len(distinct) > 1 and all(shape.endswith(_ONE_FIELD) for shape in distinct):
        yield from _field_doubts(given, names, rows_of, text)
    if "of-0" in text or "of_0" in text:
        yield from _series_doubts(given, names)
    if len({shape.rpartition(".")[2] for shape in distinct}) > 1:
        yield from _copy_doubts(given, names)


def split_of(name: str) -> str:
    """The split that one file or folder is named after, or ""."""
    words = (_SPLIT.fullmatch(word) for word in _WORD.findall(name.rpartition("=")[2]))
    return "+".join(sorted({found[1].lower() for found in words if found}))


def without_split(name: str) -> str:
    """What `train-07.npy` and `test-1.npy` have in common."""
    name = _WORD.sub(lambda word: "#" if _SPLIT.fullmatch(word[0]) else word[0], name)
    return _without_numbers(name)


def are_splits(names: Collection[str]) -> bool:
    """Whether files or folders that lie side by side are named like `train` and `val`.

    Among classes or documents, `train` and `test_tube` are only words. So every name must have a
    split, or else a quarter of them, with two that differ in nothing else.
    """
    splits = {name: split_of(name) for name in set(map(_without_numbers, names))}
    marked = [name for name in splits if splits[name]]
    if len({splits[name] for name in marked}) < 2 or 4 * len(marked) < len(splits):
        return False
    return len(marked) == len(splits) or len(set(map(without_split, marked))) < len(marked)


def split_doubts(
    given: Given, names: Collection[str], selected: bool = False, text: str | None = None
) -> list[Doubt]:
    text = text or "\0".join(names).lower()
    if sum(word in text for word in _SPLIT_WORDS) < 2:
        return []
    for level, segments in enumerate(_levels(names)):
        partitions = all("=" in name and is_folder for name, is_folder in segments.items())
        if (selected and partitions) or not are_splits(segments):
            continue
        splits = {split: own for split, own in _grouped(segments, split_of).items() if split}
        if splits.keys() <= set(split_of(given.pattern).split("+")):  # Its braces name them.
            continue
        order = sorted(splits, key=lambda split: (split != "train", split))
        readings = {split: _reading(given, level, splits[split], segments) for split in order}
        how = ", which sl.Select can choose from" if partitions else ""
        return [Doubt(f"its files belong to different splits ({some_of(order)}){how}", readings)]
    return []


def _field_doubts(
    given: Given, names: Collection[str], rows_of: Callable[[str], int | None], text: str
) -> Iterator[Doubt]:
    if not any(word in text for word in _OUTPUTS):
        return
    for level, segments in enumerate(_levels(names)):
        if len(set(map(_words, islice(segments, 100)))) > _MOST_FIELDS:  # This saves the rest.
            continue
        groups = _grouped(segments, _words)
        if not 1 < len(groups) <= _MOST_FIELDS:
            continue
        common = set.intersection(*map(set, groups))
        own = {words: [word for word in words if word not in common] for words in groups}
        found = {word for words in own.values() for word in words}
        all_fields = all(map(_FIELDS.intersection, own.values()))
        if not (found & _LABELS or (all_fields and found & _OUTPUTS)):
            continue
        deep = (name for name in names if name.count("/") >= level)
        files = _grouped(deep, partial(_words, level=level))
        sizes = {(len(own), rows_of(given.fs.join(given.root, own[0]))) for own in files.values()}
        if len(sizes) == 1:
            fields = {
                "_".join(own[words] or words) or "data": _reading(given, level, group, segments)
                for words, group in groups.items()
            }
            paired = ", ".join(f"{field!r}: {code}" for field, code in fields.items())
            yield Doubt(
                f"its files are named like fields of the same rows ({some_of(fields)})",
                {"rows that pair them": f"{{{paired}}}"}
                | {f"{field} alone": code for field, code in fields.items()},
            )
            return


def _series_doubts(given: Given, names: Collection[str]) -> Iterator[Doubt]:
    """Series such as train-00003-of-00008 that are there twice, or lack a file."""
    found = filter(None, map(_ONE_OF.fullmatch, names))
    without_hash = cache(partial(re.compile(rf"-?(?:{_HASH.pattern})").sub, ""))
    series: dict[tuple[str, str], list[re.Match[str]]] = {}
    for file in found:
        series.setdefault((file[1], without_hash(file[5])), []).append(file)
    absent = []
    for (head, tail), files in sorted(series.items()):
        numbers, count = {int(file[2]) for file in files}, int(files[0][4])
        if len({file[4] for file in files}) > 1:
            exports = _grouped((file[0] for file in files), partial(_ONE_OF.sub, r"\4"))
            yield _exports(given, list(exports.values()), names)
            return
        if len(numbers) < len(files):
            twins = next(
                (a[0], b[0])
                for a, b in pairwise(sorted(files, key=lambda file: (int(file[2]), file[0])))
                if int(a[2]) == int(b[2])
            )
            yield Doubt(f"it holds several exports of a series ({some_of(twins)}); remove one")
            return
        if len(numbers) < count <= _MOST_NUMBERED:
            first, width = int(count in numbers), len(files[0][2])
            lacking = sorted(set(range(first, first + count)) - numbers)
            absent += [f"{head}{number:0{width}}{files[0][3]}{tail}" for number in lacking]
    last = given.pattern.rpartition("/")[2] or "*"
    if absent := [name for name in absent if fnmatch.fnmatch(name.rpartition("/")[2], last)]:
        yield Doubt(f"by its files' numbers it lacks {some_of(absent, 3)}; fetch what is missing")


def _copy_doubts(given: Given, names: Collection[str]) -> Iterator[Doubt]:
    """Files that differ only in their format, such as a.parquet and a.arrow."""
    stems = _grouped(names, lambda name: _FORMAT.sub("", name))
    if twins := [name for own in stems.values() if own[1:] for name in own if _FORMAT.search(name)]:
        folder = min(twins).rpartition("/")[0]
        beside = [name for name in twins if name.rpartition("/")[0] == folder]
        formats = _grouped(beside, lambda name: name[len(_FORMAT.sub("", name)) :])
        if len(formats) > 1:
            yield _exports(given, list(formats.values()), names)


def _exports(given: Given, exports: list[list[str]], names: Collection[str]) -> Doubt:
    return Doubt(
        f"it holds several exports of the same rows ({some_of([own[0] for own in exports])})",
        {f"the one with {own[0]}": given.source(globs_for(own, names)) for own in exports},
    )


def passed_over(
    given: Given, names: Collection[str], passed: Collection[str], inside: Mapping[str, str]
) -> Iterator[Doubt]:
    """`passed` has files that look like data but are not among `names`. `inside` has such a file
    for each folder that is left out."""
    if not (passed or inside):
        return
    everything = [*names, *passed, *inside]
    others = globs_for(passed, everything)
    others += [f"{glob.escape(folder)}/**/*{_suffix(inside[folder])}" for folder in sorted(inside)]
    own = globs_for(names, everything)
    if any("/" in name for name in names):
        both = f"[{braced(given.path)!r}, {', '.join(given.source([each]) for each in others)}]"
        readings = {"everything": both}
    else:
        readings = {"everything": given.source(own + others), "the rest": given.source(own)}
    shown = some_of(sorted([*passed, *(f"{folder}/" for folder in inside)]), 5)
    yield Doubt(
        f"it would pass over {shown}, which may hold data too",
        {"that alone": given.source(others), **readings},
    )


def first_mismatch(lists: Sequence[Sequence[str]]) -> int | None:
    """The first position at which equally long lists of paths do not belong together."""
    bare = [[_HASH.sub("", path.partition("?")[0]) for path in paths] for paths in lists]
    places = []
    for running in (_running_numbers, _running_words):
        keys = [own for own in map(running, bare) if any(own)]
        places += [at for at, own in enumerate(zip(*keys, strict=True)) if len(set(own)) > 1][:1]
    return min(places, default=None)


def check_pairs(sources: Mapping[str, object], paths: Mapping[str, Sequence[str]]) -> None:
    """Refuse fields whose files do not match, unless each field's source spells out its order."""
    items = {name: own if isinstance(own, list | tuple) else [own] for name, own in sources.items()}
    found = [own for name, own in items.items() if len(own) != len(paths[name])]
    in_order = all("{" in str(item) for own in found for item in own)
    if in_order or (place := first_mismatch(list(paths.values()))) is None:
        return
    first, *others = (own[place] for own in paths.values())
    spelled = {name: [braced(str(item)) for item in own] for name, own in items.items()}
    code = {name: own[0] if len(own) == 1 else own for name, own in spelled.items()}
    raise AmbiguousError(
        f"{first}: it would be paired with {some_of(others)}, though their names do not match; "
        f"look for a missing or extra file. To pair them in this order all the same, give {code!r}"
    )


def _running_numbers(paths: Sequence[str]) -> Sequence[Hashable]:
    """Each path's numbers, without those that all of them have, such as the 224 of img224_7."""
    columns = zip(*(map(int, re.findall("[0-9]+", path)) for path in paths), strict=False)
    return list(zip(*(column for column in columns if len(set(column)) > 1), strict=True))


def _running_words(paths: Sequence[str]) -> Sequence[Hashable]:
    """Each path's letters, without the words, the beginning and the end that all of them have."""
    words = [re.findall(r"[^\W\d_]+", _FORMAT.sub("", path).lower()) for path in paths]
    common = set.intersection(*map(set, words))
    rests = ["".join(word for word in own if word not in common) for own in words]
    head, tail = _common_ends(rests)
    return [rest[len(head) : len(rest) - len(tail)] for rest in rests]


def globs_for(chosen: Collection[str], everything: Iterable[str]) -> list[str]:
    """Few globs that match the chosen names, and no other."""
    others = set(everything).difference(chosen)

    def cover(names: list[str], keys: Sequence[Callable[[str], Hashable]]) -> list[str]:
        if len(names) == 1:
            return names
        head, tail = _common_ends(names)
        start, end = head.rstrip("0123456789"), tail.lstrip("0123456789")
        pattern = f"{glob.escape(start)}*{glob.escape(end)}"
        if not any(
            name.count("/") == pattern.count("/") for name in fnmatch.filter(others, pattern)
        ):
            return [pattern]
        groups = _grouped(names, keys[0]).values()
        return [each for group in groups for each in cover(group, keys[1:])]

    folders = _grouped(chosen, lambda name: name.rpartition("/")[0]).values()
    return [each for names in folders for each in cover(names, [_suffix, _without_numbers, str])]


def _reading(given: Given, level: int, chosen: list[str], segments: Mapping[str, bool]) -> str:
    globs = globs_for(chosen, segments)
    return given.source([given.narrowed(level, each, segments[chosen[0]]) for each in globs])


def _levels(names: Collection[str]) -> list[dict[str, bool]]:
    """For each depth below the root, the names there and whether each is a folder."""
    levels: dict[int, dict[str, bool]] = {}
    for name in names:
        segments = name.split("/")
        for level, segment in enumerate(segments):
            levels.setdefault(level, {})[segment] = level + 1 < len(segments)
    return list(levels.values())


def _grouped(names: Iterable[str], key: Callable[[str], Key]) -> dict[Key, list[str]]:
    groups: dict[Key, list[str]] = {}
    for name in sorted(names):
        groups.setdefault(key(name), []).append(name)
    return groups


def _common_ends(names: list[str]) -> tuple[str, str]:
    head = os.path.commonprefix(names)  # noqa: RUF071 (letters are meant, not whole folders)
    tail = os.path.commonprefix([name[len(head) :][::-1] for name in names])  # noqa: RUF071
    return head, tail[::-1]


def _without_numbers(name: str) -> str:
    return re.sub("[0-9]+", "0", _HASH.sub("0", name))


def _words(path: str, level: int = 0) -> tuple[str, ...]:
    name = path.split("/")[level]
    return tuple(word.lower() for word in _WORD.findall(_HASH.sub("", _FORMAT.sub("", name))))


def _suffix(name: str) -> str:
    found = _FORMAT.search(name)
    return found[0] if found else os.path.splitext(name)[1]
