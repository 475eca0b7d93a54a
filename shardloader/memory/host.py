"""This rank's share of the host's cores and memory."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from shardloader.memory.launch import bound_ranks, count, forked_ranks

# The model, the framework and a validation loader need the rest.
_MEMORY_SHARE = 0.25
_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def local_ranks() -> int:
    """How many ranks the launcher started on this host."""
    return forked_ranks() or bound_ranks() or 1


def available_cores() -> int:
    """This rank's share of the cores that affinity and the cgroup's quota allow."""
    total, own = os.cpu_count() or 1, _allowed_cores(0)
    # A launcher may have bound each rank to its share already, so what is divided is the cores
    # that the launcher had.
    if forked_ranks():
        shared = max(own, _allowed_cores(os.getppid()))
    else:
        shared = count("SLURM_CPUS_ON_NODE") or total
    quota = math.ceil(min(_cpu_quotas(), default=total))
    return max(min(own, min(shared, quota) // local_ranks()), 1)


def _allowed_cores(pid: int) -> int:
    try:
        return len(os.sched_getaffinity(pid))
    except (AttributeError, OSError):
        return os.cpu_count() or 1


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
