"""Takes a batch's items apart into columns, and puts a batch together in their shape."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardloader.collate.batch_memory import batch_array
from shardloader.columns.allocator import Pool
from shardloader.columns.column import (
    Column,
    DenseColumn,
    FieldType,
    ObjectColumn,
    RaggedColumn,
    as_column,
)
from shardloader.columns.dtypes import as_array, nbytes_of, stack_alike, unrounded
from shardloader.columns.layout import CASTABLE
from shardloader.errors import DataError, RefusedError
from shardloader.formats.info import some_of
from shardloader.sources.holders import instance_of

# For smaller rows, one more copy of the batch costs less than a call for each.
_LARGE_ROW_BYTES = 32 << 10

Companions = Callable[[str], Iterable[str]]
Builder = Callable[[Mapping[str, Any], Companions], Any]


class Leaves:
    """A batch's items, taken apart into fields. Nested fields have dotted names.

    `values` has each field's value in every item. `rebuild(arrays, companions)` puts a batch's
    arrays into dicts and tuples like those of an item. Only the fields that are `in_dicts` are
    joined by their companions, such as lengths.

    A list of tensors, such as two views of an image, is taken apart like a tuple, as in torch. In a
    tuple, which is never padded, a list of arrays is too. `parts_of` gives the length that such a
    field has in all rows, or 0 if it is to stay whole. Without it, the first item decides.
    `lists` has that item's list for each field that was taken apart."""

    def __init__(self, items: Sequence[Any], parts_of: Callable[[str], int] | None = None) -> None:
        self._parts_of = parts_of
        self.lists: dict[str, list[Any]] = {}
        self.values: dict[str, Sequence[Any]] = {}
        self.in_dicts: set[str] = set()
        self.in_tuples: set[str] = set()
        if isinstance(items[0], list) and not all(isinstance(v, Number) for v in items[0]):
            items = [tuple(item) if isinstance(item, list) else item for item in items]
        self.rebuild = self._take_apart(items, "")

    def _take_apart(self, values: Sequence[Any], name: str, in_tuple: bool = False) -> Builder:
        first, prefix = values[0], f"{name}." if name else ""
        if isinstance(first, Mapping):
            keys = first.keys()
            for value in values:
                if not isinstance(value, (dict, Mapping)) or value.keys() != keys:
                    raise _unlike(name, first, value)
            names = {key: f"{prefix}{key}" for key in first}
            parts = {key: self._take_apart([v[key] for v in values], names[key]) for key in first}
            self.in_dicts |= self.values.keys() & names.values()

            def as_dict(arrays: Mapping[str, Any], companions: Companions) -> dict[Any, Any]:
                batch = {}
                for key, part in parts.items():
                    batch[key] = part(arrays, companions)
                    for other in companions(names[key]) if names[key] in self.in_dicts else ():
                        batch[other.removeprefix(prefix)] = arrays[other]
                return batch

            return as_dict
        if isinstance(first, tuple) or self._is_split(name, first, in_tuple):
            kind = list if isinstance(first, list) else tuple
            for value in values:
                if not isinstance(value, kind) or len(value) != len(first):
                    raise _unlike(name, first, value)
            columns = enumerate(zip(*values, strict=True))
            members = [self._take_apart(own, f"{prefix}{place}", True) for place, own in columns]
            self.in_tuples |= self.values.keys() & {f"{prefix}{n}" for n in range(len(first))}
            make = getattr(first, "_make", kind)
            return lambda *batch: make(member(*batch) for member in members)
        if (name := name or "data") in self.values:
            raise DataError(f"two fields of the item are both called {name!r}; rename one")
        self.values[name] = values
        return lambda arrays, _: arrays[name]

    def _is_split(self, name: str, first: Any, in_tuple: bool) -> bool:
        if not isinstance(first, list):
            return False
        if first and not (_is_array(first[0]) if in_tuple else _is_tensor(first[0])):
            return False
        if not (count := self._parts_of(name) if self._parts_of else len(first)):
            return False
        if len(first) != count:  # Other rows show when the batch is tried row by row.
            raise RefusedError(
                f"field {name!r} is a list of {len(first)}, but of {count} in all items that were "
                "tried first, so its members are batched one by one; for one padded array, give it "
                "a key in the item's own dict, and name it in `fields` as sl.Field(pad=0)"
            )
        self.lists[name] = first
        return True


def _is_tensor(value: Any) -> bool:
    return instance_of(value, "torch.Tensor")


def _is_array(value: Any) -> bool:
    return (isinstance(value, np.ndarray) and value.ndim > 0) or _is_tensor(value)


def lists_arrays(values: Sequence[Any]) -> bool:
    """Whether the values are lists of arrays or tensors. All of them may be empty."""
    if type(values[0]) is not list or len(set(map(type, values))) > 1:
        return False
    return next((_is_array(value[0]) for value in values if value), True)


def column_of_lists(
    name: str, values: Sequence[Any], is_ragged: Callable[[str], bool], probed: FieldType
) -> Column:
    """`column_of`, for values that are `lists_arrays`. It has the type of the `probed` lists."""
    if probed.kind == "object":
        return ObjectColumn(values)
    if not any(values):
        nothing = np.empty((0, *probed.shape), probed.dtype)
        return RaggedColumn(nothing, np.zeros(len(values) + 1, np.int64))
    if isinstance(column := column_of(name, values, is_ragged, None), ObjectColumn):
        raise RefusedError(
            f"field {name!r} has lists that do not form one array, though all that were tried "
            f"first were {probed}; give their members one shape, or pass a collate_fn"
        )
    return column


def is_sequence(value: Any) -> bool:
    return isinstance(value, list) or getattr(value, "ndim", 0) > 0


def sequence_lengths(row: Mapping[str, Any]) -> dict[str, int]:
    return {name: len(value) for name, value in row.items() if is_sequence(value)}


def column_of(
    name: str, values: Sequence[Any], is_ragged: Callable[[str], bool], pool: Pool | None
) -> Column:
    """A field's values as a column. If they are all equally long, `is_ragged` decides its kind."""
    if all(isinstance(value, list) for value in values):
        column = as_column(values)
    elif isinstance(values[0], str | bytes):
        return as_column(values)
    elif not any(map(_is_numeric, values)):
        return ObjectColumn(values)
    else:
        column = _of_arrays(name, values, pool)
    if isinstance(column, RaggedColumn):
        lengths = column.lengths()
        if (lengths != lengths[0]).any() or not lengths[0] or is_ragged(name):
            return column
        return DenseColumn(column.values.reshape(len(column), -1, *column.values.shape[1:]))
    if isinstance(column, DenseColumn) and column.array.ndim > 1 and is_ragged(name):
        rows, length, *shape = column.array.shape
        return RaggedColumn(
            column.array.reshape(rows * length, *shape), np.arange(rows + 1) * length
        )
    return column


def _is_numeric(value: Any) -> bool:
    arrays = "__array__", "__array_interface__"  # an image of Pillow has only the second
    return isinstance(value, int | float | complex) or any(hasattr(type(value), a) for a in arrays)


def _of_arrays(name: str, values: Sequence[Any], pool: Pool | None) -> Column:
    if (whole := stack_rows(values, pool)) is not None:
        return DenseColumn(whole)
    arrays = as_arrays(values)
    if len(kinds := {array.dtype.kind in "OSU" for array in arrays}) > 1:
        odd = next(v for v, array in zip(values, arrays, strict=True) if array.dtype.kind in "OSU")
        other = "too large for 64 bits" if isinstance(odd, int) else f"{odd!r:.60}"
        raise DataError(f"field {name!r} is a number in one item and {other} in another")
    return (
        ObjectColumn(values) if kinds == {True} else stacked(name, arrays) or padded(name, arrays)
    )


def stack_rows(values: Sequence[Any], pool: Pool | None) -> NDArray[Any] | None:
    """As `stack_alike`, but large rows go straight to the memory in which their batch travels."""
    if pool is not None and nbytes_of(values[0]) >= _LARGE_ROW_BYTES:
        arrays = as_arrays(values)
        (dtype, shape), *others = {(array.dtype, array.shape) for array in arrays}
        if not others and dtype in CASTABLE:
            return np.stack(arrays, out=batch_array((len(arrays), *shape), dtype, pool))
    return stack_alike(values)


def as_arrays(values: Sequence[Any]) -> Sequence[Any]:
    if set(map(type, values)) == {np.ndarray}:
        return values
    return list(map(as_array, values))


def stacked(name: str, arrays: Sequence[Any]) -> Column | None:
    """Arrays as a column, or None unless all have one shape."""
    if len({array.shape for array in arrays}) > 1:
        return None
    return DenseColumn(unrounded(np.array(arrays, order="C"), arrays, name))


def padded(name: str, arrays: Sequence[Any]) -> Column:
    """Arrays as a ragged column."""
    shapes = sorted({array.shape for array in arrays})
    if shapes[0] and (column := as_column(arrays)).type.kind == "ragged":
        return column
    if shapes[0] and len({shape[1:] for shape in shapes}) == 1 and arrays[0].dtype.kind in "biufc":
        unrounded(np.concatenate(arrays), arrays, name)  # which says why they have no one dtype
    raise unlike_shapes(name, shapes)


def unlike_shapes(name: str, shapes: Collection[tuple[int, ...]]) -> DataError:
    """The error for arrays that are not padded. It advises only what would pad them."""
    axes = [axis for axis, sizes in enumerate(zip(*shapes, strict=False)) if len(set(sizes)) > 1]
    one = min(shapes)
    other = max(shapes, key=lambda shape: (shape[1:] != one[1:], shape))
    remedy = "only a first dimension of numbers can be padded; give them one shape"
    if len(axes) == 1 and len(set(map(len, shapes))) == 1:
        declared = "name it in `fields` as sl.Field(pad=0) to have it padded"
        moved = f"only a first dimension can be padded; move axis {axes[0]} there, and {declared}"
        remedy = f"{moved if axes[0] else declared}, or give them one shape"
    return DataError(f"field {name!r} has the shapes {one} and {other}: {remedy}")


def _unlike(name: str, first: Any, other: Any) -> DataError:
    def shown(value: Any) -> str:
        if isinstance(value, Mapping):
            return f"a dict of {some_of(value)}"
        if isinstance(value, list | tuple):
            return f"a {'list' if isinstance(value, list) else 'tuple'} of {len(value)}"
        return f"{value!r:.40}"

    what = f"field {name!r} is" if name else "an item is"
    return DataError(f"{what} {shown(first)} in one row and {shown(other)} in another")
