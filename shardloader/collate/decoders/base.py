"""What `Array`, `Image` and `Audio` have in common."""

import importlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from shardloader.arguments import copy_with
from shardloader.columns.allocator import Pool
from shardloader.columns.column import Column, FieldType
from shardloader.columns.fetched import map_requests
from shardloader.errors import ConfigError, DataError, ShardloaderError, ran_out, redacted_repr
from shardloader.execution.task import current_task, report_progress
from shardloader.ordering import derive_seed
from shardloader.wording import install_hint, or_skip

if TYPE_CHECKING:
    from shardloader.collate.decoders.crops import Crop


class RowFile(ABC):
    """A row's file, wherever it lies."""

    #: Its path, or its name in a tar, for an error.
    name: str | None = None
    #: Whether each read is a request to a server.
    remote = False
    #: Its path, if it is a local file of its own.
    local_path: str | None = None
    #: Its size in its folder's listing, if there is one.
    listed: int | None = None

    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def read(self, offset: int, count: int) -> bytes:
        """There are fewer bytes if the file ends before."""

    def whole(self) -> bytes:
        return self.read(0, self.size())


@dataclass(slots=True)
class PendingRow:
    """One row of one field, while it is decoded."""

    file: RowFile
    #: Its place among the rows that are decoded with it, and so in their column.
    place: int = 0
    #: Its number in the window, and that of its batch, which are -1 outside a batch of stored rows.
    number: int = -1
    batch: int = -1
    #: The batch's seed, the field's name and the row's place in the batch.
    origin: tuple[int, str, int] = (0, "", 0)
    #: Its values in the decoder's `_number_names`.
    numbers: Mapping[str, Any] | None = None
    #: The crop of the field that this one is like, and then its own.
    like: "Crop | None" = None
    crop: "Crop | None" = None
    #: What the last step has made of it.
    value: Any = None
    #: The items that decoding has cut from it.
    cut: int = 0
    error: DataError | None = None

    @property
    def seed(self) -> int:
        """64 bits that decide whatever is random."""
        return derive_seed(*self.origin)

    def field(self, message: str = "") -> str:
        """The field and the file, to go before a message, which may name the file already."""
        field, file = f"field {self.origin[1]!r}", self.file.name
        return field if not file or message.startswith(file) else f"{field} ({file})"


def for_each(
    rows: list[PendingRow], step: Callable[[PendingRow], None], together: bool = False
) -> None:
    """Take a step for each row that has not failed, and keep its error with it. With `together`,
    the steps of remote files run at once."""
    rows = [row for row in rows if not row.error]
    if together and len(rows) > 1 and any(row.file.remote for row in rows):
        map_requests(lambda row: for_each([row], step), rows)
        return
    reports = current_task().progress is not None
    for row in rows:
        if reports and row.batch >= 0:
            report_progress(row.batch, row.number)
        try:
            step(row)
        except DataError as error:
            row.error = error


def whole_file(file: RowFile) -> bytes:
    if not (data := file.whole()):
        raise empty_file()
    return data


@dataclass(frozen=True, repr=False)
class Decoder(ABC):
    """A field that is stored as files. Only the constructors of its subclasses are public.

    A loader has its own copy of each, in which `linked` and the first file set inner attributes.
    """

    stored_name: str | None = None
    _: KW_ONLY
    root: str | os.PathLike[str] | None = None

    #: The extra that installs `_libraries`.
    _extra: ClassVar[str] = ""
    _libraries: ClassVar[tuple[str, ...]] = ()
    #: The field that draws its crops, if that is another.
    _leader: ClassVar[str | None] = None
    _max_bytes: ClassVar[int | None] = None

    def __post_init__(self) -> None:
        if not isinstance(self.stored_name, str | None):
            raise ConfigError(
                f"the stored_name of sl.{type(self).__name__} must be a string, not "
                f"{self.stored_name!r:.80}; give its settings by keyword"
            )
        if not isinstance(self.root, str | os.PathLike | None):
            raise ConfigError(f"root must be the path or URL of a folder, not {self.root!r:.80}")
        if not isinstance(like := getattr(self, "like", None), str | None):
            raise ConfigError(f"like must be the name of another field, not {like!r:.80}")
        object.__setattr__(self, "root", None if self.root is None else os.fspath(self.root))

    __repr__ = redacted_repr

    @property
    @abstractmethod
    def _type(self) -> FieldType:
        """The type of a decoded row. That of one with `_padding` is not known beforehand."""

    @abstractmethod
    def _column(self, name: str, rows: list[PendingRow], pool: Pool | None) -> Column:
        """Decode a batch's rows. One that fails keeps its error, and a place in the column."""

    def _measure(self, rows: list[PendingRow]) -> None:
        """Make each row's value its length, from its file's header, if it `_has_lengths`. This
        also shows the files to a decoder that `_compares_rows`."""
        raise NotImplementedError

    @property
    def _has_lengths(self) -> bool:
        """Whether a recipe can go by it."""
        return False

    @property
    def _padding(self) -> tuple[Any, int] | None:
        """The pad value and the axis of lengths, if rows are padded on every axis."""
        return None

    @property
    def _label(self) -> str:
        """Its name in graphs and profiles."""
        return f"sl.{type(self).__name__}"

    @property
    def _compares_rows(self) -> bool:
        """Whether rows must agree with the first that it saw, which all workers must then see."""
        return False

    @property
    def _path_name(self) -> str | None:
        """The stored field with the files' paths, if it reads a Hugging Face column."""
        column, _, member = str(self.stored_name).rpartition(".")
        return f"{column}.path" if column and member == "bytes" else None

    @property
    def _number_names(self) -> list[str]:
        """The stored fields of numbers that it reads."""
        return []

    @property
    def _candidates(self) -> list[str]:
        """The stored fields that it may read, depending on which of them the source has."""
        name, paths = self.stored_name, filter(None, [self._path_name])
        return [str(name), f"{name}.bytes", f"{name}.path", *paths, *self._number_names]

    def _bound(self, found: Collection[str]) -> Self:
        """If it names a Hugging Face column, a copy that names the column's member `bytes`."""
        member = f"{self.stored_name}.bytes"
        is_column = self.stored_name not in found and member in found
        return copy_with(self, stored_name=member) if is_column else self

    def _fills(self, found: Collection[str]) -> dict[str, Any]:
        """The stored fields that it reads, each with what replaces its nulls, if anything does. A
        null file or path is read as empty, so that it costs only its own row."""
        paths = {str(self._path_name): ""} if self._path_name in found else {}
        empty = b"" if self.root is None or paths else ""
        return {str(self.stored_name): empty, **paths, **dict.fromkeys(self._number_names)}

    def _checked_type(self, name: str, schema: Mapping[str, FieldType]) -> FieldType:
        """The type of the field `name` in a batch. Its stored field must hold bytes or paths."""
        stored = schema[str(self.stored_name)]
        is_text = stored.kind == "text" or (stored.dtype is not None and stored.dtype.kind == "U")
        if self.root is not None and self._path_name not in schema:
            if not (is_text or stored.kind == "object"):
                raise ConfigError(
                    f"field {name!r} has a root, below which it reads paths, but "
                    f"{self.stored_name!r} is {stored}; name a field of text, or leave root out"
                )
        elif stored.kind != "binary":
            hint = "; if it holds paths, give their folder as root=, or load sl.Files(...)"
            raise ConfigError(
                f"field {name!r} is an {self._label}, which decodes the bytes of files, but "
                f"{self.stored_name!r} is {stored}{hint * is_text}"
            )
        for each in self._number_names:
            own = schema[each]
            if own.kind != "dense" or own.shape or np.dtype(own.dtype).kind not in "iuf":
                raise ConfigError(f"field {name!r} takes seconds from {each!r}, which is {own}")
        return self._type

    @classmethod
    def _check_installed(cls) -> None:
        for name in cls._libraries:
            try:
                importlib.import_module(name)
            except ModuleNotFoundError as error:
                raise ConfigError(
                    f"sl.{cls.__name__} needs {error.name}, which is not installed; "
                    f"{install_hint(cls._extra)}"
                ) from error


def undecodable(fault: str, remedy: str = "replace the file") -> DataError:
    return DataError(f"{fault}; {remedy}{or_skip()}")


def empty_file() -> DataError:
    return undecodable("the file is empty or missing")


def damaged(what: str, cause: object) -> DataError:
    return undecodable(f"the {what} is damaged or cut short ({cause})")


@contextmanager
def decoding(what: str) -> Iterator[None]:
    """Turn a library's exceptions into a DataError. On a damaged file they can be of any type."""
    try:
        yield
    except Exception as error:
        if isinstance(error, ShardloaderError | ImportError) or ran_out(error):
            raise
        raise damaged(what, str(error) or type(error).__name__) from error
