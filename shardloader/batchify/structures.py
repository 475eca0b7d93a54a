"""Batchify functions for rows with several fields, and `List`."""

from collections.abc import Mapping, Sequence
from typing import Any

from shardloader.batchify.arrays import Stack
from shardloader.batchify.base import Batchify, BatchifyFn, batch_field
from shardloader.errors import ConfigError, DataError


class List(Batchify):
    """Leaves the rows as they are, in a list."""

    def _batch(self, rows: Sequence[Any], name: str) -> Any:
        return list(rows)

    def __repr__(self) -> str:
        return "List()"


class Tuple(Batchify):
    """Applies the i-th function to the i-th field. Takes `Tuple(f, g)` or `Tuple([f, g])`."""

    def __init__(self, *fns: BatchifyFn | Sequence[BatchifyFn]) -> None:
        given = fns[0] if len(fns) == 1 and isinstance(fns[0], list | tuple) else fns
        self.fns = tuple(_checked("Tuple", dict(enumerate(given))).values())

    def _batch(self, rows: Sequence[Any], name: str) -> tuple[Any, ...]:
        pairs = zip(self.fns, _fields(rows, len(self.fns), name), strict=True)
        return tuple(batch_field(fn, field, name, i) for i, (fn, field) in enumerate(pairs))

    def __repr__(self) -> str:
        return f"Tuple({', '.join(map(repr, self.fns))})"


class Dict(Batchify):
    """Applies each key's function to that key's values. Other keys in a row are ignored."""

    def __init__(self, fn_dict: Mapping[Any, BatchifyFn]) -> None:
        if not isinstance(fn_dict, Mapping):
            raise ConfigError(f"Dict takes a dict of functions, not {fn_dict!r}")
        self.fns = _checked("Dict", fn_dict)

    def _batch(self, rows: Sequence[Any], name: str) -> dict[Any, Any]:
        return {
            key: batch_field(fn, [row[key] for row in rows], name, key)
            for key, fn in self.fns.items()
        }

    def __repr__(self) -> str:
        return f"Dict({self.fns!r})"


class NamedTuple(Batchify):
    """Batches rows of the named tuple `container` into one, with a function for each field."""

    def __init__(
        self, container: Any, fn_info: Mapping[str, BatchifyFn] | Sequence[BatchifyFn]
    ) -> None:
        fields = getattr(container, "_fields", None)
        if not isinstance(container, type) or fields is None:
            raise ConfigError(f"NamedTuple needs a named tuple class, not {container!r}")
        wanted = f"NamedTuple needs one function for each of {list(fields)}"
        if isinstance(fn_info, list | tuple):
            if len(fn_info) != len(fields):
                raise ConfigError(f"{wanted}, but got {len(fn_info)}")
            fn_info = dict(zip(fields, fn_info, strict=True))
        if not isinstance(fn_info, Mapping):
            raise ConfigError(f"{wanted} in a dict, list or tuple, not {fn_info!r}")
        if set(fn_info) != set(fields):
            raise ConfigError(f"{wanted}, but got them for {list(fn_info)}")
        self.container = container
        self.fns = _checked("NamedTuple", {field: fn_info[field] for field in fields})

    def _batch(self, rows: Sequence[Any], name: str) -> Any:
        for i, row in enumerate(rows):
            if not isinstance(row, self.container):
                raise DataError(
                    f"NamedTuple was made for {self.container.__name__} rows, "
                    f"but row {i} of the batch is a {type(row).__name__}"
                )
        pairs = zip(self.fns.items(), _fields(rows, len(self.fns), name), strict=True)
        return self.container(*(batch_field(fn, field, name, key) for (key, fn), field in pairs))

    def __repr__(self) -> str:
        return f"NamedTuple({self.container.__name__}, {self.fns!r})"


class _Default(Batchify):
    """Stacks. Tuple rows become a list of stacked fields, and dict rows a dict of them."""

    def _batch(self, rows: Sequence[Any], name: str) -> Any:
        first = rows[0] if len(rows) else None
        if isinstance(first, tuple):
            return list(Tuple([self] * len(first))._batch(rows, name))
        if isinstance(first, Mapping):
            return Dict(dict.fromkeys(first, self))._batch(rows, name)
        if all(row is None for row in rows):
            return list(rows)
        return Stack()._batch(rows, name)

    def __reduce__(self) -> str:
        return "default_batchify"

    def __repr__(self) -> str:
        return "default_batchify"


default_batchify = _Default()


def _checked(owner: str, fns: Mapping[Any, Any]) -> dict[Any, BatchifyFn]:
    if not fns:
        raise ConfigError(f"{owner} needs at least one function")
    for key, fn in fns.items():
        if isinstance(fn, type) and (issubclass(fn, Batchify) or hasattr(fn, "output")):
            raise ConfigError(f"{owner} got a class for field {key!r}; write {fn.__name__}()")
        if not callable(fn):
            raise ConfigError(f"{owner} needs a function for field {key!r}, not {fn!r}")
    return dict(fns)


def _fields(rows: Sequence[Any], count: int, name: str) -> list[list[Any]]:
    """Rows of `count` fields as `count` lists of values."""
    for i, row in enumerate(rows):
        try:
            found = len(row)
        except TypeError:
            found = None
        if found != count:
            what = f"is one {type(row).__name__}" if found is None else f"has {found} fields"
            where = f" in field {name!r}" if name else ""
            raise DataError(f"there are {count} functions, but row {i} of the batch {what}{where}")
    return [[row[i] for row in rows] for i in range(count)]
