"""Reads fields from what a user holds in memory: arrays, lists, tables and open stores."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sized
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from shardloader.columns.column import (
    Column,
    DenseColumn,
    FieldType,
    Ints,
    ObjectColumn,
    as_column,
)
from shardloader.columns.dtypes import as_array
from shardloader.errors import ConfigError, DataError, RefusedError
from shardloader.formats.info import ReadOptions
from shardloader.formats.numpy.reader import converted, string_column
from shardloader.formats.reader import overlaps, slices_of
from shardloader.formats.write.flat import flatten

if TYPE_CHECKING:
    from shardloader.formats.stores.packing import Packing
    from shardloader.formats.stores.store import Store


class Holder(ABC):
    """One field or more, as the user holds them."""

    rows: int
    nbytes: int
    schema: Mapping[str, FieldType]

    @abstractmethod
    def take(self, ranges: Ints, options: ReadOptions) -> dict[str, Column]:
        """The `fields` of the options, which are all among its own."""

    @property
    def hashed(self) -> "Holder":
        """The form of it that checksums cover."""
        return self


class OneField(Holder):
    """A column, or anything that gives a NumPy array when it is sliced."""

    def __init__(self, name: str, values: Any) -> None:
        self._name, self.values, self.rows = name, values, rows_of(values)
        self.schema = {name: self._column(0, 0).type}
        sized = isinstance(values, Column | np.ndarray)
        self.nbytes = values.nbytes if sized else self._column(0, 1).nbytes * self.rows

    def take(self, ranges: Ints, options: ReadOptions) -> dict[str, Column]:
        column = self._taken(ranges, options.fill.get(self._name))
        if wanted := (options.types or {}).get(self._name):
            column = converted(self._name, column, wanted, options.bad_rows, int(ranges[0, 0]))
        return {self._name: column}

    def _taken(self, ranges: Ints, fill: Any) -> Column:
        if isinstance(self.values, np.ndarray) and len(ranges) > 1:
            return self._of(slices_of(self.values, ranges))
        return flatten([self._column(start, stop) for start, stop in ranges.tolist()])

    def _column(self, start: int, stop: int) -> Column:
        if isinstance(self.values, Column):
            return self.values.slice(start, stop)
        return self._of(as_array(self.values[start:stop]))

    def _of(self, rows: NDArray[Any]) -> Column:
        return string_column(self._name, rows) if rows.dtype.kind in "US" else DenseColumn(rows)


class OpenArray(OneField):
    """An open array of HDF5 or Zarr."""

    _packing: "Packing | None" = None

    def __init__(self, name: str, store: "Store") -> None:
        from shardloader.formats.stores.array import StoreArray

        self.layout, self._name = store.layouts["data"], name
        if self.layout.refusal:
            raise RefusedError(f"field {name!r} {self.layout.refusal}")
        self._open, self.rows = partial(StoreArray, store, name, self.layout), self.layout.shape[0]
        self.schema = {name: self._taken(np.zeros((1, 2), np.int64), None).type}
        self.nbytes = self.rows * self.layout.row_bytes
        if self.rows and self.layout.dtype.kind in "USOT":
            self.nbytes = self.rows * self._taken(np.array([[0, 1]]), self.layout.fill_value).nbytes
        self._packing = self.layout.unapplied

    def _taken(self, ranges: Ints, fill: Any) -> Column:
        array = self._open(fill)
        rows = array.take(ranges)
        if self._packing and self._packing.changes(rows):
            raise RefusedError(
                f"field {self._name!r} is packed, or has values that are marked as missing. Give "
                "the path of its store to have them decoded, or array[:] for the stored numbers"
            )
        return array.column(rows)

    @property
    def hashed(self) -> Holder:
        stored = copy(self)
        stored._packing = None
        return stored


class _OnceListed(Holder):
    """A sparse or complex Series, read as `dense`. Up to release 0.2.0 it was a list of its values,
    so checkpoints have the size and checksum of that list, and an old pickle asks for its type."""

    def __init__(self, name: str, series: Any, dense: Any) -> None:
        self._list = OneField(name, _listed(series))
        (self._dense,) = _field(name, dense)
        self.rows, self.nbytes, self.schema = len(series), self._list.nbytes, self._dense.schema

    def take(self, ranges: Ints, options: ReadOptions) -> dict[str, Column]:
        if options.types == self._list.schema:
            return self._list.take(ranges, replace(options, types={}))
        return self._dense.take(ranges, options)

    @property
    def hashed(self) -> Holder:
        return self._list


class _ArrowTable(Holder):
    """`order` has the table's row for each of ours, as a Hugging Face dataset keeps it."""

    def __init__(self, table: Any, order: Any = None) -> None:
        from shardloader.formats.arrow.types import fields_of

        self._schema, self._order = table.schema, order
        self.schema = {name: field.type for name, field in fields_of(table.schema).items()}
        self._batches = [batch for batch in table.to_batches() if batch.num_rows]
        self._ends = np.cumsum([0, *(batch.num_rows for batch in self._batches)])
        self.rows = table.num_rows if order is None else len(order)
        try:
            nbytes = table.nbytes
        except TypeError:  # Before version 24, pyarrow cannot measure the strings of polars.
            nbytes = table.get_total_buffer_size()
        self.nbytes = nbytes * self.rows // max(table.num_rows, 1)

    def take(self, ranges: Ints, options: ReadOptions) -> dict[str, Column]:
        from shardloader.formats.arrow.columns import column_of, combined
        from shardloader.formats.arrow.types import choose_fields

        fields = choose_fields(self._schema, options)
        table = self._rows(list({field.path[0] for field in fields.values()}), ranges)
        table, start = combined(table) if len(ranges) > 1 else table, int(ranges[0, 0])
        return {name: column_of(table, name, own, options, start) for name, own in fields.items()}

    def _rows(self, names: list[str], ranges: Ints) -> Any:
        import pyarrow as pa

        if self._order is None:
            ends = self._ends.tolist()
            parts = (part for own in ranges.tolist() for part in overlaps(ends, *own))
            return pa.Table.from_batches(
                [self._batches[at].select(names).slice(skip, count) for at, skip, count in parts]
            )
        # Table.take would first join all record batches, which may be far larger than memory.
        rising = np.argsort(rows := slices_of(self._order, ranges), kind="stable")
        rows = rows[rising]
        cuts = rows.searchsorted(self._ends)
        taken = pa.Table.from_batches(
            self._batches[at].select(names).take(rows[cuts[at] : cuts[at + 1]] - self._ends[at])
            for at in np.flatnonzero(np.diff(cuts))
        )
        return taken.take(np.argsort(rising))


def instance_of(value: Any, name: str) -> bool:
    """`isinstance`, for the class of a library that need not be installed."""
    module, _, kind = name.rpartition(".")
    return isinstance(value, getattr(sys.modules.get(module), kind, ()))


def is_table(data: Any) -> bool:
    """Whether it has columns. Series and Arrow arrays have none, though they offer a stream."""
    if instance_of(data, "pandas.DataFrame") or instance_of(data, "datasets.Dataset"):
        return True
    return hasattr(data, "__arrow_c_stream__") and not is_array(data)


def is_group(data: Any) -> bool:
    return instance_of(data, "h5py.Group") or instance_of(data, "zarr.Group")


def _store_of(data: Any) -> "Store | None":
    if not (instance_of(data, "h5py.Dataset") or instance_of(data, "zarr.Array")):
        return None
    from shardloader.formats.stores.opened import store_of

    return store_of(data)


def is_array(data: Any) -> bool:
    typed = hasattr(data, "dtype") or hasattr(data, "type")
    return typed and (hasattr(data, "__array__") or _is_sparse(data)) and rows_of(data) is not None


def _is_sparse(data: Any) -> bool:
    return instance_of(data, "scipy.sparse.spmatrix") or instance_of(data, "scipy.sparse.sparray")


def rows_of(values: Any) -> Any:
    """The length, or None if there is none. A Zarr array has only a shape."""
    if (shape := getattr(values, "shape", None)) is not None:
        return shape[0] if len(shape) else None
    return len(values) if isinstance(values, Sized) else None


def holders_of(data: Any) -> Iterator[Holder]:
    if instance_of(data, "datasets.Dataset"):
        shown = data.format["columns"]
        table = data.data.table
        if shown and not data.format["output_all_columns"]:
            table = table.select(shown)
        order = data._indices  # of select, filter and shuffle; it has no public name
        order = None if order is None else order.column(0).to_numpy().astype(np.int64)
        yield _ArrowTable(table, order)
    elif instance_of(data, "pandas.DataFrame"):
        for level, name in enumerate(data.index.names):
            if name is not None and name not in data.columns:
                yield from _field(str(name), data.index.get_level_values(level).to_series())
        for name, series in data.items():
            yield from _field(str(name), series)
    elif instance_of(data, "polars.DataFrame") and any(map(_lacks_arrow_type, data.dtypes)):
        yield from holders_of(data.to_dict())
    elif is_table(data):
        import pyarrow as pa

        yield _ArrowTable(pa.table(data))
    elif is_group(data):
        from shardloader.formats.stores.opened import arrays_of

        yield from holders_of(arrays_of(data))
    elif isinstance(data, Mapping):
        for name, values in data.items():
            if not isinstance(name, str):
                raise ConfigError(f"the names of fields must be strings, not {name!r}")
            yield from _field(name, values)
    elif isinstance(data, np.ndarray) and data.dtype.names:
        yield from holders_of({name: data[name] for name in data.dtype.names})
    else:
        yield from _field("data", data)


def _field(name: str, values: Any) -> Iterator[Holder]:
    if is_group(values):
        from shardloader.formats.stores.opened import arrays_of

        values = arrays_of(values)
    if isinstance(values, Mapping):
        yield from holders_of({f"{name}.{inner}": own for inner, own in values.items()})
        return
    if isinstance(values, str | bytes | set | frozenset) or rows_of(values) is None:
        raise ConfigError(
            f"field {name!r} must be an array or a list with a value for each row, not "
            f"{values!r:.60}; a dict of paired files has nothing but paths"
        )
    if instance_of(getattr(values, "dtype", None), "pandas.api.extensions.ExtensionDtype"):
        values = sys.modules["pandas"].Series(values)  # it may be an Index, or a Series' array
    if instance_of(values, "polars.Series") and _lacks_arrow_type(values.dtype):
        values = values.to_list()
    if isinstance(values, np.ndarray) and values.dtype.names:
        yield from holders_of({f"{name}.{inner}": values[inner] for inner in values.dtype.names})
    elif np.ma.is_masked(values) and values.ndim > 1:
        raise DataError(f"field {name!r} has masked values; replace them with its filled()")
    elif instance_of(getattr(values, "dtype", None), "pandas.SparseDtype"):
        yield _OnceListed(name, values, values.sparse.to_dense())
    elif instance_of(values, "pandas.Series") and values.dtype.kind == "c":
        yield _OnceListed(name, values, values.to_numpy())
    elif _is_sparse(values):
        yield OneField(name, _listed(values.tocsr()))
    elif instance_of(values, "pandas.Series") or np.ma.is_masked(values):
        # pyarrow takes a Series' NaN for a null, as it does when pandas writes Parquet.
        yield _through_arrow(name, values) or OneField(name, _listed(values))
    elif hasattr(values, "__arrow_c_stream__") or hasattr(values, "__arrow_c_array__"):
        import pyarrow as pa

        chunked = hasattr(values, "__arrow_c_stream__")
        yield _ArrowTable(pa.table({name: (pa.chunked_array if chunked else pa.array)(values)}))
    elif instance_of(values, "torch.Tensor"):
        yield OneField(name, as_array(values.detach().cpu()))
    elif store := _store_of(values):
        yield OpenArray(name, store)
    elif is_array(values) and not np.dtype(values.dtype).hasobject:
        yield OneField(name, values)
    else:
        column = _listed(values)
        mixed = isinstance(column, ObjectColumn) and _through_arrow(name, column.items)
        yield mixed or OneField(name, column)


def _lacks_arrow_type(dtype: Any) -> bool:
    """For a type of polars, which would export objects as their addresses."""
    inner = [field.dtype for field in getattr(dtype, "fields", ())]
    inner += [dtype.inner] if hasattr(dtype, "inner") else []
    return str(dtype) in ("Object", "Int128", "UInt128") or any(map(_lacks_arrow_type, inner))


def _listed(values: Any) -> Column:
    arrays = np.ndarray, getattr(sys.modules.get("torch"), "Tensor", np.ndarray)
    return as_column([as_array(v) if isinstance(v, arrays) else v for v in values])


def _through_arrow(name: str, values: Any) -> Holder | None:
    """The values as an Arrow table, or None if Arrow has no type for them."""
    import pyarrow as pa

    from shardloader.formats.arrow.types import loses_time

    with suppress(pa.ArrowException, TypeError, ValueError, OverflowError):
        array, typed = pa.array(values), str(getattr(values, "dtype", "object")) != "object"
        if typed or not loses_time(values, array.type):
            return _ArrowTable(pa.table({name: array}))
    return None
