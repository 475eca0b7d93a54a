"""Batchify functions for rows with several fields, and `List`."""

from collections.abc import Mapping, Sequence
from typing import Any

from shardloader.batchify.arrays import Stack
from shardloader.batchify.base import Batchify, BatchifyFn, batch_field
from shardloader.errors import ConfigError, DataError, RefusedError


class List(Batchify):
    """A function that leaves the rows as they are, in a list. Use it for text and objects.

    Example:
        >>> batchify.List()(("a cat", None))
        ['a cat', None]
    """

    def _batch(self, rows: Sequence[Any], name: str) -> Any:
        return list(rows)

    def __repr__(self) -> str:
        return "List()"


class Tuple(Batchify):
    """A function that batches rows of several fields into a tuple, with a function for each.

    Args:
        *fns: The function of each field, in order, or one list of them.

    Raises:
        ConfigError: There is no function, or one is not callable.
        DataError: When called, a row is a dict, or has another number of fields.

    Example:
        >>> batchify_fn = batchify.Tuple(batchify.Pad(), batchify.Stack())
        >>> ids, labels = batchify_fn([([1, 2], 0), ([3], 1)])
        >>> ids.tolist(), labels.tolist()
        ([[1, 2], [3, 0]], [0, 1])
    """

    def __init__(self, *fns: BatchifyFn | Sequence[BatchifyFn]) -> None:
        given = fns[0] if len(fns) == 1 and isinstance(fns[0], list | tuple) else fns
        self.fns = tuple(_checked("Tuple", dict(enumerate(given))).values())

    def _batch(self, rows: Sequence[Any], name: str) -> tuple[Any, ...]:
        pairs = zip(self.fns, _fields(rows, len(self.fns), name), strict=True)
        return tuple(batch_field(fn, field, name, i) for i, (fn, field) in enumerate(pairs))

    def __repr__(self) -> str:
        return f"Tuple({', '.join(map(repr, self.fns))})"


class Dict(Batchify):
    """A function that batches dict rows into a dict, with a function for each key.

    Args:
        fn_dict: The function of each key. A row's other keys are left out.

    Raises:
        ConfigError: `fn_dict` is empty, or is not a dict of functions.
        DataError: When called, the rows are tuples or lists.
        KeyError: When called, a row lacks one of the keys.

    Example:
        >>> batchify.Dict({"label": batchify.Stack()})([{"label": 0, "id": "a"}, {"label": 1}])
        {'label': array([0, 1])}
    """

    def __init__(self, fn_dict: Mapping[Any, BatchifyFn]) -> None:
        if not isinstance(fn_dict, Mapping):
            raise ConfigError(f"Dict takes a dict of functions, not {fn_dict!r}")
        self.fns = _checked("Dict", fn_dict)

    def _batch(self, rows: Sequence[Any], name: str) -> dict[Any, Any]:
        if len(rows) and type(rows[0]) in (tuple, list) and str in map(type, self.fns):
            raise RefusedError(
                f"Dict takes a row's fields by name, but the rows are {type(rows[0]).__name__}s; "
                "use batchify.Tuple, with a function for each field"
            )
        return {
            key: batch_field(fn, [row[key] for row in rows], name, key)
            for key, fn in self.fns.items()
        }

    def __repr__(self) -> str:
        return f"Dict({self.fns!r})"


class NamedTuple(Batchify):
    """A function that batches named tuples into one named tuple, with a function for each field.

    Args:
        container: The class of the rows, and of the batch.
        fn_info: The functions, in a dict by field or in a list in the order of the fields.

    Raises:
        ConfigError: `container` is not a named tuple class, or the functions do not match its
            fields.
        DataError: When called, a row is not a `container`.

    Example:
        >>> from collections import namedtuple
        >>> Row = namedtuple("Row", ["text", "label"])
        >>> batchify_fn = batchify.NamedTuple(Row, [batchify.List(), batchify.Stack()])
        >>> batchify_fn([Row("a", 0), Row("b", 1)])
        Row(text=['a', 'b'], label=array([0, 1]))
    """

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
            batch = Dict(dict.fromkeys(first, self))._batch(rows, name)
            if len(widest := max(rows, key=len)) > len(first):
                extra = next(key for key in widest if key not in first)
                raise DataError(f"row 0 of the batch has no field {extra!r}, though others have")
            return batch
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
    if set(map(type, rows)) == {tuple} and set(map(len, rows)) == {count}:
        return list(map(list, zip(*rows, strict=False)))
    where = f" in field {name!r}" if name else ""
    for i, row in enumerate(rows):
        if isinstance(row, Mapping) and 0 not in row:
            raise RefusedError(
                f"Tuple takes a row's fields by position, but row {i} of the batch is a dict"
                f"{where}; use batchify.Dict, with a function for each key"
            )
        try:
            found = len(row)
        except TypeError:
            found = None
        if found != count:
            what = f"is one {type(row).__name__}" if found is None else f"has {found} fields"
            raise DataError(f"there are {count} functions, but row {i} of the batch {what}{where}")
    return [[row[i] for row in rows] for i in range(count)]
