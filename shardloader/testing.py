"""A check that a pipe, or a stage of your own, can be saved and restored at every step."""

import copy
import itertools
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from shardloader.arguments import whole_number
from shardloader.pipes.kinds import as_iter

__all__ = ["check_pipe"]


def check_pipe(pipe: Any, *, steps: int = 100, serializer: Any = pickle) -> None:
    """Check that a pipe gives the same elements after it is saved and restored at any position.

    It pickles the pipe. Then, before each element and after the last, it pickles the cursor and
    reads the copy to the end. It also checks `len(pipe)`, if there is one.

    Args:
        pipe: A pipe of either kind, or a loader.
        steps: How many elements to check, so that the pipe may be endless.
        serializer: Anything with `dumps` and `loads`, such as `cloudpickle`.

    Raises:
        AssertionError: A restored copy gives other elements, or the length is wrong.
        CheckpointError: A stage holds something that cannot be saved.
        ConfigError: `pipe` is not a pipe, or `steps` is not a positive integer.

    Example:
        >>> from shardloader.testing import check_pipe
        >>> check_pipe(pipes.iterable(range(6)).shuffle(4).batch(2))
    """
    pipe, steps = as_iter(pipe), whole_number(steps, "steps")

    def travelled(value: Any) -> Any:
        return serializer.loads(serializer.dumps(value))

    def compare(cursor: Any, start: int, what: str) -> None:
        with cursor:
            _compare(_read(cursor, steps - start), expected[start:], start, f"{pipe!r}: {what}")

    twin = travelled(pipe)
    with pipe.cursor() as cursor:
        expected = _read(cursor, steps)
    _check_length(pipe, len(expected), ended=len(expected) < steps)
    compare(pipe.cursor(), 0, "a second pass")
    compare(twin.cursor(), 0, "the pickled pipe")

    # All copies are read afterwards: they must not depend on the cursor they were taken from.
    pickles, states, seen = [], [], []
    with pipe.cursor() as cursor:
        for _ in range(min(len(expected) + 2, steps)):
            pickles.append(serializer.dumps(cursor))
            states.append(cursor.state_dict())
            seen += _read(cursor, 1)
    _compare(seen, expected, 0, f"{pipe!r}: a cursor that was saved at every step")
    for step, data in enumerate(pickles):
        start = min(step, len(expected))
        compare(serializer.loads(data), start, f"the cursor pickled after {start} elements")
    # Twice, since loading must not use a state up.
    for start in [len(expected) // 2] * 2:
        cursor = twin.cursor()
        cursor.load_state_dict(states[start])
        compare(cursor, start, f"the state saved after {start} elements")


def _read(cursor: Iterator[Any], count: int) -> list[Any]:
    return [copy.deepcopy(element) for element in itertools.islice(cursor, count)]


def _check_length(pipe: Any, count: int, ended: bool) -> None:
    try:
        length = len(pipe)
    except TypeError:
        return
    if length < count or (ended and length != count):
        raise AssertionError(f"{pipe!r}: len() is {length}, but it gave {count} elements")


def _compare(got: list[Any], expected: list[Any], start: int, what: str) -> None:
    for position, (ours, theirs) in enumerate(zip(got, expected, strict=False), start):
        if not _same(ours, theirs):
            raise AssertionError(
                f"{what} gave {ours!r:.200} as element {position}, and not {theirs!r:.200}"
            )
    if len(got) != len(expected):
        raise AssertionError(f"{what} gave {len(got)} more elements, and not {len(expected)}")


def _same(one: Any, other: Any) -> bool:
    # By name, since a serializer may have made a copy of a local class.
    if type(one).__name__ != type(other).__name__:
        return False
    if isinstance(one, Mapping):
        return one.keys() == other.keys() and all(_same(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    if isinstance(one, float | complex) or (hasattr(one, "shape") and hasattr(one, "dtype")):
        return _same_array(_as_array(one), _as_array(other))
    if getattr(one, "__dict__", None):
        by_identity = not any("__eq__" in vars(base) for base in type(one).__mro__[:-1])
        if by_identity or hasattr(one, "__dataclass_fields__"):
            return one is other or _same(vars(one), vars(other))
    return bool(one == other)


def _as_array(value: Any) -> Any:
    if hasattr(value, "asnumpy"):
        return value.asnumpy()
    return np.asarray(value.cpu() if hasattr(value, "cpu") else value)


def _same_array(one: Any, other: Any) -> bool:
    if one.shape != other.shape or one.dtype != other.dtype:
        return False
    if one.dtype.hasobject or one.dtype.names:
        return _same(one.tolist(), other.tolist())
    return bool(np.array_equal(one, other, equal_nan=one.dtype.kind in "fcmM"))
