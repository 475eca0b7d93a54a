"""`gluonnlp.data.batchify`: the functions of `shardloader.batchify`, giving MXNet arrays.

They are `mx.np` arrays after `mx.npx.set_np()`, and `mx.nd` arrays otherwise.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import DTypeLike

from shardloader import batchify
from shardloader.batchify.base import BatchifyFn
from shardloader.gluon.twins import GivesMXNet

__all__ = ["Dict", "List", "NamedTuple", "Pad", "Stack", "Tuple"]


class Stack(GivesMXNet):
    """Stacks rows of one shape along a new first axis."""

    def __init__(self, dtype: DTypeLike | None = None) -> None:
        self.plain = batchify.Stack(dtype)


class Pad(GivesMXNet):
    """Pads rows with `val` along their `axis` to the longest, rounded up, and stacks them."""

    def __init__(
        self,
        val: Any = 0,
        axis: int = 0,
        dtype: DTypeLike | None = None,
        round_to: int | None = None,
    ) -> None:
        self.plain = batchify.Pad(val, axis, dtype, round_to)


class Tuple(GivesMXNet):
    """Applies the i-th function to the i-th field. Takes `Tuple(f, g)` or `Tuple([f, g])`."""

    def __init__(self, *fns: BatchifyFn | Sequence[BatchifyFn]) -> None:
        self.plain = batchify.Tuple(*fns)


class List(GivesMXNet):
    """Leaves the rows as they are, in a list."""

    def __init__(self) -> None:
        self.plain = batchify.List()


class Dict(GivesMXNet):
    """Applies each key's function to that key's values. Other keys in a row are ignored."""

    def __init__(self, fn_dict: Mapping[Any, BatchifyFn]) -> None:
        self.plain = batchify.Dict(fn_dict)


class NamedTuple(GivesMXNet):
    """Batches rows of the named tuple `container` into one, with a function for each field."""

    def __init__(
        self, container: Any, fn_info: Mapping[str, BatchifyFn] | Sequence[BatchifyFn]
    ) -> None:
        self.plain = batchify.NamedTuple(container, fn_info)
