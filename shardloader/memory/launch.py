"""What launchers and process groups say about this process. Nothing is imported or started."""

import os
import re
import sys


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


def lightning_host_sizes() -> list[int]:
    """Under Lightning's own launch, each number of ranks a host that fits its variables. It gives
    the world size, the host's number and the rank on that host, and no more."""
    if "NODE_RANK" not in os.environ or os.environ.get("RANK"):
        return []
    world_size, host, local_rank = map(count, ("WORLD_SIZE", "NODE_RANK", "LOCAL_RANK"))
    sizes = range(local_rank + 1, world_size // (host + 1) + 1)
    given = count("LOCAL_WORLD_SIZE")
    return [size for size in sizes if world_size % size == 0 and given in (0, size)]


def srun_tasks() -> int:
    """The tasks of this `srun` on all hosts. An `sbatch` script has the job's SLURM_NTASKS too,
    though it is one process."""
    return count("SLURM_STEP_NUM_TASKS")


def forked_ranks() -> int:
    """This host's ranks under torchrun or Lightning, which inherit one affinity; else 0."""
    if given := count("LOCAL_WORLD_SIZE"):
        return given
    sizes = lightning_host_sizes()
    if sizes and os.environ.get("MASTER_ADDR", "localhost") not in ("localhost", "127.0.0.1"):
        gpus = cuda.device_count() if (cuda := sys.modules.get("torch.cuda")) else 0
        sizes = [size for size in sizes if size <= gpus] or sizes  # there may be other hosts
    return max(sizes, default=0)


def bound_ranks() -> int:
    """This host's ranks under Open MPI, MPICH or `srun`, which bind each to cores; else 0."""
    if given := count("OMPI_COMM_WORLD_LOCAL_SIZE") or count("MPI_LOCALNRANKS"):
        return given
    if not srun_tasks():
        return 0
    # "2(x3),1" is three hosts with two tasks, and then one with one.
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    hosts = [int(tasks) for tasks, times in groups for _ in range(int(times or 1))]
    host = count("SLURM_NODEID")
    return hosts[host] if host < len(hosts) else count("SLURM_NTASKS_PER_NODE")
