"""What each kind of array store provides: where its arrays lie, and ways to read them."""

import importlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardloader.columns.column import FieldType
from shardloader.errors import ConfigError, ShardloaderError
from shardloader.formats.recent import Recent
from shardloader.formats.storage.content import Content, damaged
from shardloader.formats.stores.packing import Packing
from shardloader.wording import install_hint

Place = tuple[int, ...]
"""A chunk's number along each axis."""


@dataclass(eq=False)
class ArrayLayout:
    """One array of a store, as its metadata describe it. It outlives the open store."""

    path: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    #: Where its bytes begin in the file, if they lie there in one piece as NumPy has them.
    offset: int | None = None
    chunks: tuple[int, ...] | None = None
    #: Whether each chunk's bytes are as NumPy has them.
    raw: bool = False
    #: The field's type, if its rows are strings or arrays of their own lengths.
    variable: FieldType | None = None
    #: What stands for the values of a chunk that is not stored.
    fill_value: Any = 0
    #: What turns its stored numbers into those of `dtype`.
    packing: Packing | None = None
    #: The packing of an open array, which is not applied.
    unapplied: Packing | None = None
    #: Why it is not read.
    refusal: str | None = None
    #: What its store has learned of it, and keeps for later reads.
    notes: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def refused(cls, path: str, why: str) -> "ArrayLayout":
        return cls(path, (0,), np.dtype(np.uint8), refusal=why)

    def unpack(self, packing: Packing | None, is_open: bool) -> None:
        """Give the numbers that the stored ones stand for. The library of an open array gives the
        stored ones, so its user may mean either."""
        if packing is None or is_open:
            self.unapplied = packing
            return
        if math.isnan(packing.scale + packing.offset):
            self.refusal = "has a scale_factor or an add_offset that is not one number"
        self.packing, self.dtype, self.raw = packing, packing.dtype, False
        self.fill_value = packing(np.array([self.fill_value]))[0]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def decoded_rows(self) -> int:
        """The rows that must be decoded together, or 0 if any can be read alone."""
        return 0 if self.raw or not self.chunks else max(min(self.chunks[0], self.shape[0]), 1)


class Store(ABC):
    """An open store. A `start` and a `stop` are rows of the array, and never equal."""

    #: By the arrays' dotted names.
    layouts: Mapping[str, ArrayLayout]
    size: int = 0
    #: The file, where arrays have an `offset` in it.
    content: Content | None = None

    def decode(self, layout: ArrayLayout, start: int, stop: int) -> NDArray[Any]:
        """Rows by way of the store's library."""
        raise NotImplementedError

    def raw_chunk(self, layout: ArrayLayout, place: Place) -> NDArray[np.uint8] | None:
        """The bytes of a `raw` chunk, or None if it is not stored."""
        raise NotImplementedError

    @abstractmethod
    def absent(self, layout: ArrayLayout, start: int, stop: int) -> list[tuple[int, int, str]]:
        """The chunks of these rows that are not stored: the rows that each spans, and its name.
        It is called after they are read, and raises if the store has changed."""


def dotted(layouts: list[ArrayLayout]) -> dict[str, ArrayLayout]:
    named: dict[str, ArrayLayout] = {}
    for layout in layouts:
        name = layout.path.replace("/", ".") or "data"
        if name in named:
            both = f"is the name of both {named[name].path!r} and {layout.path!r}"
            layout = ArrayLayout.refused(layout.path, both)
        named[name] = layout
    return named


def library(module: str, feature: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise ConfigError(
            f"reading it needs the package {module}; {install_hint(feature)}"
        ) from None


@contextmanager
def library_errors(what: str) -> Iterator[None]:
    """The libraries report damage with a dozen kinds of exception."""
    try:
        yield
    except (ShardloaderError, MemoryError):
        raise
    except Exception as error:
        raise damaged(f"{what} ({str(error)[:200] or type(error).__name__})") from error


#: The layouts of stores by their versions.
known_layouts: Recent[dict[str, ArrayLayout]] = Recent(1 << 15, lambda layouts: len(layouts) + 8)
