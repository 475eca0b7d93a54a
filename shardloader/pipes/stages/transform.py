"""The base of the stages that read one input."""

import copy
from collections.abc import Sequence
from typing import Any, ClassVar, Self, TypeVar

from shardloader.ordering import derive_seed
from shardloader.pipes.cursor import Cursor
from shardloader.pipes.errors import stray_stop
from shardloader.pipes.kinds import IterPipe

T = TypeVar("T")


class Transform(IterPipe[T]):
    #: It may run on each split of its input alone.
    splittable: ClassVar[bool] = True
    #: Its elements are its input's, so a declared spec holds for them too.
    keeps_elements: ClassVar[bool] = False

    source: IterPipe[Any]
    part: tuple[int, ...] = ()  # which split this is, so that splits draw different numbers

    def inputs(self) -> Sequence[IterPipe[Any]]:
        return (self.source,)

    def split(self, count: int, epoch: int = 0, multiple: int = 1) -> Sequence[IterPipe[T]]:
        pieces = self.source.split(count, epoch, multiple) if self.splittable else []
        if len(pieces) < 2:
            return [self]
        return [self._reading(piece, number) for number, piece in enumerate(pieces)]

    def _reading(self, piece: IterPipe[Any], number: int) -> Self:
        twin = copy.copy(self)
        twin.source, twin.part = piece, (*self.part, number)
        return twin

    def _known_spec(self) -> list[Any]:
        return self.source._known_spec() if self.keeps_elements else []


class TransformCursor(Cursor[Any]):
    def start(self) -> None:
        self.source = self.open(self.pipe.source)

    def seed_for(self, *parts: int | str) -> int:
        return derive_seed(self.epoch, *self.pipe.part, *parts)

    def _stopped(self, stop: StopIteration) -> None:
        if self._status == "open" and self.source._status == "open":
            error = stray_stop(stop)  # the input has not ended, so it cannot have come from there
            self._failed(error)
            raise error from stop
        super()._stopped(stop)
