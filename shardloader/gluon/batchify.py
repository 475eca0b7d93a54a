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
    """A function that stacks rows of one shape into an MXNet array, along a new first axis.

    Args:
        dtype: The type to cast to; by default that of the rows.

    Raises:
        ConfigError: `dtype` is not a NumPy type.
        DataError: When called, the rows differ in shape, or a value does not fit `dtype`.

    Example:
        >>> from shardloader.gluon import batchify as bf
        >>> bf.Stack()([[1, 2], [3, 4]]).shape
        (2, 2)
    """

    def __init__(self, dtype: DTypeLike | None = None) -> None:
        self.plain = batchify.Stack(dtype)


class Pad(GivesMXNet):
    """A function that pads rows to the length of the longest, and stacks them in an MXNet array.

    Args:
        val: The value of padding.
        axis: The axis of a row along which lengths may differ.
        dtype: The type to cast to; by default that of the rows.
        round_to: Rounds the padded length up to a multiple of this.

    Raises:
        ConfigError: `axis` or `round_to` is not an integer, or `dtype` is not a NumPy type.
        DataError: When called, the rows differ along another axis, or a value does not fit `dtype`.

    Example:
        >>> from shardloader.gluon import batchify as bf
        >>> bf.Pad(round_to=8)([[1, 2, 3], [4]]).shape
        (2, 8)
    """

    def __init__(
        self,
        val: Any = 0,
        axis: int = 0,
        dtype: DTypeLike | None = None,
        round_to: int | None = None,
    ) -> None:
        self.plain = batchify.Pad(val, axis, dtype, round_to)


class Tuple(GivesMXNet):
    """A function that batches rows of several fields into a tuple, with a function for each.

    Args:
        *fns: The function of each field, in order, or one list of them.

    Raises:
        ConfigError: There is no function, or one is not callable.
        DataError: When called, a row has another number of fields.

    Example:
        >>> from shardloader.gluon import batchify as bf
        >>> ids, labels = bf.Tuple(bf.Pad(), bf.Stack())([([1, 2], 0), ([3], 1)])
    """

    def __init__(self, *fns: BatchifyFn | Sequence[BatchifyFn]) -> None:
        self.plain = batchify.Tuple(*fns)


class List(GivesMXNet):
    """A function that leaves the rows as they are, in a list. They do not become MXNet arrays.

    Example:
        >>> from shardloader.gluon import batchify as bf
        >>> bf.List()(("a cat", None))
        ['a cat', None]
    """

    def __init__(self) -> None:
        self.plain = batchify.List()


class Dict(GivesMXNet):
    """A function that batches dict rows into a dict, with a function for each key.

    Args:
        fn_dict: The function of each key. A row's other keys are left out.

    Raises:
        ConfigError: `fn_dict` is empty, or is not a dict of functions.
        KeyError: When called, a row lacks one of the keys.

    Example:
        >>> from shardloader.gluon import batchify as bf
        >>> bf.Dict({"ids": bf.Pad()})([{"ids": [1, 2]}, {"ids": [3]}])["ids"].shape
        (2, 2)
    """

    def __init__(self, fn_dict: Mapping[Any, BatchifyFn]) -> None:
        self.plain = batchify.Dict(fn_dict)


class NamedTuple(GivesMXNet):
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
        >>> from shardloader.gluon import batchify as bf
        >>> Row = namedtuple("Row", ["ids", "label"])
        >>> batch = bf.NamedTuple(Row, [bf.Pad(), bf.Stack()])([Row([1, 2], 0), Row([3], 1)])
    """

    def __init__(
        self, container: Any, fn_info: Mapping[str, BatchifyFn] | Sequence[BatchifyFn]
    ) -> None:
        self.plain = batchify.NamedTuple(container, fn_info)
