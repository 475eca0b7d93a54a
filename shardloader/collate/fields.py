"""Which stored fields a batch has, under which names, and how each is cast and padded."""

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import KW_ONLY, astuple, dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from shardloader.columns import FieldType
from shardloader.columns.dtypes import kind_of
from shardloader.errors import ConfigError
from shardloader.sources.kinds import checked_dtype


@dataclass(frozen=True)
class Field:
    """An array of each batch, as a value in the `fields` of `sl.load`.

    Args:
        stored_name: The stored field to read; by default the one of the same name. A list of
            scalar fields gives them side by side, as `(rows, columns)`.
        dtype: The type to cast to, before padding. Floats may round; any other loss is an error.
            By default the stored type, or for a list the type that NumPy would promote them to.
        pad: The value of padding.
        mask: Names an array of 1 for items and 0 for padding, which takes the place of the length.
        fill: The value that replaces nulls.

    Raises:
        ConfigError: A name is not a string, or `dtype` is not a type of numbers.

    Example:
        >>> fields = {"x": sl.Field(["age", "income"], dtype="float32"), "y": "label"}
    """

    stored_name: str | Sequence[str] | None = None
    _: KW_ONLY
    dtype: Any = None
    pad: Any = 0
    mask: str | None = None
    fill: Any = None

    def __post_init__(self) -> None:
        if not isinstance(self.mask, str | None):
            raise ConfigError(f"a Field's mask must be a string, not {self.mask!r}")
        if not isinstance(given := self.stored_name, str | None):
            # A set has no order that every rank would agree on.
            names = (
                tuple(given) if isinstance(given, Iterable) and not isinstance(given, Set) else ()
            )
            if not names or not all(isinstance(name, str) for name in names):
                raise ConfigError(
                    f"a Field's stored_name must be a string, or a list of them, not {given!r:.80}"
                )
            object.__setattr__(self, "stored_name", tuple(map(str, names)))
        dtype = checked_dtype(self.dtype)
        if dtype is not None and dtype.kind in "OSU":
            raise ConfigError(f"a Field is cast to numbers, not to {dtype}; use a transform")
        object.__setattr__(self, "dtype", None if dtype is None else dtype.newbyteorder("="))


Fields: TypeAlias = Sequence[str] | Mapping[str, str | Field] | None


def checked_fields(fields: Any) -> dict[str, Field] | None:
    """Each output name with its Field, whose stored name is filled in."""
    if fields is None:
        return None
    names = (
        [fields]
        if isinstance(fields, str)
        else list(fields)
        if isinstance(fields, Iterable)
        else []
    )
    if not names or not all(isinstance(name, str) for name in names):
        raise ConfigError(f"fields must be a list or a dict of one name or more, not {fields!r}")
    chosen = {}
    for name in names:
        field = fields[name] if isinstance(fields, Mapping) else name
        field = Field(field) if isinstance(field, str) else field
        if not isinstance(field, Field):
            raise ConfigError(f"fields[{name!r}] must be a name or an sl.Field, not {field!r}")
        chosen[name] = replace(field, stored_name=name) if field.stored_name is None else field
    return chosen


def stored_names(field: Field) -> tuple[str, ...]:
    return (
        (field.stored_name,)
        if isinstance(field.stored_name, str)
        else (*(field.stored_name or ()),)
    )


def column_key(name: str, field: Field) -> str:
    """What a loaded part calls the field's column. A matrix is stacked once, as it is read."""
    return field.stored_name if isinstance(field.stored_name, str) else f"\0{name}"


def column_type(name: str, field: Field, schema: Mapping[str, FieldType]) -> FieldType:
    if isinstance(field.stored_name, str):
        return schema[field.stored_name]
    dtypes = []
    for stored in stored_names(field):
        kind, dtype, shape = astuple(schema[stored])
        if kind != "dense" or shape or kind_of(dtype) not in "biufc":
            raise ConfigError(
                f"field {name!r} puts numbers side by side, one from each column, but "
                f"{stored!r} is {schema[stored]}; give that a field of its own"
            )
        dtypes.append(dtype)
    dtype = np.result_type(*set(dtypes)) if field.dtype is None else field.dtype
    return FieldType("dense", dtype, (len(dtypes),))


def casts(fields: Mapping[str, Field]) -> dict[str, Any]:
    """The dtype of each stored field that is always cast, and always to the same."""
    wanted: dict[str, set[Any]] = {}
    for field in fields.values():
        for stored in stored_names(field):
            wanted.setdefault(stored, set()).add(field.dtype)
    return {name: one for name, (one, *more) in wanted.items() if one is not None and not more}


def fills(fields: Mapping[str, Field]) -> dict[str, Any]:
    """What replaces nulls, by stored name. A field is read once, so it can have only one."""
    found: dict[str, Any] = {}
    for field, stored in ((f, name) for f in fields.values() for name in stored_names(f)):
        if repr(found.setdefault(stored, field.fill)) != repr(field.fill):
            raise ConfigError(
                f"field {stored!r} is read with fill={found[stored]!r} and with "
                f"fill={field.fill!r}; give it the same one everywhere"
            )
    return {stored: fill for stored, fill in found.items() if fill is not None}
