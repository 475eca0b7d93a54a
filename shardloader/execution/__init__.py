"""Executors, which run tasks inline, on threads or in processes, and the ordered dispatcher."""

from shardloader.execution.context import current_task, freeze, mark, section
from shardloader.execution.executor import Executor, InlineExecutor, ThreadExecutor
from shardloader.execution.failures import Failure
from shardloader.execution.future import Future, Keep, SharedValue
from shardloader.execution.gauge import BufferStats, Gauge
from shardloader.execution.ordered import OrderedDispatcher, ordered_map
from shardloader.execution.processes.executor import ProcessExecutor, can_start_workers
from shardloader.execution.seeding import call_seeded, generators_kept
from shardloader.execution.sizing import RunSizer

__all__ = [
    "BufferStats",
    "Executor",
    "Failure",
    "Future",
    "Gauge",
    "InlineExecutor",
    "Keep",
    "OrderedDispatcher",
    "ProcessExecutor",
    "RunSizer",
    "SharedValue",
    "ThreadExecutor",
    "call_seeded",
    "can_start_workers",
    "current_task",
    "freeze",
    "generators_kept",
    "mark",
    "ordered_map",
    "section",
]
