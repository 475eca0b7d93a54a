"""This rank's share of the host's cores and memory."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

# Set by torchrun, Open MPI, MPICH and Slurm, in that order.
_LOCAL_RANK_COUNTS = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_NTASKS_PER_NODE",
)
# The model, the framework and a validation loader need the rest.
_MEMORY_SHARE = 0.25
_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def local_ranks() -> int:
    """How many ranks the launcher started on this host."""
    for name in _LOCAL_RANK_COUNTS:
        value = os.environ.get(name, "")
        if value.isdecimal() and int(value) > 0:
            return int(value)
    return 1


def available_cores() -> int:
    """The cores that affinity and the cgroup's quota allow, shared among the host's ranks."""
    total = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else total
    return max(min(allowed, math.ceil(min(_cpu_quotas(), default=total))) // local_ranks(), 1)


def default_budget() -> int:
    """The bytes that a loader's cache and prefetch may use unless told otherwise."""
    return int(_memory_limit() * _MEMORY_SHARE) // local_ranks()


@cache
def _memory_limit() -> int:
    import psutil

    limits = [int(psutil.virtual_memory().total)]
    for folder in _cgroup_folders("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                limits.append(int((folder / name).read_text()))
    return min(limits)


def _cpu_quotas() -> Iterator[float]:
    for folder in _cgroup_folders("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                words = " ".join((folder / name).read_text() for name in names).split()
                quota, period = map(int, words)
                if quota > 0:
                    yield quota / period


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it, in version 1 or 2: the tightest one binds."""
    try:
        lines = _MEMBERSHIP.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for level in (group, *group.parents):
                yield _CGROUPS / controllers / level
