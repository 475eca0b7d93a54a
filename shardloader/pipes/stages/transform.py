"""The base of the stages that read one input."""

from collections.abc import Sequence
from typing import Any, ClassVar

from shardloader.ordering import derive_seed
from shardloader.pipes.cursor import Cursor
from shardloader.pipes.errors import stray_stop
from shardloader.pipes.kinds import IterPipe


class Transform(IterPipe[Any]):
    #: It may run on each split of its input alone.
    splittable: ClassVar[bool] = True
    #: Its elements are its input's, so a declared spec holds for them too.
    keeps_elements: ClassVar[bool] = False

    source: IterPipe[Any]
    part: tuple[int, ...] = ()  # which split this is, so that splits draw different numbers

    def inputs(self) -> Sequence[IterPipe[Any]]:
        return (self.source,)

    def split(self, count: int, epoch: int = 0, multiple: int = 1) -> Sequence[IterPipe[Any]]:
        pieces = self.source.split(count, epoch, multiple) if self.splittable else []
        if len(pieces) < 2:
            return [self]
        return [self._with(source=piece, part=(*self.part, n)) for n, piece in enumerate(pieces)]

    def _known_spec(self) -> list[Any]:
        return self.source._known_spec() if self.keeps_elements else []


class OneToOne(Transform):
    """A stage that gives as many elements as it reads."""

    def __len__(self) -> int:
        return len(self.source)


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
