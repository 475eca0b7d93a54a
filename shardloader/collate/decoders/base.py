"""What `Image` and `Audio` have in common."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from shardloader.columns.allocator import LARGE_BYTES, UNPOOLED, Pool
from shardloader.columns.column import FieldType
from shardloader.errors import ConfigError, DataError, ShardloaderError, ran_out
from shardloader.execution.context import current_task
from shardloader.wording import install_hint

OR_SKIP = ', or pass on_error="skip"'


@dataclass(frozen=True)
class Decoder(ABC):
    """A field that is stored as files. Only the constructors of its subclasses are public."""

    stored_name: str | None = None

    #: The extra that installs `_libraries`.
    _extra: ClassVar[str]
    _libraries: ClassVar[tuple[str, ...]]

    def __post_init__(self) -> None:
        if not isinstance(self.stored_name, str | None):
            raise ConfigError(
                f"the stored_name of sl.{type(self).__name__} must be a string, not "
                f"{self.stored_name!r:.80}; give its settings by keyword"
            )

    @property
    @abstractmethod
    def _type(self) -> FieldType:
        """The type of a decoded row."""

    @abstractmethod
    def _decode(self, data: bytes, seed: int, out: NDArray[Any]) -> tuple[NDArray[Any], int]:
        """The file's row, and how many items were cut from its end. A dense row is written to
        `out`. `seed` decides whatever is random."""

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
    def _candidates(self) -> list[str]:
        """The stored fields that it may read, depending on which of them the source has."""
        name = self.stored_name
        return [str(name), f"{name}.bytes", f"{name}.path", *filter(None, [self._path_name])]

    def _bound(self, found: Collection[str]) -> Self:
        """If it names a Hugging Face column, a copy that names the column's member `bytes`."""
        member = f"{self.stored_name}.bytes"
        is_column = self.stored_name not in found and member in found
        return replace(self, stored_name=member) if is_column else self

    def _fills(self, found: Collection[str]) -> dict[str, Any]:
        """The stored fields that it reads, each with what replaces its nulls. A null is read as
        empty, so that it costs only its own row."""
        paths = {str(self._path_name): ""} if self._path_name in found else {}
        return {str(self.stored_name): b"", **paths}

    def _checked_type(self, name: str, schema: Mapping[str, FieldType]) -> FieldType:
        """The type of the field `name` in a batch. Its stored field must hold bytes."""
        if (stored := schema[str(self.stored_name)]).kind != "binary":
            hint = "; for files on disk, load sl.Files(...)" if stored.kind == "text" else ""
            raise ConfigError(
                f"field {name!r} is an {self._label}, which decodes the bytes of files, but "
                f"{self.stored_name!r} is {stored}{hint}"
            )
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


def batch_memory(nbytes: int, pool: Pool = UNPOOLED) -> NDArray[np.uint8]:
    """Memory for an array of a batch. A worker process sends it to the trainer without a copy, and
    may reuse it after its task. Elsewhere the pool saves the faults of fresh pages."""
    if nbytes < LARGE_BYTES:
        return np.empty(nbytes, np.uint8)
    in_arena = current_task().empty
    return in_arena(nbytes) if in_arena else pool.empty((nbytes,), np.dtype(np.uint8), nbytes)


def undecodable(fault: str, remedy: str = "replace the file") -> DataError:
    return DataError(f"{fault}; {remedy}{OR_SKIP}")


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
