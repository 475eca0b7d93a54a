"""A loader's position: where each loop begins, and on which rank."""

import logging
import threading
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

from shardloader.errors import CheckpointError, ShardloaderError
from shardloader.execution.generators import on_another_thread, on_main_thread
from shardloader.loader.spec import LoaderSpec
from shardloader.loader.stream import BatchStream
from shardloader.memory.host import process_group
from shardloader.plan.position import Position, saved_order, saved_tail, saved_unread
from shardloader.plan.ranks import RankInfo, Ranks, find_rank
from shardloader.plan.schedule import Ending
from shardloader.plan.steps.stages import at_step, step_of

# A program often looks at a few batches before it makes its process group. So the group is looked
# for before each of the first batches, and after them before each run.
_WATCHED_BATCHES = 16

_WORKERS = (
    "give it workers=(1, 1), or for sl.DatasetLoader num_dataset_workers=1, num_batch_workers=1 "
    "and a file_sampler of shardloader's"
)
_NO_WORKERS = (
    "the dataset or a function has changed, and {} cannot be pickled for new workers, so this "
    "process now makes all batches, which is slower; leave open files out in __getstate__"
)

T = TypeVar("T")
_log = logging.getLogger("shardloader")


class Progress(NamedTuple):
    """How far the last loop has come from its `origin`, with the batches that it has `taken`."""

    origin: Position
    position: Position
    taken: int
    #: False behind a pipe's buffers, where only the position's epoch is right.
    exact: bool = True


class IteratorState:
    """An iterator that is not open has ended, or has been overtaken."""

    open, ended = True, False


class LoaderCursor:
    """Moves a `BatchStream` from loop to loop, finds its rank, and saves and restores its position.
    It `watches` the user's objects for changes, unless another cursor does that for it."""

    def __init__(self, spec: LoaderSpec, position: Position, watches: bool = True) -> None:
        self.spec = spec = spec.at(position)
        rank = partial(find_rank, self._ranks, counting=True)
        self.stream = BatchStream(spec, spec.schedule, position, rank, warn=_warn_of_shortage)
        self.made_on_main = threading.current_thread() is threading.main_thread()
        self.iterator = IteratorState()
        #: Set while the last loop is one over `loader.pipe`.
        self._pipe_progress: Callable[[], Progress] | None = None
        #: For each open `loader.pipe.cursor()`, where the loader stood when it began.
        self.pipe_cursors: dict[object, Position] = {}
        self._origin = position  # where this loop began
        self._looks = 0  # the loops of one batch that came just before it
        self._awaits_group = self._ranks._automatic
        self._watched = _WATCHED_BATCHES if self._awaits_group else 0
        self._wrong_split = self._streamed = False
        self._user_objects = spec.user_objects() if watches else None
        #: Counts the loops before which the user had changed the data or a function.
        self.changes = 0

    @property
    def _ranks(self) -> Ranks:
        return self.spec.options.ranks

    def progress(self) -> Progress:
        origin, here = self._origin, self.stream.position
        if self._pipe_progress and here == origin:
            return self._pipe_progress()
        taken = sum(steps for _, steps in here.splits) - sum(steps for _, steps in origin.splits)
        return Progress(origin, here, taken)

    def follow(self, progress: Callable[[], Progress]) -> None:
        """Take the position from a loop over `loader.pipe`, until the loader itself moves."""
        self._origin, self._pipe_progress = self.stream.position, progress

    @property
    def position(self) -> Position:
        """After the last batch that was delivered, by the loader or by a loop over its pipe."""
        if not (progress := self.progress()).exact:
            raise _behind_pipe("is being read through stages that regroup or hold its batches")
        return progress.position

    def begin(self, shuffled: bool = False, parts: int = 1) -> Position:
        """Go to where the next loop starts. A pipe may add a shuffle, or divide it in `parts`."""
        start, looks = self._next_start(shuffled, parts)
        self.follow_changes()
        if self._user_objects and self.spec.options.total_steps is None:
            self._user_objects.begin_epoch(self.spec.context, self.spec.options.seed, start.epoch)
        self.move_to(start, looks)
        return start

    def follow_changes(self) -> None:
        """End the workers if their copies, and what they have made ahead, are out of date."""
        if not (self._user_objects and self._user_objects.changed()):
            return
        self.end_finished_iterator()
        self.stream.close()
        self.changes += 1
        if self.spec.options.executor == "processes" and (name := self._user_objects.unpicklable):
            self.spec.options = replace(self.spec.options, workers=(0, 0))
            warnings.warn(_NO_WORKERS.format(name), RuntimeWarning, stacklevel=2)

    def _next_start(self, shuffled: bool, parts: int) -> tuple[Position, int]:
        """Where the next loop starts, and how many loops in a row before it took only one batch."""
        self.find_rank_again()
        self.stream.settled_position()
        origin, here, taken, exact = self.progress()
        if (steps := self.spec.options.steps) and steps.total is not None:
            here = origin if taken == 1 and not exact else self.position
            return here if here == origin else at_step(here, steps, step_of(here, steps)[0]), 0
        if not (taken and here.splits):
            return here, self._looks if here == origin else 0
        from shardloader.execution.epochs import moves_on

        looks = self._looks + 1 if taken == 1 else 0
        advice = "call loader.set_epoch(epoch) on every rank before each loop"
        ranks = max(here.splits[-1][0], parts, self.spec.division[1])
        if (shuffled or self.spec.shuffle) and moves_on(looks, ranks, advice):
            return Position(here.epoch + 1), looks
        return origin if looks else Position(here.epoch), looks

    def set_epoch(self, epoch: int) -> None:
        """A restored position in that epoch is kept, also after a look at one batch."""
        self.find_rank_again()
        origin, here, taken, _ = self.progress()
        kept = origin.epoch == here.epoch == epoch and taken <= 1
        self.move_to(origin if kept else Position(epoch))

    def move_to(self, position: Position, looks: int = 0) -> None:
        self.end_finished_iterator()
        self.find_rank_again()
        self._origin, self._looks, self._wrong_split = position, looks, False
        self._pipe_progress = None
        self.use(self.spec.at(position))
        self.stream.move_to(position)

    def end_finished_iterator(self) -> None:
        if self.stream.finished:
            self.iterator.open, self.iterator.ended = False, True

    def find_rank_again(self) -> None:
        """A length or a batch is often asked for before the process group is made. Ranks cannot
        know what the others took meanwhile, so each goes back to where its pass began."""
        stream, rank = self.stream, self.stream.rank_in_use
        if rank is None or not self._ranks._automatic:
            return
        if self._streamed and rank.world_size > 1 and not process_group():
            return  # a group that has ended leaves the split as it is
        if rank != find_rank(self._ranks, counting=True):
            stream.close()
            if not stream.finished and stream.position != self._origin:
                stream.move_to(self._origin)
                self._wrong_split = True

    def state_dict(self, position: Position | None = None) -> dict[str, Any]:
        self.stream.if_idle(self.find_rank_again)
        self.stream.if_idle(self.stream.identify)
        if position is None:
            self.stream.settled_position()
            if (position := self.position) in list(self.pipe_cursors.values()):
                raise _behind_pipe("stays where it is while pipe.cursor() reads it")
        unread = self.spec.unread() if position.splits else None
        if unread is not None and find_rank(self._ranks, counting=True).world_size > 1:
            unread = None  # One rank's state restores all, which read other windows.
        return self.spec.schedule.save(position, self.spec.fingerprint().with_unread(unread))

    def load_state_dict(self, state: Any, allow_changes: bool = False) -> None:
        self.find_rank_again()
        self.stream.identify()
        before, schedule, then = self.spec, self.spec.schedule, saved_unread(state)
        spec = before.in_order(saved_order(state)).with_tail(saved_tail(state))
        position = schedule.restore(state, spec.fingerprint().with_unread(then), allow_changes)
        self.stream.ask(lambda rank, _: schedule.check(position, rank))
        self.use(spec)
        try:
            if position.splits and spec.unread() is not None:
                self.use(spec := spec.at(position))
                self.stream.ask(partial(spec.check_unread, then, position))
        except CheckpointError:
            self.use(before)
            raise
        self.move_to(position)

    def use(self, spec: LoaderSpec) -> None:
        """Go on with a copy of the spec that a checkpoint has given other rules or another tail."""
        if spec is not self.spec:
            self.spec = spec
            self.stream.use(spec, partial(find_rank, self._ranks, counting=True))

    def length(self, position: Position | None = None) -> int:
        self.stream.if_idle(self.find_rank_again)
        position = position or self.progress().position
        return self.stream.ask(partial(self.spec.schedule.length, position), position.epoch)

    def total(self, epoch: int) -> tuple[RankInfo, int]:
        """This rank, and the epoch's batches over all ranks."""

        def question(rank: RankInfo, reader: Any) -> tuple[RankInfo, int]:
            if self.spec.options.steps:
                return rank, rank.world_size * self.spec.schedule.length(
                    Position(epoch), rank, reader
                )
            return rank, int(reader.counts(epoch).batches.sum())

        return self.stream.ask(question, epoch)

    def __iter__(self) -> "LoaderCursor":
        return self

    def __next__(self) -> Any:
        return self.call(self.stream.next)

    def call(self, step: Callable[[Callable[[], bool]], T]) -> T:
        """Call the stream's `next` or `refill`, which may run the user's functions here."""
        if self.made_on_main and self.spec.seeds_inline and not on_main_thread():
            with on_another_thread("this loader", _WORKERS):
                return step(self.before_batch)
        return step(self.before_batch)

    def before_batch(self) -> bool:
        """Called when no batch is ready. Returns whether it wants to be called for the next too."""
        if self._awaits_group and process_group():
            self._awaits_group, self._watched = False, 0
            self.find_rank_again()
        if self._wrong_split:
            raise ShardloaderError(
                "this loop took batches before the process group was made, so the ranks would not "
                "agree on what is left; start a new loop over the loader, or make the group first"
            )
        if not (self._streamed or self.stream.finished):
            find_rank(self._ranks)  # refuses a rank that was only guessed, for len()
            self._streamed = True
        self._watched -= 1
        return self._watched >= 0


def _behind_pipe(fact: str) -> CheckpointError:
    return CheckpointError(
        f"the loader {fact}, so its own position does not tell what has been delivered; save and "
        "load the state of the pipe's cursor, or move the loader with set_epoch or seek"
    )


def _warn_of_shortage(ending: Ending) -> None:
    if ending.empty:
        _log.warning("an epoch has no batches: the recipe drops every row")
    elif ending.shortage:
        warnings.warn(ending.shortage, RuntimeWarning, stacklevel=2)
