"""A loop's hold on a stream. It finds this process's rank, and warns of how the loop is run."""

import logging
import threading
import warnings
from functools import partial
from typing import Any

from shardloader.errors import CheckpointError, ShardloaderError
from shardloader.formats.info import some_of
from shardloader.loader.spec import LoaderSpec
from shardloader.loader.stream import BatchStream
from shardloader.memory.launch import process_group
from shardloader.plan.position import Position, saved_order, saved_unmeasured
from shardloader.plan.ranks import RankInfo, find_rank
from shardloader.plan.schedule import NO_BATCHES

# A program often looks at a few batches before it makes its process group. So the group is looked
# for before each of the first batches, and after them before each run.
_WATCHED_BATCHES = 16

_log = logging.getLogger("shardloader")


class LoaderCursor:
    def __init__(self, spec: LoaderSpec, position: Position) -> None:
        self.spec, self._ranks = spec, spec.options.ranks
        rank = partial(find_rank, self._ranks, counting=True)
        self.stream = BatchStream(spec, spec.schedule, position, rank, warn=_warn_of_shortage)
        self._expects_main = threading.current_thread() is threading.main_thread()
        self._origin = position  # where this pass began
        self._awaits_group = self._ranks._automatic
        self._watched = _WATCHED_BATCHES if self._awaits_group else 0
        self._wrong_split = self._streamed = False

    def move_to(self, position: Position) -> None:
        self.find_rank_again()
        self._origin, self._wrong_split = position, False
        self.stream.move_to(position)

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
        position = position or self.stream.settled_position()
        unmeasured = self.spec.unmeasured() if position.splits else []
        return self.spec.schedule.save(position, self.spec.fingerprint().without(unmeasured))

    def load_state_dict(self, state: Any, allow_changes: bool = False) -> None:
        self.find_rank_again()
        self.stream.identify()
        before, schedule, then = self.spec, self.spec.schedule, saved_unmeasured(state)
        spec = before.in_order(saved_order(state))
        position = schedule.restore(state, spec.fingerprint().without(then), allow_changes)
        self.stream.ask(lambda rank, _: schedule.check(position, rank))
        self.use(spec)
        if position.splits and (now := self.stream.ask(lambda _, r: spec.unmeasured(r))) != then:
            self.use(before)
            raise CheckpointError(
                f"the lengths of the rows in {some_of(sorted({*now} ^ {*then}))} could be read "
                "either now or when the checkpoint was saved, but not both times, so the rest of "
                "the epoch has other batches; put the files back as they were, or start the epoch "
                "afresh with set_epoch. After `shardloader index`, a bad shard loses only its rows"
            )
        self.move_to(position)

    def use(self, spec: LoaderSpec) -> None:
        """Go on with the same settings in another order."""
        if spec is not self.spec:
            self.stream.close()
            self.spec = self.stream.spec = spec

    def length(self, position: Position | None = None) -> int:
        self.stream.if_idle(self.find_rank_again)
        position = position or self.stream.position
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
        return self.stream.next(self.before_batch)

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
        if not (self.stream.prefetching or self.stream.finished):
            self._before_start()
        self._watched -= 1
        return self._watched >= 0

    def _before_start(self) -> None:
        if not self._streamed:
            find_rank(self._ranks)  # refuses a rank that was only guessed, for len()
            self._streamed = True
        elsewhere = threading.current_thread() is not threading.main_thread()
        if self._expects_main and elsewhere and self.spec.seeds_inline:
            self._expects_main = False
            _log.warning(
                "a loader seeds the global generators for your functions, here on another thread "
                "than the one that made it, which upsets the draws of both; give each tier a "
                "worker, or read it through loader.pipe.prefetch()"
            )


def _warn_of_shortage(shortage: str) -> None:
    if shortage == NO_BATCHES:
        _log.warning(shortage)
    else:
        warnings.warn(shortage, RuntimeWarning, stacklevel=2)
