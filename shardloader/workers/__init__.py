"""Worker processes, their supervision, and the passing of values through shared memory."""

from shardloader.workers.crew import Crew, can_start_workers
from shardloader.workers.failures import Failure
from shardloader.workers.gauge import BufferStats, Gauge
from shardloader.workers.held import Held, Keep
from shardloader.workers.scene import empty, freeze, mark, section
from shardloader.workers.seeding import call_seeded, generators_kept
from shardloader.workers.sizing import RunSizer
from shardloader.workers.tasks import Task

__all__ = [
    "BufferStats",
    "Crew",
    "Failure",
    "Gauge",
    "Held",
    "Keep",
    "RunSizer",
    "Task",
    "call_seeded",
    "can_start_workers",
    "empty",
    "freeze",
    "generators_kept",
    "mark",
    "section",
]
