"""Batchify functions that give MXNet arrays, by way of a twin that gives NumPy arrays.

A loader runs the twin, on the kernel if it can, and converts on delivery. So its workers need no
MXNet, and MXNet arrays are not pickled.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardloader import batchify, pickles
from shardloader.batchify.base import BatchifyFn, is_built_in
from shardloader.outputs.output import Converter
from shardloader.outputs.trees import Verbatim


class GivesMXNet:
    """The base of `shardloader.gluon.batchify`. `plain` is the function of the same name."""

    output = "mxnet"
    plain: Any

    def __call__(self, data: Sequence[Any]) -> Any:
        """The batch of these rows."""
        return Converter("mxnet")(numpy_twin(self.plain, marked=True)(data))

    def __repr__(self) -> str:
        return repr(self.plain)


def numpy_twin(fn: BatchifyFn, *, marked: bool) -> BatchifyFn:
    """`fn` without MXNet.

    GluonNLP leaves alone what `List` and users' own functions return. With `marked` they are
    wrapped to tell a `Converter` so.
    """
    if isinstance(fn, GivesMXNet) and type(fn).__call__ is GivesMXNet.__call__:
        fn = fn.plain
    if not is_built_in(fn):
        return _Marked(fn) if marked else fn
    if isinstance(fn, batchify.List):
        return _MarkedList() if marked else fn
    if not isinstance(fn, batchify.Tuple | batchify.Dict | batchify.NamedTuple):
        return fn
    twin: Any = copy.copy(fn)
    if isinstance(fn.fns, Mapping):
        twin.fns = {key: numpy_twin(part, marked=marked) for key, part in fn.fns.items()}
    else:
        twin.fns = tuple(numpy_twin(part, marked=marked) for part in fn.fns)
    return twin  # type: ignore[no-any-return]


@dataclass(frozen=True)
class _Marked:
    fn: BatchifyFn

    def __call__(self, rows: Sequence[Any]) -> Verbatim:
        return Verbatim(self.fn(rows))

    def __repr__(self) -> str:
        return getattr(self.fn, "__name__", None) or repr(self.fn)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickles.reduced("marked", self.fn)


class _MarkedList(batchify.List):
    """A `List` whose result is not converted. As a subclass, it leaves the other fields of a
    `Tuple` on the kernel's path."""

    def _batch(self, rows: Sequence[Any], name: str) -> Verbatim:
        return Verbatim(list(rows))

    def __reduce__(self) -> tuple[Any, ...]:
        return pickles.reduced("marked list")
