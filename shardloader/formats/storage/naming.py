"""What the names of files say about their rows: partitions, splits and numbering."""

import fnmatch
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from urllib.parse import unquote, urlsplit

from shardloader.formats.info import some_of
from shardloader.formats.storage.places import is_http

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_ZEROS = str.maketrans("123456789", "0" * 9)
_SPLITS = re.compile(r"(?<![a-z])(train|test|val|dev|eval)(?:ing|id|idation)?(?![a-z])")
_ONE_OF = re.compile(r"(.*-)(\d+)(-of-(\d+)).*?(\.\w+)?")
_HASH = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{16,}")
_ABOUT_A_FILE = (".crc", ".json", ".md5", ".sha1", ".sha256", ".lock", ".metadata", ".idx", ".dvc")
_MOST_NUMBERED = 1_000_000
_TAR = re.compile(r"(?i)\.(tar(\.(gz|bz2|xz|zst))?|tgz)($|\?|::)")


def is_tar_name(path: str) -> bool:
    return bool(_TAR.search(path))


def are_splits(folders: Collection[str]) -> bool:
    """Whether these are named like `train` and `val`, and so hardly like classes."""
    return len(folders) > 1 and all(_SPLITS.fullmatch(name.lower()) for name in folders)


def partitions(path: str) -> Mapping[str, str | None]:
    """The values of the `key=value` folders above a file. None is a null."""
    if is_http(path):
        path = unquote(urlsplit(path).path)
    return _partitions(path.partition("::")[0].rpartition("/")[0]) if "=" in path else {}


@lru_cache(maxsize=1024)
def _partitions(folder: str) -> Mapping[str, str | None]:
    pairs = (name.split("=", 1) for name in folder.split("/") if "=" in name[1:])
    return {unquote(key): None if value == _HIVE_NULL else unquote(value) for key, value in pairs}


def shapes(names: Collection[str]) -> set[str]:
    """The distinct names, once every digit is 0."""
    return set("\0".join(names).translate(_ZEROS).split("\0"))


def like_shards(
    others: Collection[str], shards: Collection[str], suffixes: tuple[str, ...]
) -> list[str]:
    """Those of a folder's other files that are named like shards, or numbered like these."""
    stems = {name.partition(".")[0] for name in shards}
    numbered = {shape for shape in shapes(stems) if "0" in shape}
    return [
        name
        for name in others
        if not name.endswith(_ABOUT_A_FILE)
        and (
            any(f"{suffix}." in f"{name.lower()}." for suffix in (*suffixes, ".parq"))
            or (
                (stem := name.partition(".")[0]) not in stems and stem.translate(_ZEROS) in numbered
            )
        )
    ]


def doubts(names: Collection[str], pattern: str) -> Iterator[str]:
    """Warnings about the files that one folder or pattern gave."""
    distinct = shapes(names)
    splits = {frozenset(_SPLITS.findall(shape.lower())) for shape in distinct} - {frozenset()}
    if len(splits) > 1:
        words = sorted(frozenset.union(*splits) - frozenset.intersection(*splits))
        yield (
            f"its files seem to belong to different splits ({some_of(words)}), and all are loaded "
            f'together; choose one with a glob such as "*{words[-1]}*", or give a list of sources'
        )
    if any("-of-0" in shape for shape in distinct) and (absent := _absent(names, pattern)):
        yield (
            f"by the numbers in its files' names it lacks {some_of(absent, 3)}; "
            "fetch what is missing, or give a list of the files to read"
        )


def _absent(names: Collection[str], pattern: str) -> list[str]:
    """What is missing from series like train-00003-of-00008, unless the pattern leaves it out."""
    series: dict[tuple[str, int, str, int], set[int]] = {}
    for found in filter(None, map(_ONE_OF.fullmatch, names)):
        key = found[1], len(found[2]), found[3] + (found[5] or ""), int(found[4])
        series.setdefault(key, set()).add(int(found[2]))
    absent = []
    for (head, width, tail, count), numbers in series.items():
        if len(numbers) < count <= _MOST_NUMBERED:
            first = int(count in numbers)
            lacking = sorted(set(range(first, first + count)) - numbers)
            absent += [f"{head}{number:0{width}}{tail}" for number in lacking]
    last = pattern.rpartition("/")[2]
    return sorted(name for name in absent if fnmatch.fnmatch(name.rpartition("/")[2], last))


def first_mismatch(lists: Sequence[Sequence[str]]) -> int | None:
    """The first place at which equally long lists of paths have different running numbers."""
    numbers = [own for own in map(_running_numbers, lists) if own]
    places = enumerate(zip(*numbers, strict=True))
    return next((place for place, own in places if len(set(own)) > 1), None)


def _running_numbers(paths: Sequence[str]) -> list[tuple[int, ...]]:
    """Each path's numbers, without those that all of them have, such as the 224 of img224_7."""
    bare = (_HASH.sub("", path.partition("?")[0]) for path in paths)
    columns = zip(*(map(int, re.findall("[0-9]+", path)) for path in bare), strict=False)
    return list(zip(*(column for column in columns if len(set(column)) > 1), strict=True))
