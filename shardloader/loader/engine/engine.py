"""The engine: a job at work, with its workers, its planner and its schedule."""

import weakref
from collections.abc import Iterable

from shardloader.columns import Allocator
from shardloader.execution import Future
from shardloader.loader.engine.batch_queue import BatchQueue
from shardloader.loader.engine.job import Job, Opened
from shardloader.loader.engine.schedule import Portion, Schedule
from shardloader.loader.engine.stats import Counters
from shardloader.loader.engine.workers import Workers
from shardloader.plan.position import Position


class Engine:
    """No thread refers to it, so its workers end as soon as it is dropped."""

    def __init__(self, job: Job, counters: Counters | None = None) -> None:
        self.job = job
        self.workers = Workers(job.options, job.context, counters or Counters())
        self.planner = job.planner(self.workers)
        self.schedule: Schedule = (job.schedule_type or Schedule)(job, self.planner, self.workers)
        self._last_opened: dict[tuple[int, int], Future[Opened]] = {}
        self._queues: weakref.WeakSet[BatchQueue] = weakref.WeakSet()
        self.close = weakref.finalize(self, _close, self._queues, self.workers)

    def stream(self, position: Position, allocator: Allocator) -> BatchQueue:
        """Every batch from `position` on, epoch after epoch."""
        portions, opener = self.schedule.stream(position)
        queue = BatchQueue(
            self.workers, self.job, self.planner, portions, position.epoch, opener, allocator
        )
        self._queues.add(queue)
        queue.start()
        return queue

    def portions(self, position: Position) -> list[Portion]:
        """What is left of the epoch for this rank, to be made in any order by `batches_of`."""
        self.planner.prepare(position.epoch)
        portions = self.schedule.portions(position)
        return [part._replace(ending=None) for part in portions if part.window is not None]

    def batches_of(self, portion: Portion, allocator: Allocator) -> BatchQueue:
        """Several of these may be read in turn, so none has a dispatcher's thread. Each keeps the
        engine alive."""
        planner, portions = self.planner, iter([portion])
        return BatchQueue(
            self.workers,
            self.job,
            planner,
            portions,
            portion.epoch,
            self._open_once,
            allocator,
            threaded=False,
        )

    def _open_once(self, epoch: int, window: int) -> Future[Opened]:
        """Portions that follow each other often share a window, which is then planned only once."""
        if (opening := self._last_opened.get((epoch, window))) is None:
            self._last_opened = {}
            (opening := self.planner.open(epoch, window)).result()
            self._last_opened = {(epoch, window): opening}
        return opening


def _close(queues: Iterable[BatchQueue], workers: Workers) -> None:
    for queue in list(queues):
        queue.close()
    workers.close()
