"""Loops over a pipe: which pass each reads, and how far it has come.

`iter(pipe)` begins a loop, and `pipe.cursor(epoch)` does not. A pipe remembers its last loop, from
which the next pass follows. If it reads a loader, that decides instead.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from shardloader.errors import ConfigError
from shardloader.execution.epochs import moves_on
from shardloader.pipes.errors import BufferFullError
from shardloader.pipes.pipe import Pipe, upstream
from shardloader.pipes.scope import Step


@dataclass
class Reading:
    """How a loop reads one loader."""

    #: The loader's epoch less the number of the pass, once the first has been opened.
    shift: int | None = None
    #: The batches of the first epoch that came before the loop.
    skipped: int = 0
    #: The one after the last that has been opened.
    next_epoch: int = 0
    #: The loader's position at the loop's start.
    origin: Any = None
    #: Its mark after the last batch that was read from it: a position, and the batches since.
    latest: Any = None


class Loop:
    """It holds no cursor, so that dropping one still ends its workers."""

    def __init__(self) -> None:
        self.epoch = self.taken = 0
        self.looks = 0  # the loops of one element that came just before it
        self.opening = self.finished = False
        #: By the id of each loader's stage.
        self.readings: dict[int, Reading] = {}
        #: Only if each element is one batch of a loader: its marks after the batches that are
        #: on their way, and after the last one that was delivered.
        self.trail: deque[Any] | None = None
        self.reached: Any = None
        #: Makes the error of a loop that cannot know where to start. It is raised only when an
        #: element is asked for, since a state may yet be loaded.
        self.refusal: Callable[[], Exception] | None = None
        #: What a refused loop has put off until then.
        self.on_restore: list[Callable[[], None]] = []

    def refuse(self, error: Exception) -> None:
        self.refusal = partial(type(error), str(error))

    def counting(self, step: Step) -> Step:
        """The step of the loop's own cursor. Without a trail, the count matters only up to 2."""

        def counted(cursor: Any) -> Any:
            if self.refusal:
                raise self.refusal()
            try:
                item = step(cursor)
            except (StopIteration, BufferFullError):
                raise
            except Exception:
                self.taken += 1
                self.reached = self.trail.popleft() if self.trail else self.reached
                raise
            self.taken += 1
            if self.trail:
                self.reached = self.trail.popleft()
            elif self.taken > 1 and self.trail is None and cursor._status == "open":
                cursor._step = step
            return item

        return counted

    def saved(self, pipe: Pipe) -> dict[int, tuple[Any, ...]]:
        """What a state needs of the readings, by the place of each stage."""
        found = enumerate(self.readings.get(id(stage)) for stage in upstream([pipe]))
        return {place: (own.shift, own.skipped, own.next_epoch) for place, own in found if own}

    def restore(self, pipe: Pipe, captured: dict[str, Any]) -> None:
        """Become the loop that a state was saved in."""
        self.epoch, self.taken, self.finished = captured["epoch"], captured["delivered"], False
        self.refusal = None
        while self.on_restore:
            self.on_restore.pop()()
        # Nothing tells the positions after the elements that wait in restored buffers.
        self.trail = None if self.trail is None or pipe.inputs() else deque()
        self.reached, saved = None, captured.get("readings", {})
        for place, stage in enumerate(upstream([pipe])):
            if place in saved or id(stage) in self.readings:
                reading = self.readings.setdefault(id(stage), Reading())
                vars(reading).update(vars(Reading(*saved.get(place, [0]))))


def next_loop(pipe: Pipe) -> Loop:
    """The loop that `iter(pipe)` begins. The children of a fork share their loops."""
    stages = _streams(pipe)
    children: list[Any] = [stage for stage in stages if stage._hub]
    owner = children[0]._hub if children else pipe
    last: Loop | None = owner._cache.get("loop")
    if last and children and all(c._is_awaited() for c in children if c._hub is owner):
        return last
    loop, shuffled = Loop(), any(stage._shuffles for stage in stages)
    ranks = max(stage._division()[1] for stage in stages)
    begun = (stage._begin_loop(loop, shuffled, ranks) for stage in stages)
    if epochs := [epoch for epoch in begun if epoch is not None]:
        loop.epoch = max(epochs)
        loop.trail = deque() if all(stage._in_step for stage in stages) else None
    elif last and last.refusal:
        loop.refusal = last.refusal
    elif last and (last.finished or not last.taken):
        loop.epoch, loop.looks = last.epoch + last.finished, 0 if last.finished else last.looks
    elif last:
        loop.looks = last.looks + 1 if last.taken == 1 else 0
        advice = "loop over pipe.cursor(epoch), or end each pass with take()"
        may_move = (shuffled or ranks == 1) and not any(stage._shared for stage in stages)
        try:
            loop.epoch = last.epoch + (may_move and moves_on(loop.looks, ranks, advice))
        except ConfigError as error:
            loop.refuse(error)
    owner._cache["loop"] = loop
    return loop


def _streams(pipe: Pipe) -> list[Pipe]:
    """The stages that a pass opens, inputs first. What `to_map` holds is read only once."""
    stages, wanted = upstream([pipe]), {id(pipe)}
    for stage in reversed(stages):
        if id(stage) in wanted and stage.kind == "iter":
            wanted.update(map(id, stage.inputs()))
    return [stage for stage in stages if id(stage) in wanted]
