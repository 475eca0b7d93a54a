"""Which stored fields a batch has, under which names, and how each is cast and padded."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import KW_ONLY, astuple, dataclass, replace
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np

from shardloader.collate.decoders.base import Decoder
from shardloader.columns import Classes, FieldType, cast
from shardloader.columns.dtypes import kind_of
from shardloader.columns.layout import CASTABLE
from shardloader.errors import ConfigError, DataError
from shardloader.plan.recipes.base import one_of
from shardloader.sources.kinds import checked_dtype

_NO_CLASS = "\0null"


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
        fill: The value that replaces nulls. With `classes`, the code of nulls and of other text.
        flat: Whether a ragged field comes unpadded, with `<field>_offsets` of `rows + 1` values.
        pad_side: `"left"` puts a ragged field's padding in front, for generation.
        classes: Names, in whose list text is looked up. The field holds its place there, as int64.

    Raises:
        ConfigError: A name is not a string, `dtype` is not a type of numbers, a class is listed
            twice, or a flat field is given a `mask` or a `pad_side`.

    Example:
        >>> fields = {"x": sl.Field(["age", "income"], dtype="float32"), "y": "label"}
        >>> fields = {"ids": sl.Field(flat=True), "lang": sl.Field(classes=["de", "fr"])}
    """

    stored_name: str | Sequence[str] | None = None
    _: KW_ONLY
    dtype: Any = None
    pad: Any = 0
    mask: str | None = None
    fill: Any = None
    flat: bool = False
    pad_side: Literal["right", "left"] = "right"
    classes: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.mask, str | None):
            raise ConfigError(f"a Field's mask must be a string, not {self.mask!r}")
        if not isinstance(given := self.stored_name, str | None):
            if not (names := _strings(given)):
                raise ConfigError(
                    f"a Field's stored_name must be a string, or a list of them, not {given!r:.80}"
                )
            object.__setattr__(self, "stored_name", names)
        dtype = None if self.dtype is None else checked_dtype(self.dtype)
        if dtype is not None and dtype.kind in "OSU":
            raise ConfigError(f"a Field is cast to numbers, not to {dtype}; use a transform")
        object.__setattr__(self, "dtype", None if dtype is None else dtype.newbyteorder("="))
        one_of(self.pad_side, "pad_side", ("right", "left"))
        if self.flat and (self.mask or self.pad_side == "left"):
            raise ConfigError("a flat Field has no padding, so it takes no mask and no pad_side")
        if self.classes is not None:
            self._check_classes()

    def _check_classes(self) -> None:
        # A mapping may mean other codes than its order would give.
        if isinstance(self.classes, Mapping) or not (names := _strings(self.classes)):
            raise ConfigError(
                f"a Field's classes must be a list of strings, in the order of their codes, not "
                f"{self.classes!r:.80}"
            )
        object.__setattr__(self, "classes", names)
        if len(set(names)) < len(names):
            twice = Counter(names).most_common(1)[0][0]
            raise ConfigError(f"the class {twice!r} is listed twice; a class has one code")
        if isinstance(self.stored_name, tuple):
            raise ConfigError("a Field with classes reads one stored field, not a list of them")
        if not isinstance(self.fill, int | np.integer | None):
            raise ConfigError(f"with classes, fill is a code such as -1, not {self.fill!r}")
        if self.dtype is not None and self.dtype not in CASTABLE:
            raise ConfigError(
                f"the codes of classes cannot be {self.dtype}; choose an integer type"
            )
        for code in (len(names) - 1, self.fill or 0):
            try:
                cast(np.array([code]), np.int64 if self.dtype is None else self.dtype, "")
            except DataError:
                raise ConfigError(f"the dtype cannot hold the code {code}; widen it") from None

    @cached_property
    def _lookup(self) -> Classes | None:
        return None if self.classes is None else Classes.of(self.classes, self.fill)

    def __getstate__(self) -> dict[str, Any]:
        """Pickles hold the arguments alone."""
        return {name: value for name, value in vars(self).items() if name != "_lookup"}


def _strings(given: Any) -> tuple[str, ...]:
    """Nothing, unless it is a list of strings. A set has no order that all ranks agree on."""
    listed = isinstance(given, Iterable) and not isinstance(given, str | Set)
    names = tuple(given) if listed else ()
    return tuple(map(str, names)) if all(isinstance(name, str) for name in names) else ()


Fields: TypeAlias = Sequence[str] | Mapping[str, str | Field | Decoder] | None


def checked_fields(fields: Any) -> tuple[dict[str, Field], dict[str, Decoder]]:
    """The `fields` of `load` and the decoders among them, by output name, with their stored names
    filled in. The Field of a decoder reads its stored bytes."""
    if fields is None:
        return {}, {}
    listed = [fields] if isinstance(fields, str) else fields
    names = list(listed) if isinstance(listed, Iterable) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise ConfigError(f"fields must be a list or a dict of one name or more, not {fields!r}")
    chosen, decoders = {}, {}
    for name in names:
        field = fields[name] if isinstance(fields, Mapping) else name
        if isinstance(field, type) and issubclass(field, Decoder):
            raise ConfigError(f"fields[{name!r}] is a class; write sl.{field.__name__}()")
        if isinstance(field, Decoder):
            field._check_installed()
            decoders[name] = replace(field, stored_name=field.stored_name or name)
            field = decoders[name].stored_name
        field = Field(field) if isinstance(field, str) else field
        if not isinstance(field, Field):
            raise ConfigError(f"fields[{name!r}] must be a name or an sl.Field, not {field!r}")
        chosen[name] = replace(field, stored_name=name) if field.stored_name is None else field
    return chosen, decoders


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
            wanted.setdefault(stored, set()).add(None if field.classes else field.dtype)
    return {name: one for name, (one, *more) in wanted.items() if one is not None and not more}


def fills(fields: Mapping[str, Field]) -> dict[str, Any]:
    """What replaces nulls, by stored name. A field is read once, so it can have only one."""
    found: dict[str, Any] = {}
    plain = [field for field in fields.values() if field.classes is None]
    for field, stored in ((f, name) for f in plain for name in stored_names(f)):
        if repr(found.setdefault(stored, field.fill)) != repr(field.fill):
            raise ConfigError(
                f"field {stored!r} is read with fill={found[stored]!r} and with "
                f"fill={field.fill!r}; give it the same one everywhere"
            )
    for field in fields.values():
        if field.classes:  # a null becomes text that is no class, and so gets the code `fill`
            found.setdefault(stored_names(field)[0], None if field.fill is None else _NO_CLASS)
    return {stored: fill for stored, fill in found.items() if fill is not None}
