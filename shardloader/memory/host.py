"""This process's place in its job, as launchers tell it, and its share of the host's cores and
memory. No framework is imported or started."""

import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from shardloader.errors import ConfigError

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
    quota = min(_cpu_quota(), total)
    return max(min(own, min(shared, math.ceil(quota)) // local_ranks()), 1)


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


@cache
def _cpu_quota() -> float:
    quotas = [math.inf]
    for folder in _cgroup_folders("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                words = " ".join((folder / name).read_text() for name in names).split()
                quota, period = map(int, words)
                if quota > 0:
                    quotas.append(quota / period)
    return min(quotas)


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


# The variables that hold the number of tasks and this task's number. mpirun may run under srun.
_TASKS = {
    "OMPI_COMM_WORLD_SIZE": "OMPI_COMM_WORLD_RANK",
    "MV2_COMM_WORLD_SIZE": "MV2_COMM_WORLD_RANK",
    "PMI_SIZE": "PMI_RANK",
    "SLURM_STEP_NUM_TASKS": "SLURM_PROCID",
}
_MPI_LOCAL_SIZES = "OMPI_COMM_WORLD_LOCAL_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"


def process_group() -> tuple[int, int] | None:
    """The rank and world size of torch.distributed or jax.distributed, once either is set up."""
    torch = sys.modules.get("torch.distributed")
    if torch and hasattr(torch, "is_initialized") and torch.is_initialized():
        return torch.get_rank(), torch.get_world_size()
    # JAX's public functions would start its backend, after which `initialize` is refused.
    jax = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    if jax and jax.client is not None:
        return jax.process_id, jax.num_processes
    return None


def count(name: str) -> int:
    """An environment variable as a number, or 0."""
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else 0


def task_variables() -> tuple[str, str] | None:
    """Under `srun` or `mpirun`, the names of the variables with the rank and the world size. An
    `sbatch` script has the job's SLURM_NTASKS too, though it is one process."""
    return next(((rank, size) for size, rank in _TASKS.items() if count(size)), None)


def processes() -> int:
    """How many processes this job has, by any launcher."""
    if group := process_group():
        return group[1]
    names = task_variables()
    return count("WORLD_SIZE") or (count(names[1]) if names else 1)


def refuse_copies(reader: str, advice: str) -> None:
    """Call this where the user has not said how the data is divided, and nothing divides it."""
    if (total := processes()) > 1:
        raise ConfigError(
            f"this job has {total} processes, and {reader} would give each of them the same data; "
            f"{advice}"
        )


def lightning_host_sizes() -> list[int]:
    """Under Lightning's own launch, each number of ranks a host that fits its variables. It gives
    the world size, the host's number and the rank on that host, and no more."""
    if "NODE_RANK" not in os.environ or os.environ.get("RANK"):
        return []
    world_size, host, local_rank = map(count, ("WORLD_SIZE", "NODE_RANK", "LOCAL_RANK"))
    sizes = range(local_rank + 1, world_size // (host + 1) + 1)
    given = count("LOCAL_WORLD_SIZE")
    return [size for size in sizes if world_size % size == 0 and given in (0, size)]


def forked_ranks() -> int:
    """This host's ranks under a launcher whose processes inherit one affinity; else 0."""
    if given := count("LOCAL_WORLD_SIZE") or count("LOCAL_SIZE"):  # torchrun's, and DeepSpeed's
        return given
    sizes = lightning_host_sizes()
    if sizes and os.environ.get("MASTER_ADDR", "localhost") not in ("localhost", "127.0.0.1"):
        gpus = cuda.device_count() if (cuda := sys.modules.get("torch.cuda")) else 0
        sizes = [size for size in sizes if size <= gpus] or sizes  # there may be other hosts
    return max(sizes, default=0) or _spawned_ranks()


def _spawned_ranks() -> int:
    """`mp.spawn` and Lightning's `ddp_spawn` set no variable, so this counts the processes that
    `multiprocessing` has started beside this one. Their command lines end alike."""
    module = sys.modules.get("multiprocessing")
    if not (module and module.parent_process()):
        return 0
    import psutil

    alike, group = 0, process_group()
    with suppress(psutil.Error):
        own = psutil.Process().cmdline()[-1:]
        for sibling in psutil.Process(os.getppid()).children():
            with suppress(psutil.Error):  # it has ended
                alike += sibling.cmdline()[-1:] == own
    return min(alike, group[1]) if group else alike


def bound_ranks() -> int:
    """This host's ranks under Open MPI, MPICH or `srun`, which bind each to cores; else 0."""
    if given := next(filter(None, map(count, _MPI_LOCAL_SIZES)), 0):
        return given
    if not count("SLURM_STEP_NUM_TASKS"):
        return 0
    # "2(x3),1" is three hosts with two tasks, and then one with one.
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    hosts = [int(tasks) for tasks, times in groups for _ in range(int(times or 1))]
    host = count("SLURM_NODEID")
    return hosts[host] if host < len(hosts) else count("SLURM_NTASKS_PER_NODE")
