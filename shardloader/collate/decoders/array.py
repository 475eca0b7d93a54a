"""`Array`: reads, crops, casts and pads .npy files."""

from collections.abc import Collection
from dataclasses import KW_ONLY, dataclass
from functools import lru_cache
from operator import gt, sub
from typing import Any, ClassVar, Literal, Self

import numpy as np

from shardloader.arguments import copy_with, whole_number
from shardloader.collate.decoders.array_files import ArrayFile, open_arrays, read_directly
from shardloader.collate.decoders.base import Decoder, PendingRow, for_each
from shardloader.collate.decoders.crops import Crop, starts_of
from shardloader.collate.decoders.padded import PaddedColumn, Shape
from shardloader.columns.allocator import Pool
from shardloader.columns.column import Column, FieldType, RaggedColumn, offsets_of
from shardloader.columns.dtypes import pad_value
from shardloader.columns.fetched import READING
from shardloader.errors import ConfigError, RefusedError
from shardloader.execution.task import section
from shardloader.formats.numpy.stored_array import MAX_DIMENSIONS
from shardloader.sources.kinds import checked_dtype


@dataclass(frozen=True, repr=False)
class Array(Decoder):
    """A field of .npy files, one a row, as a value in the `fields` of `sl.load`.

    A batch is padded at the end of every axis on which its rows differ, and `<field>_shape` has
    each row's own shape. A recipe can go `by` the field, and then reads every file's header once.

    Args:
        stored_name: The field of bytes, or with `root` of paths, to read; by default the one of the
            same name.
        root: A folder or URL. With it, the stored field has the files' paths below it.
        size: The length of a crop along `axis`, or a length for each axis, where None keeps that
            axis whole. Fewer lengths begin at `axis`. Only the crop is read. An array that is
            smaller is padded.
        crop: Whether the crop is at the `"center"` or at `"random"`.
        axis: The axis along which recipes measure a row's length.
        dtype: The type to cast to. Floats may round; any other loss is an error. Without it, all
            files must have the same type.
        pad: The value of padding.
        like: The name of an `sl.Array` or `sl.Image` in `fields`, whose size, crop and flip this
            field gets. It is resized by nearest neighbour.

    Raises:
        ConfigError: An argument cannot work.

    Example:
        >>> import numpy as np, os
        >>> os.mkdir("features")
        >>> for frames in (30, 50):
        ...     np.save(f"features/{frames}.npy", np.ones((frames, 80), "float32"))
        >>> (batch,) = sl.load(sl.Files("features"), 2, fields={"mel": sl.Array("data")})
        >>> batch["mel"].shape, batch["mel_shape"].tolist()
        ((2, 50, 80), [[30, 80], [50, 80]])
    """

    _: KW_ONLY
    size: int | tuple[int | None, ...] | None = None
    crop: Literal["center", "random"] = "center"
    axis: int = 0
    dtype: Any = None
    pad: Any = 0
    like: str | None = None

    _allow_pickle: ClassVar[bool] = False
    #: Whether rows are laid out as tokens, by the kernel, and so differ only on their first axis.
    _ragged: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        size: Any = self.size
        if isinstance(size, tuple | list):
            size = tuple(n if n is None else whole_number(n, "a side of size") for n in size)
        elif size is not None:
            size = whole_number(size, "size, unless it has a length for each axis,")
        if self.crop not in ("center", "random"):
            raise ConfigError(f'crop must be "center" or "random", not {self.crop!r}')
        if self.crop == "random" and size is None and self.like is None:
            raise ConfigError('crop="random" needs the size of the crop')
        if (dtype := checked_dtype(self.dtype)) is not None:
            if dtype.kind in "OSU":
                raise ConfigError(f"an Array is cast to numbers, not to {dtype}; use a transform")
            dtype = dtype.newbyteorder("=")
        axis = whole_number(self.axis, "axis", -MAX_DIMENSIONS, MAX_DIMENSIONS - 1)
        vars(self).update(size=size, dtype=dtype, axis=axis)

    @property
    def _type(self) -> FieldType:
        if not self._ragged:
            return FieldType("object")
        dtype, _, item = vars(self).get("_first", (np.dtype(np.int64), 1, ()))
        return FieldType("ragged", dtype if self.dtype is None else self.dtype, item)

    @property
    def _padding(self) -> tuple[Any, int] | None:
        return None if self._ragged else (self.pad, self.axis)

    @property
    def _compares_rows(self) -> bool:
        return True

    @property
    def _has_lengths(self) -> bool:
        return not self._leader

    def _bound(self, found: Collection[str]) -> Self:
        """A tar gives its .npy members as arrays, and their bytes under another name."""
        raw = f"{self.stored_name}.bytes"
        return copy_with(self, stored_name=raw) if raw in found else self

    def _measure(self, rows: list[PendingRow]) -> None:
        def length(row: PendingRow) -> None:
            shape = row.crop.sides if row.crop else row.value.shape
            row.value = shape[self.axis] if shape else 1

        self._open(rows)
        for_each(rows, length)

    def _column(self, name: str, rows: list[PendingRow], pool: Pool | None) -> Column:
        self._open(rows)
        for_each(rows, lambda row: row.value.check_budget(row.crop))
        shapes = [None if r.error else r.crop.sides if r.crop else r.value.shape for r in rows]
        if (first := next((row for row in rows if not row.error), None)) is None:
            return PaddedColumn.blank(shapes, np.dtype(np.uint8), np.uint8(0))
        dtype = first.value.dtype if self.dtype is None else self.dtype
        least = first.crop.least if first.crop else None
        pad = pad_value(self.pad, dtype, name)
        column = PaddedColumn.blank(shapes, dtype, pad, self.axis, least, pool)

        def read(row: PendingRow) -> None:
            row.value.copy(row.crop, column.view(row.place), name)

        with section(READING):
            for_each(read_directly(rows, column.array), read, together=True)
        if not self._ragged:
            return column
        kept = [column.view(row.place)[: 0 if row.error else None] for row in rows]
        values = np.concatenate([each for each in kept if len(each)] or [column.array[0, :0]])
        return RaggedColumn(values, offsets_of(list(map(len, kept))))

    def _open(self, rows: list[PendingRow]) -> None:
        """Give each row its `ArrayFile` and its crop."""
        with section(READING):
            whole = self.size is None and not self._leader
            open_arrays(rows, whole, self._allow_pickle, self._max_bytes)
        for_each(rows, self._plan)

    def _plan(self, row: PendingRow) -> None:
        file: ArrayFile = row.value
        shape = file.shape
        kind = file.dtype, len(shape), shape[1:] if self._ragged else ()
        if (first := vars(self).setdefault("_first", kind)) != kind:
            self._check_kind(file, *first)
        is_one_value = not (shape or self.axis or self.size or self._ragged)
        if not (is_one_value or -len(shape) <= self.axis < len(shape)):
            raise RefusedError(f"the array has the shape {shape}, and so no axis={self.axis}")
        if row.like:
            row.crop = row.like.applied_to(shape, self.axis, str(self._leader))
        elif self.size is not None and not self._leader:
            axes, lengths, size, spares = _fitted(self.size, self.axis, shape)
            starts = starts_of(spares, row.seed if self.crop == "random" else None)
            row.crop = Crop(shape, axes, starts, lengths, size)

    def _check_kind(self, file: ArrayFile, dtype: np.dtype[Any], rank: int, item: Shape) -> None:
        """Each loader has its own copy of the field, which remembers the first file's kind."""
        if len(file.shape) != rank:
            raise RefusedError(
                f"the array has the shape {file.shape}, and another has {rank} dimensions; save "
                "all with the same number"
            )
        if self._ragged and file.shape[1:] != item:
            raise RefusedError(
                f"the array has items of the shape {file.shape[1:]}, and another has {item}, so "
                "they cannot share a line; use sl.Buckets or sl.Budget, which pad every axis"
            )
        if self.dtype is None and file.dtype != dtype:
            are_numbers = {dtype.kind, file.dtype.kind} <= set("biufc")
            wide = np.result_type(dtype, file.dtype) if are_numbers else dtype
            raise RefusedError(
                f"the array is {file.dtype}, and another is {dtype}; cast all to one type, as in "
                f'sl.Array(..., dtype="{wide}")'
            )


@lru_cache(1024)
def _fitted(given: int | tuple[int | None, ...], axis: int, shape: Shape) -> tuple[Shape, ...]:
    """The axes that a `given` size crops, and for every axis the crop's length, its size in a
    batch, and the items that it leaves out."""
    sides = given if isinstance(given, tuple) else (given,)
    first = 0 if len(sides) == len(shape) else axis % len(shape)
    if (after := len(shape) - first - len(sides)) < 0:
        raise RefusedError(
            f"the array has the shape {shape}, too few axes for size={given} from axis={axis} on"
        )
    if sides is given and after and not axis and any(map(gt, (n or 0 for n in sides), shape)):
        raise RefusedError(
            f"size={given} is larger than the first axes of the shape {shape}; give a length for "
            "every axis, with None for those to keep whole"
        )
    wanted = (None,) * first + sides + (None,) * after
    size = tuple(own or side for own, side in zip(wanted, shape, strict=True))
    lengths = tuple(map(min, size, shape))
    axes = tuple(place for place, own in enumerate(wanted) if own)
    return axes, lengths, size, tuple(map(sub, shape, lengths))
