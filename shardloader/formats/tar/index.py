"""Where a tar's members are, and which of them make a row."""

import re
import tarfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from shardloader.columns.column import FieldType, Ints, TextColumn
from shardloader.errors import DataError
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


@dataclass(frozen=True)
class TarIndex:
    keys: TextColumn
    members: Ints  # ordered by row
    fields: dict[str, FieldType]  # by extension, in the order of their numbers
    size: int  # of the plain tar
    unread: str | None

    def write(self, file: IO[bytes]) -> None:
        header = {"fields": dump_schema(self.fields), "size": self.size, "unread": self.unread}
        arrays = {"keys": self.keys.utf8, "offsets": self.keys.offsets, "members": self.members}
        write_arrays(file, header, arrays)

    @classmethod
    def read(cls, path: str, source: str | bytes) -> "TarIndex":
        header, (keys, offsets, members) = read_arrays(path, source, ["keys", "offsets", "members"])
        try:
            table = members.astype(np.int64, casting="safe").reshape(-1, CHECK + 1)
            fields = load_schema(header["fields"])
            return cls(TextColumn(keys, offsets), table, fields, header["size"], header["unread"])
        except (KeyError, TypeError, ValueError) as error:
            raise damaged_index(path, error) from None


def scan(content: Content) -> TarIndex:
    """The members of one key make a row even where they are apart, as `tar` leaves them unless it
    is told to sort. A key that comes again with an extension that it already has is a new row."""
    keys: list[str] = []
    table: list[tuple[int, ...]] = []
    latest: dict[str, tuple[int, set[str]]] = {}
    fields: dict[str, FieldType] = {}
    numbers: dict[str, int] = {}
    unread = None
    for name, offset, size, check in _files(content):
        folder, slash, base = name.rpartition("/")
        stem, _, extension = base.partition(".")
        if _PASSED_OVER.search(name):
            continue
        if not extension:
            unread = unread or f"members with no extension, such as {name!r}, are not read"
            continue
        key, extension = folder + slash + stem, extension.lower()
        if key not in latest or extension in latest[key][1]:
            if table and keys[table[-1][ROW]] == key:
                raise DataError(f"it has the member {name!r} twice; write the tar again")
            latest[key] = len(keys), set()
            keys.append(key)
        latest[key][1].add(extension)
        found = _type_of(content, name, offset, size)
        fields[extension] = found if fields.get(extension, found) == found else _OBJECT
        number = numbers.setdefault(extension, len(numbers))
        if number >= MAX_EXTENSIONS or extension == KEY:
            raise DataError(
                f"with {name!r} it has an extension called {KEY}, or more than "
                f"{MAX_EXTENSIONS:,}; a key ends at its first dot, so rename the members"
            )
        table.append((latest[key][0], number, offset, size, check))
    members = np.array(table, np.int64).reshape(-1, CHECK + 1)
    members = members[np.argsort(members[:, ROW], kind="stable")]
    return TarIndex(TextColumn.of(keys), members, fields, content.size, unread)


def format_of(name: str) -> str:
    """The last extension of a member or a field, which says how it is parsed."""
    return name.rpartition(".")[2].lower()


def _type_of(content: Content, name: str, offset: int, size: int) -> FieldType:
    if format_of(name) != "npy":
        return _TYPES.get(format_of(name), _BYTES)
    try:
        header = read_header(lambda count: content.read(offset, min(count, size), name), name)
    except (DataError, IndexError):
        return _OBJECT  # The error comes when its row is read, if the field is chosen at all.
    if header.dtype.kind not in "biufc":
        return _OBJECT
    kind: Any = "ragged" if header.shape else "dense"
    return FieldType(kind, header.dtype.newbyteorder("="), header.shape[1:])


def _files(content: Content) -> Iterator[tuple[str, int, int, int]]:
    """The name, offset, size and header CRC of each file."""
    places: dict[str, tuple[int, int, int]] = {}
    for member in _members(content):
        name, offset = member.name, member.offset_data
        if member.isreg() and not member.issparse():
            content.require(offset, member.size, f"the member {name!r}")
            header = content.read(offset - tarfile.BLOCKSIZE, tarfile.BLOCKSIZE, "a header")
            places[name] = offset, member.size, zlib.crc32(header)
        elif member.islnk() and member.linkname in places:
            places[name] = places[member.linkname]
        elif member.isdir():
            continue
        else:
            raise DataError(
                f"the member {name!r} is a link, a device or sparse, and has no data to read; "
                "write the tar again with `tar --dereference`, and without `--sparse`"
            )
        yield name, *places[name]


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
