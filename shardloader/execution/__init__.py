"""Worker processes, their supervision, and the passing of values through shared memory."""

from shardloader.execution.crew import Crew, can_start_workers
from shardloader.execution.failures import Failure
from shardloader.execution.gauge import BufferStats, Gauge
from shardloader.execution.held import Held, Keep
from shardloader.execution.scene import empty, freeze, mark, section
from shardloader.execution.seeding import call_seeded, generators_kept
from shardloader.execution.sizing import RunSizer
from shardloader.execution.tasks import Task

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
