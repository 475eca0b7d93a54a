"""From an indexed pipe to a stream, in a sampler's order."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shardloader.execution.epochs import division_of, epoch_taker, tell_pass
from shardloader.execution.generators import call_seeded, generators_kept
from shardloader.legacy.pipes import Revised
from shardloader.ordering import derive_seed, kept_apart
from shardloader.pipes import cursor
from shardloader.pipes.kinds import IterPipe, MapPipe
from shardloader.pipes.pipe import Pipe, function_name
from shardloader.pipes.spec import stand_in
from shardloader.pipes.stages.sources.iterable import (
    SLICEABLE,
    differs_by_epoch,
    iterable,
    spans,
)
from shardloader.pipes.stages.transform import OneToOne, TransformCursor


def is_pure(sampler: Any) -> bool:
    """Whether its order can be worked out again, and so need not be saved."""
    return sampler is None or hasattr(sampler, "for_epoch") or isinstance(sampler, SLICEABLE)


def order_of(sampler: Any, epoch: int, seed: int, apart: bool) -> Sequence[Any]:
    """One whole pass of a sampler."""
    if hasattr(sampler, "for_epoch"):
        return sampler.for_epoch(epoch, seed)  # type: ignore[no-any-return]
    if isinstance(sampler, SLICEABLE):
        return sampler.tolist() if isinstance(sampler, np.ndarray) else sampler
    with generators_kept():
        return call_seeded(kept_apart(derive_seed(seed, epoch), apart), list, sampler)


def _read(source: MapPipe[Any], index: Any, probing: bool) -> Any:
    item = source.__getitems__(index) if type(index) is list else source[index]
    return stand_in(item) if probing else item


class Reader(Revised, IterPipe[Any]):
    settings = ("seed",)

    def __init__(self, source: MapPipe[Any], sampler: Any, seed: int) -> None:
        self.source, self.seed = source, self._resolve_seed(seed)
        self.sampler: Any = sampler
        self.current = True

    def inputs(self) -> Sequence[Pipe]:
        return (self.source,)

    def extra_repr(self) -> str:
        return "" if self.sampler is None else function_name(self.sampler)

    def __len__(self) -> int:
        return len(self.source if self.sampler is None else self.sampler)

    def order(self, epoch: int) -> Sequence[Any]:
        if self.sampler is None:
            return self.source.indices()
        if self.current and (taker := epoch_taker(self.sampler)) is not None:
            tell_pass(taker, epoch, self._cache)
        return order_of(self.sampler, epoch, self.seed, self.current)

    def split(self, count: int, epoch: int = 0, multiple: int = 1) -> Sequence[IterPipe[Any]]:
        if not is_pure(self.sampler):
            return [self]
        order = self.order(epoch)
        cuts = enumerate(spans(len(order), count, multiple))
        return [self._with(sampler=order[cut], _split=(*self._split, n)) for n, cut in cuts]

    @property
    def _shuffles(self) -> bool:  # type: ignore[override]
        return differs_by_epoch(self.sampler) or not is_pure(self.sampler)

    def _division(self) -> tuple[int, int]:
        return division_of(self.sampler)

    def _known_spec(self) -> list[Any]:
        return self.source._known_spec() if self.sampler is None else []

    class Cursor(cursor.Cursor[Any]):
        def start(self) -> None:
            self.order: Sequence[Any] | None = None

        def next(self) -> Any:
            if self.order is None:
                self.order = self.pipe.order(self.epoch)
            if self._delivered >= len(self.order):
                raise StopIteration
            probing = self._scope.probe is not None
            return _read(self.pipe.source, self.order[self._delivered], probing)

        def get_state(self) -> dict[str, Any]:
            return {} if is_pure(self.pipe.sampler) else {"order": self.order}


class Lookup(OneToOne):
    """Reads a map pipe at indices that come as a stream, which may be endless."""

    def __init__(self, indices: Any, table: MapPipe[Any]) -> None:
        self.source, self.table = iterable(indices), table

    def inputs(self) -> Sequence[Any]:
        return (self.table, self.source)

    class Cursor(TransformCursor):
        def next(self) -> Any:
            return _read(self.pipe.table, next(self.source), self._scope.probe is not None)
