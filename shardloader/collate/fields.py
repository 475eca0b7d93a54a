"""Which stored fields a batch has, under which names, and how each is cast and padded."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, TypeAlias

from shardloader.errors import ConfigError
from shardloader.sources.kinds import checked_dtype


@dataclass(frozen=True)
class Field:
    """A field of the batch, read from `stored_name` (by default its own name).

    It is cast to `dtype`, which must not lose values, and then padded with `pad`. `mask` names an
    array of 1 for items and 0 for padding, which takes the place of the length. `fill` replaces
    nulls.
    """

    stored_name: str | None = None
    _: KW_ONLY
    dtype: Any = None
    pad: Any = 0
    mask: str | None = None
    fill: Any = None

    def __post_init__(self) -> None:
        for name in ("stored_name", "mask"):
            if not isinstance(value := getattr(self, name), str | None):
                raise ConfigError(f"a Field's {name} must be a string, not {value!r}")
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


def casts(fields: Mapping[str, Field]) -> dict[str, Any]:
    """The dtype of each stored field that is always cast, and always to the same."""
    wanted: dict[str, set[Any]] = {}
    for field in fields.values():
        wanted.setdefault(str(field.stored_name), set()).add(field.dtype)
    return {name: one for name, (one, *more) in wanted.items() if one is not None and not more}


def fills(fields: Mapping[str, Field]) -> dict[str, Any]:
    """What replaces nulls, by stored name. A field is read once, so it can have only one."""
    found: dict[str, Any] = {}
    for field in fields.values():
        stored = str(field.stored_name)
        if repr(found.setdefault(stored, field.fill)) != repr(field.fill):
            raise ConfigError(
                f"field {stored!r} is read with fill={found[stored]!r} and with "
                f"fill={field.fill!r}; give it the same one everywhere"
            )
    return {stored: fill for stored, fill in found.items() if fill is not None}
