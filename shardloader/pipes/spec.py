"""Element specs: the nested structure, dtypes and shapes of a pipe's elements.

Dicts and tuples are structure. Anything else is a leaf with an `ArraySpec`; a list counts as an
array of what it holds.
"""

import contextlib
import copy
import functools
import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardloader.errors import ConfigError, DataError
from shardloader.execution.generators import generators_kept
from shardloader.pipes.nested import is_nested, like, map_leaves, parts
from shardloader.pipes.pipe import upstream
from shardloader.pipes.scope import Scope

SAMPLE = 64  # elements that inference looks at: enough to see lengths vary, and quick to read


@dataclass(frozen=True, init=False)
class ArraySpec:
    """The dtype and shape of one value in a pipe's elements.

    Args:
        dtype: A NumPy or framework type, or its name; None if it varies. It is kept as a name.
            Text is `"str"`, binary data `"bytes"`, and any other value `"object"`.
        shape: A tuple of sizes, with None for a size that varies. None if the number of
            dimensions varies.

    Raises:
        ConfigError: `shape` is not a tuple of integers and None.

    Example:
        >>> pipes.ArraySpec(np.int32, (8, None))
        ArraySpec('int32', (8, None))
    """

    dtype: str | None
    shape: tuple[int | None, ...] | None

    def __init__(self, dtype: Any, shape: Any = ()) -> None:
        try:
            sizes = shape if shape is None else tuple(n if n is None else int(n) for n in shape)
        except (TypeError, ValueError):
            raise ConfigError(f"a shape is a tuple of integers and None, not {shape!r}") from None
        object.__setattr__(self, "dtype", dtype if dtype is None else _dtype_name(dtype))
        object.__setattr__(self, "shape", sizes)

    def __repr__(self) -> str:
        return f"ArraySpec({self.dtype!r}, {self.shape})"


def _dtype_name(given: Any) -> str:
    try:
        dtype = np.dtype(given)
    except TypeError:  # a framework's own dtype
        return str(given).removeprefix("torch.")
    return {"U": "str", "T": "str", "S": "bytes"}.get(dtype.kind, dtype.name)


ANYTHING = ArraySpec(None, None)
_PLAIN: dict[type, ArraySpec] = {k: ArraySpec(k) for k in (bool, int, float, complex, str, bytes)}
_leaf = functools.lru_cache(4096, typed=True)(ArraySpec)  # naming a dtype is slow


def spec_of(value: Any) -> Any:
    """The spec of one element. That of a spec is itself."""
    if plain := value if type(value) is ArraySpec else _PLAIN.get(type(value)):
        return plain
    if isinstance(value, list):
        kinds = set(map(type, value))
        each = [_PLAIN[k] for k in kinds] if kinds <= _PLAIN.keys() else map(spec_of, value)
        inner = functools.reduce(merge, each) if value else ANYTHING
        if not isinstance(inner, ArraySpec):
            return _leaf(object, (len(value),))
        return _leaf(inner.dtype, None if inner.shape is None else (len(value), *inner.shape))
    if is_nested(value):
        return like(value, map(spec_of, parts(value)))
    if hasattr(value, "dtype") and hasattr(value, "shape"):
        return _leaf(value.dtype, tuple(value.shape))
    return next((own for kind, own in _PLAIN.items() if isinstance(value, kind)), _leaf(object))


def paired(one: Any, other: Any) -> list[tuple[Any, Any, Any]] | None:
    """(key, part, part) for each part of two like structures; None if they are not alike."""
    if isinstance(one, dict) and isinstance(other, dict) and one.keys() == other.keys():
        return [(key, one[key], other[key]) for key in one]
    if isinstance(one, tuple) and isinstance(other, tuple) and len(one) == len(other):
        return list(zip(itertools.count(), one, other))
    return None


def merge(one: Any, other: Any) -> Any:
    """The narrowest spec that covers both."""
    if (pairs := paired(one, other)) is not None:
        return like(one, [merge(a, b) for _, a, b in pairs])
    if not (isinstance(one, ArraySpec) and isinstance(other, ArraySpec)):
        return ANYTHING
    shape = None
    if one.shape is not None and other.shape is not None and len(one.shape) == len(other.shape):
        shape = [a if a == b else None for a, b in zip(one.shape, other.shape, strict=True)]
    return ArraySpec(one.dtype if one.dtype == other.dtype else None, shape)


def check_spec(expected: Any, value: Any, path: str = "element") -> None:
    """Raise a DataError with the path to the first part of an element, or of another spec, that
    does not fit the `expected` one."""
    if (pairs := paired(expected, value)) is not None:
        for key, wanted, found in pairs:
            check_spec(wanted, found, f"{path}[{key!r}]")
    elif isinstance(value, list) and not value and getattr(expected, "shape", None):
        check_spec(expected, ArraySpec(expected.dtype, (0, *expected.shape[1:])), path)
    elif not _covers(expected, got := spec_of(value)):
        raise DataError(f"{path}: expected {expected!r}, got {got!r}")


def _covers(expected: Any, got: Any) -> bool:
    if isinstance(expected, ArraySpec) and isinstance(got, ArraySpec):
        return _covers_leaf(expected.dtype, expected.shape, got.dtype, got.shape)
    return bool(expected == ANYTHING)


@functools.lru_cache(4096)
def _covers_leaf(dtype: str | None, shape: Any, *got: Any) -> bool:
    return bool(merge(expected := ArraySpec(dtype, shape), ArraySpec(*got)) == expected)


def declared(element_spec: Any) -> Any:
    """`element_spec`, if it is one."""
    if isinstance(element_spec, dict | tuple):
        return like(element_spec, map(declared, parts(element_spec)))
    if not isinstance(element_spec, ArraySpec):
        raise ConfigError(
            f"an element spec is made of dicts, tuples and ArraySpec, not {element_spec!r:.80}"
        )
    return element_spec


def infer(pipe: Any) -> Any:
    """The spec of the first elements, read by a cursor that shares nothing with any other."""
    with generators_kept(), pipe._open(0, Scope(probe={})) as cursor:
        specs = [spec_of(element) for element in itertools.islice(cursor, SAMPLE)]
    if not specs:
        return ANYTHING
    found = functools.reduce(merge, specs)
    short_batch_to_come = len(specs) == SAMPLE and any(
        not getattr(stage, "drop_last", True) for stage in upstream([pipe])
    )
    return map_leaves(_any_rows, found) if short_batch_to_come else found


def _any_rows(leaf: ArraySpec) -> ArraySpec:
    return ArraySpec(leaf.dtype, (None, *leaf.shape[1:])) if leaf.shape else leaf


def stand_in(element: Any) -> Any:
    """A copy for inference to work on, since a function may change its argument in place."""
    with contextlib.suppress(Exception):
        return copy.deepcopy(element)
    return element
