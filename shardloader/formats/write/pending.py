"""The rows that a ShardWriter holds until it has a shard's worth, and the rules for their types."""

import array as stdlib_array
import math
from contextlib import suppress
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardloader.arguments import Ints
from shardloader.columns.column import Column, DenseColumn, RaggedColumn, TextColumn, offsets_of
from shardloader.columns.dtypes import as_array, cast, is_numeric, join_alike, unrounded
from shardloader.errors import DataError
from shardloader.formats.numpy.stored_array import MAX_DIMENSIONS, check_dimensions
from shardloader.formats.write.npz import bytes_of

_OFFSET_BYTES = 8
_NUMERIC = {"dense", "ragged"}
# The type of Python number that each dtype holds as it is, and its code in the module `array`.
_PYTHON_NUMBERS: dict[object, tuple[type, str]] = {
    np.dtype(np.int64): (int, "q"),
    np.dtype(np.float64): (float, "d"),
}


class Piece(NamedTuple):
    """Some rows of one field. A column would do, but costs too much to make for every row."""

    kind: str
    values: NDArray[Any]
    offsets: Ints | None = None
    typed: bool = True
    """False for Python's own numbers, whose dtype is only NumPy's guess."""
    owned: bool = False
    """Whether `values` can be kept without a copy. A caller may reuse its own buffer."""

    @property
    def rows(self) -> int:
        return len(self.values) if self.offsets is None else len(self.offsets) - 1

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + (0 if self.offsets is None else self.rows * _OFFSET_BYTES)

    def byte_offsets(self) -> Ints:
        """The bytes before each row, and after the last."""
        item_bytes = math.prod(self.values.shape[1:]) * self.values.itemsize
        rows = np.arange(self.rows + 1, dtype=np.int64)
        if self.offsets is None:
            return rows * item_bytes
        return self.offsets * item_bytes + rows * _OFFSET_BYTES

    def slice(self, start: int, stop: int) -> "Piece":
        if self.offsets is None:
            return self._replace(values=self.values[start:stop])
        offsets = self.offsets[start : stop + 1]
        values = self.values[offsets[0] : offsets[-1]]
        return self._replace(values=values, offsets=offsets - offsets[0])


class Pending:
    """One field's rows. Its dtype may still widen until the first shard is written."""

    def __init__(self, name: str, first: Piece, ragged: bool) -> None:
        self._name, self._ragged = name, ragged
        self._kind = first.kind
        self._like = first._replace(values=first.values[:0].copy())
        self._known = not _is_empty_list(first)
        self._settled = False
        self._parts: list[bytes | memoryview] = []
        self._items, self._lengths = 0, stdlib_array.array("q")

    def as_bytes(self, value: Any) -> tuple[bytes, int] | None:
        """A row's bytes and its number of items, if it has exactly the type of the earlier rows.

        Such a row needs none of the work of `conform`, which costs several times as much.
        """
        kind, given, like = self._kind, type(value), self._like.values
        if given is str and kind == "text":
            data = value.encode("utf-8", "surrogatepass")
            return data, len(data)
        if given is bytes and kind == "binary":
            return value, len(value)
        if not self._known or kind != ("ragged" if self._ragged or given is list else "dense"):
            return None
        if given is np.ndarray or isinstance(value, np.generic):
            shape = (1, *value.shape) if kind == "dense" else value.shape
            if shape and shape[1:] == like.shape[1:] and value.dtype == like.dtype:
                return value.tobytes(), shape[0]
        elif like.ndim == 1 and (given is list or kind == "dense"):
            items = value if given is list else [value]
            number, code = _PYTHON_NUMBERS.get(like.dtype, (None, ""))
            if set(map(type, items)) == {number}:
                with suppress(OverflowError):
                    return stdlib_array.array(code, items).tobytes(), len(items)
        return None

    def add_bytes(self, row: Any) -> int:
        """Add what `as_bytes` gave. Returns the bytes that the row takes in a shard."""
        data, items = row
        self._parts.append(data)
        self._items += items
        if self._kind == "dense":
            return len(data)
        self._lengths.append(items)
        return len(data) + _OFFSET_BYTES

    def conform(self, row: int, piece: Piece) -> Piece:
        """The piece in the dtype that the field will have once it is added."""
        like, values = self._like.values, piece.values
        if piece.kind != self._kind:
            hint = _ragged_hint(self._name) if {piece.kind, self._kind} == _NUMERIC else ""
            raise _bad(self._name, row, f"is {piece.kind}, and earlier rows are {self._kind}{hint}")
        if _is_empty_list(piece):
            return piece._replace(values=like)
        if not self._known:
            return piece
        # An empty array often has a dtype that nobody chose, as `np.array([])` has.
        if not len(values) and values.shape[1:] in ((), like.shape[1:]):
            return piece._replace(values=like)
        if not (self._items or self._settled) and piece.typed and like.ndim == 1:
            return piece
        if values.shape[1:] != like.shape[1:]:
            now, before = values.shape[1:], like.shape[1:]
            if self._kind == "dense":
                cause = f"has shape {now}, and earlier rows {before}{_ragged_hint(self._name)}"
            else:
                cause = f"has items of shape {now}, and earlier rows {before}"
            raise _bad(self._name, row, cause)
        if values.dtype == like.dtype:
            return piece
        dtype = like.dtype
        if (values.dtype.kind in "mM" or dtype.kind in "mM") and values.dtype.kind != dtype.kind:
            raise _bad(self._name, row, f"is {values.dtype}, and earlier rows are {dtype}")
        if not self._settled and (piece.typed or not self._like.typed):
            wider = np.result_type(dtype, values.dtype)
            # int64 and uint64 only meet in a float, which holds neither.
            if wider.kind in (dtype.kind, values.dtype.kind) or wider.kind == "i":
                dtype = wider
        try:
            if dtype != like.dtype and like.dtype.kind + dtype.kind not in ("ii", "uu", "ff"):
                cast(self._values(), dtype, self._name)  # such as an integer that is no float
        except DataError as error:
            raise DataError(f"row {row:,} is {values.dtype}, but in earlier rows {error}") from None
        try:
            narrowed = cast(values, dtype, self._name)
            if piece.typed and dtype.kind in "fc" and (lost := np.abs(narrowed - values) > 0).any():
                raise DataError(f"field {self._name!r} holds {values[lost][0]}, which would round")
            return piece._replace(values=narrowed)
        except DataError as error:
            raise DataError(
                f"row {row:,}: {error} (earlier rows made the field {dtype}; "
                "give it a wider dtype from the first row on)"
            ) from None

    def add(self, piece: Piece) -> None:
        if not _is_empty_list(piece):
            if not self._known or piece.values.dtype != self._like.values.dtype:
                earlier = self._values().astype(piece.values.dtype)
                self._parts = [bytes_of(earlier)] if self._items else []
                self._like = piece._replace(values=piece.values[:0].copy())
                self._known = True
            self._parts.append(bytes_of(piece.values if piece.owned else piece.values.copy()))
            self._items += len(piece.values)
        if piece.offsets is not None:
            self._lengths.frombytes((piece.offsets[1:] - piece.offsets[:-1]).tobytes())

    def copy_views(self) -> None:
        """Stop sharing memory with the pieces that were added as `owned`."""
        self._parts = list(map(bytes, self._parts))

    def _values(self) -> NDArray[Any]:
        like = self._like.values
        data = self._parts[0] if len(self._parts) == 1 else b"".join(self._parts)
        return np.ndarray((self._items, *like.shape[1:]), like.dtype, data)

    def piece(self) -> Piece:
        offsets = None if self._kind == "dense" else offsets_of(np.array(self._lengths))
        return Piece(self._kind, self._values(), offsets, self._like.typed)

    def column(self) -> Column:
        _, values, offsets, *_ = self.piece()
        if offsets is None:
            return DenseColumn(values)
        if self._kind == "ragged":
            return RaggedColumn(values, offsets)
        return TextColumn(values, offsets, binary=self._kind == "binary")

    def clear(self) -> None:
        self._parts, self._items, self._lengths = [], 0, stdlib_array.array("q")
        self._known = self._settled = True


def piece_of_value(name: str, row: int, value: Any, ragged: bool) -> Piece:
    if isinstance(value, str | bytes | bytearray):
        return _piece_of_text([value if isinstance(value, str) else bytes(value)])
    listed = isinstance(value, list)
    _refuse_nulls(name, row, value)
    try:
        array = as_array(value)
    except (ValueError, Warning):
        array = np.empty(0, object)
    check_dimensions(name, array.ndim + (not (listed or ragged)))
    if not is_numeric(array.dtype):
        check_dimensions(name, _depth(value))
        raise _bad(
            name,
            row,
            f"is {value!r:.60}; a shard stores numbers, text, bytes, and regular arrays or lists "
            "of numbers",
        )
    if isinstance(value, list | tuple):
        try:
            array = unrounded(array, value, name)
        except DataError as error:
            raise DataError(f"row {row:,}: {error}") from None
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    typed = hasattr(value[0] if listed and value else value, "dtype")
    if not (listed or ragged):
        return Piece("dense", array[None], None, typed)
    if not array.ndim:
        raise _bad(name, row, "is a single number, and a ragged field needs a sequence")
    if not typed and not len(array):
        array = array.astype(np.int64)
    return Piece("ragged", array, np.array([0, len(array)]), typed)


def piece_of_batch(name: str, row: int, values: Any, ragged: bool) -> Piece:
    if isinstance(values, RaggedColumn):
        return Piece("ragged", values.values, values.offsets)
    if isinstance(values, TextColumn):
        return Piece(values.type.kind, values.utf8, values.offsets)
    if isinstance(values, DenseColumn):
        values = values.array
    _refuse_nulls(name, row, values)
    if hasattr(values, "__array__"):
        values = as_array(values)
    is_array = isinstance(values, np.ndarray)
    if isinstance(values, str | bytes | dict) or not (
        values.ndim if is_array else hasattr(values, "__len__")
    ):
        raise _bad(name, row, f"is {values!r:.60}, and write_batch needs one item for each row")
    if is_array and is_numeric(values.dtype) and not (ragged and values.ndim == 1):
        check_dimensions(name, values.ndim - ragged)
        values = values.astype(values.dtype.newbyteorder("="), copy=False)
        if not ragged:
            return Piece("dense", values)
        rows, width, *rest = values.shape
        offsets = np.arange(rows + 1, dtype=np.int64) * width
        return Piece("ragged", values.reshape(rows * width, *rest), offsets)
    if (alike := _piece_of_alike(list(values), ragged)) is not None:
        return alike._replace(owned=True)
    pending = None
    for at, value in enumerate(values, row):
        piece = piece_of_value(name, at, value, ragged)
        pending = pending or Pending(name, piece, ragged)
        pending.add(pending.conform(at, piece))
    return pending.piece() if pending else Piece("dense", np.empty(0))


def _piece_of_alike(rows: list[Any], ragged: bool) -> Piece | None:
    """Rows that all have one type, converted at once. None if they must be checked one by one."""
    if (joined := join_alike(rows, ragged)) is not None and joined.ndim < MAX_DIMENSIONS:
        return Piece("ragged", joined, _offsets(rows)) if ragged else Piece("dense", joined)
    types = set(map(type, rows))
    given = types.pop() if len(types) == 1 else object
    if given in (str, bytes):
        return _piece_of_text(rows)
    if given is list:
        items = _piece_of_alike(list(chain.from_iterable(rows)), ragged=False)
        if items is None or items.kind != "dense":
            return None
        return items._replace(kind="ragged", offsets=_offsets(rows))
    typed = given is np.ndarray or issubclass(given, np.generic)
    if not typed and given not in (int, float, bool):
        return None
    dtypes = set(map(attrgetter("dtype"), rows)) if typed else {np.dtype(given)}
    if len(dtypes) != 1 or not (is_numeric(dtype := dtypes.pop()) and dtype.isnative):
        return None
    try:
        values = np.concatenate(rows) if ragged else np.array(rows, dtype)
    except (ValueError, OverflowError):
        return None
    if values.ndim >= MAX_DIMENSIONS:
        return None
    return (
        Piece("ragged", values, _offsets(rows)) if ragged else Piece("dense", values, None, typed)
    )


def _piece_of_text(rows: list[Any]) -> Piece:
    column = TextColumn.of(rows)
    return Piece(column.type.kind, column.utf8, column.offsets)


def _offsets(rows: list[Any]) -> Ints:
    return offsets_of(np.fromiter(map(len, rows), np.int64, len(rows)))


def _depth(value: Any) -> int:
    """How deeply the first items are nested."""
    depth = 0
    while isinstance(value, list | tuple) and value and depth <= MAX_DIMENSIONS:
        depth, value = depth + 1, value[0]
    return depth


def _refuse_nulls(name: str, row: int, value: Any) -> None:
    """NumPy would make numbers of what a masked array or an Arrow array says is missing."""
    if type(value) in (np.ndarray, list, int, float):
        return
    count = getattr(value, "null_count", None)
    if hasattr(getattr(value, "dtype", None), "na_value"):  # one of pandas' own
        count = int(value.isna().sum())
    if (isinstance(count, int) and count) or np.ma.is_masked(value):
        raise _bad(name, row, "has masked or null values, which a shard cannot store; fill them")


def _is_empty_list(piece: Piece) -> bool:
    """An empty list says nothing of dtype or shape."""
    return not piece.typed and not len(piece.values)


def _ragged_hint(name: str) -> str:
    return f"; if its length varies, pass ragged=[{name!r}]"


def _bad(name: str, row: int, cause: str) -> DataError:
    return DataError(f"row {row:,}: field {name!r} {cause}")
