"""Where a tar's members are, and which of them make a row."""

import os
import re
import tarfile
import zlib
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import IO, Any, NamedTuple

import numpy as np

from shardloader.columns.column import FieldType, Ints, TextColumn
from shardloader.errors import ConfigError, DataError
from shardloader.formats.manifest import dump_schema, load_schema
from shardloader.formats.numpy.stored_array import read_header
from shardloader.formats.storage.content import SMALL_BYTES, Content, ContentFile, damaged
from shardloader.formats.storage.saved_arrays import damaged_index, read_arrays, write_arrays

KEY = "__key__"
MAX_EXTENSIONS = 1000
#: The columns of `TarIndex.members`. `CHECK` is the CRC of the header in front of the data.
ROW, FIELD, OFFSET, SIZE, CHECK = range(5)

_TYPES = {
    "cls": FieldType("dense", np.dtype(np.int64)),
    "txt": FieldType("text"),
    "json": FieldType("object"),
}
_BYTES, _OBJECT = FieldType("binary"), FieldType("object")
# Hidden files, such as those that macOS adds, and WebDataset's own metadata.
_PASSED_OVER = re.compile(r"(^|/)(\.[^/]*$|__MACOSX/)|^__[^/]*__(/|$)")
_HIDDEN = re.compile(r"(^|/)\.(?!\.?/)")
_NO_TEXT, _MOST_NOTES = re.compile(rb"[\0-\6]"), 10
# GNU tar's volume label, and its listing of a folder for incremental backups.
_NO_FILES = (b"V", b"D")


class _File(NamedTuple):
    name: str
    key: str
    extension: str
    offset: int
    size: int
    check: int  # the CRC of its header


@dataclass(frozen=True)
class TarIndex:
    keys: TextColumn
    members: Ints  # ordered by row
    fields: dict[str, FieldType]  # by extension, in the order of their numbers
    size: int  # of the plain tar
    unread: str | None
    valueless: list[str]  # the extensions of which no member can be parsed

    def write(self, file: IO[bytes]) -> None:
        header = {"fields": dump_schema(self.fields), "size": self.size, "unread": self.unread}
        header["valueless"] = self.valueless
        arrays = {"keys": self.keys.utf8, "offsets": self.keys.offsets, "members": self.members}
        write_arrays(file, header, arrays)

    @classmethod
    def read(cls, path: str, source: str | bytes) -> "TarIndex":
        header, (keys, offsets, members) = read_arrays(path, source, ["keys", "offsets", "members"])
        try:
            table = members.astype(np.int64, casting="safe").reshape(-1, CHECK + 1)
            fields = load_schema(header["fields"])
            rest = header["size"], header["unread"], header.get("valueless", [])
            return cls(TextColumn(keys, offsets), table, fields, *rest)
        except (KeyError, TypeError, ValueError) as error:
            raise damaged_index(path, error) from None


def scan(content: Content, hidden_folders: bool = False) -> TarIndex:
    """The members of one key make a row even where they are apart, as `tar` leaves them unless it
    is told to sort. A key that comes again with an extension that it already has is a new row."""
    keys: list[str] = []
    table: list[tuple[int, ...]] = []
    latest: dict[str, tuple[int, set[str]]] = {}
    types: dict[str, set[FieldType | None]] = {}
    numbers: dict[str, int] = {}
    files = [file for file in _files(content) if not _PASSED_OVER.search(file.name)]
    files = files if hidden_folders else _outside_hidden_folders(files)
    for key, group in groupby((file for file in files if file.extension), attrgetter("key")):
        run = list(group)
        if key not in latest or any(file.extension in latest[key][1] for file in run):
            latest[key] = len(keys), set()
            keys.append(key)
        row, has = latest[key]
        for name, _, extension, offset, size, check in run:
            if extension in has:
                raise DataError(f"it has the member {name!r} twice; write the tar again")
            has.add(extension)
            types.setdefault(extension, set()).add(_type_of(content, name, offset, size))
            number = numbers.setdefault(extension, len(numbers))
            if number >= MAX_EXTENSIONS or extension == KEY:
                raise DataError(
                    f"with {name!r} it has an extension called {KEY}, or more than "
                    f"{MAX_EXTENSIONS:,}; a key ends at its first dot, so rename the members"
                )
            table.append((row, number, offset, size, check))
    members = np.array(table, np.int64).reshape(-1, CHECK + 1)
    members = members[np.argsort(members[:, ROW], kind="stable")]
    known = {extension: list(filter(None, own)) for extension, own in types.items()}
    fields = {extension: own[0] if len(own) == 1 else _OBJECT for extension, own in known.items()}
    unread = _unread(content, [file for file in files if not file.extension], latest)
    valueless = [extension for extension, own in known.items() if not own]
    return TarIndex(TextColumn.of(keys), members, fields, content.size, unread, valueless)


def _outside_hidden_folders(files: list[_File]) -> list[_File]:
    """A folder that holds all members is only where they were when the tar was made."""
    names = [file.name for file in files]
    common = os.path.commonprefix(names).rfind("/") + 1  # noqa: RUF071  (commonpath drops "./")
    return [
        file
        for file in files
        if not (
            _HIDDEN.search(file.name[common:]) or _PASSED_OVER.match(file.name.removeprefix("./"))
        )
    ]


def _unread(content: Content, bare: list[_File], keys: Container[str]) -> str | None:
    """What to say of members with no extension, unless they are a few texts such as a README."""
    for name, key, _, offset, size, _ in bare:
        start = content.read(offset, min(size, tarfile.BLOCKSIZE), name)
        if len(bare) > _MOST_NOTES or key in keys or _NO_TEXT.search(start):
            return (
                f"{name!r} looks like data, but a member with no extension belongs to no field; "
                "give each one an extension"
            )
    return None


def type_of_field(name: str, schema: Mapping[str, FieldType]) -> FieldType | None:
    """A field's name is an extension, or several as in "jpg;png". None if `schema` has none."""
    if name not in schema and is_raw(name):
        return _BYTES if extensions_of(name, schema) else None
    found = {schema[each] for each in extensions_of(name, schema)}
    if len(found) > 1:
        kinds = " and ".join(sorted(map(str, found)))
        raise ConfigError(f"the members {name!r} are {kinds}; make them separate fields")
    return found.pop() if found else None


def is_raw(name: str) -> bool:
    """The field "npy.bytes" has the members "npy" as they are stored, for `sl.Array`."""
    return name.lower().endswith("npy.bytes")


def extensions_of(name: str, stored: Container[str]) -> list[str]:
    if name not in stored and is_raw(name):
        name = name.rpartition(".")[0]
    return [name] if name in stored else [each for each in name.split(";") if each in stored]


def stands_in(other: str, name: str) -> bool:
    """Whether the extension `other` is the field `name` in another format, as png is for jpg."""
    from shardloader.formats.decodable import DECODABLE

    own, theirs = (each.rpartition(".") for each in (name.partition(";")[0], other))
    return own[0] == theirs[0] and DECODABLE.get(own[2], "") == DECODABLE.get(theirs[2])


def format_of(name: str) -> str:
    """The last extension of a member or a field, which says how it is parsed."""
    return name.rpartition(".")[2].lower()


def _type_of(content: Content, name: str, offset: int, size: int) -> FieldType | None:
    if format_of(name) != "npy":
        return _TYPES.get(format_of(name), _BYTES)
    try:
        header = read_header(lambda count: content.read(offset, min(count, size), name), name)
    except (DataError, IndexError):
        return None  # The error comes when its row is read, if the field is chosen at all.
    if header.dtype.kind not in "biufc":
        return _OBJECT
    kind: Any = "ragged" if header.shape else "dense"
    return FieldType(kind, header.dtype.newbyteorder("="), header.shape[1:])


def _files(content: Content) -> Iterator[_File]:
    places: dict[str, tuple[int, int, int]] = {}
    for member in _members(content):
        name, offset = member.name, member.offset_data
        if member.isreg() and not member.issparse():
            content.require(offset, member.size, f"the member {name!r}")
            header = content.read(offset - tarfile.BLOCKSIZE, tarfile.BLOCKSIZE, "a header")
            if header[257:265] == tarfile.GNU_MAGIC and header[345]:
                # An incremental archive has times here, which tarfile takes for a folder.
                name = name.removeprefix(header[345:500].partition(b"\0")[0].decode("latin1") + "/")
            places[name] = offset, member.size, zlib.crc32(header)
        elif member.islnk() and member.linkname in places:
            places[name] = places[member.linkname]
        elif member.isdir() or member.type in _NO_FILES:
            continue
        else:
            raise DataError(
                f"the member {name!r} is a link, a device or sparse, and has no data to read; "
                "write the tar again with `tar --dereference`, and without `--sparse`"
            )
        folder, slash, base = name.rpartition("/")
        stem, _, extension = base.partition(".")
        yield _File(name, folder + slash + stem, extension.lower(), *places[name])


def _members(content: Content) -> Iterator[tarfile.TarInfo]:
    """`tarfile` ends in silence at a damaged header, and after the first of several joined tars,
    so this looks at what follows the place where it ends."""
    file, start = ContentFile(content), 0
    while (start := _after_zeros(content, start)) < content.size:
        file.seek(start)
        try:
            with tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as archive:
                while member := archive.next():
                    yield member
                    start = archive.offset
                    archive.members.clear()  # type: ignore[attr-defined]
        except (tarfile.TarError, OSError, RecursionError) as error:
            cause = f"the tar is damaged or cut short after byte {start:,} ({error})"
            raise damaged(cause) from error
        if any(content.read(start, tarfile.BLOCKSIZE, "the end of the tar")):
            raise damaged(f"the tar has a damaged header at byte {start:,}")


def _after_zeros(content: Content, start: int) -> int:
    """The first block from `start` on that is not all zeros."""
    while start < content.size:
        chunk = content.read(start, min(SMALL_BYTES, content.size - start), "the tar")
        if rest := chunk.lstrip(b"\0"):
            return start + (len(chunk) - len(rest)) // tarfile.BLOCKSIZE * tarfile.BLOCKSIZE
        start += len(chunk)
    return start
