"""What `Image` and `Audio` have in common."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

from numpy.typing import NDArray

from shardloader.columns import FieldType
from shardloader.errors import ConfigError, DataError, ShardloaderError, ran_out
from shardloader.wording import install_hint


@dataclass(frozen=True)
class Decoder(ABC):
    """Only the constructors are public."""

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
    def _path_name(self) -> str | None:
        """The stored field with the files' paths, if it reads a Hugging Face column."""
        column, _, member = str(self.stored_name).rpartition(".")
        return f"{column}.path" if column and member == "bytes" else None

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
    return DataError(f'{fault}; {remedy}, or pass on_error="skip"')


def damaged(what: str, cause: object) -> DataError:
    return undecodable(f"the {what} is damaged or cut short ({cause})")


@contextmanager
def decoding(what: str) -> Iterator[None]:
    """Turn a library's complaints into ours. On a damaged file they can be of any type."""
    try:
        yield
    except Exception as error:
        if isinstance(error, ShardloaderError | ImportError) or ran_out(error):
            raise
        raise damaged(what, str(error) or type(error).__name__) from error
