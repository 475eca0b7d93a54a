import os

import pytest

import shardloader as sl
from shardloader.memory import host

SBATCH = "SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_NTASKS_PER_NODE=4"
SRUN = (
    "SLURM_PROCID=1 SLURM_NTASKS=13 SLURM_STEP_NUM_TASKS=13 SLURM_STEP_TASKS_PER_NODE=4(x3),1 "
    "SLURM_NODEID=2"
)


@pytest.fixture
def launched(monkeypatch):
    def set_variables(text):
        for name, value in (pair.split("=") for pair in text.split()):
            monkeypatch.setenv(name, value)

    return set_variables


@pytest.mark.parametrize(
    ("variables", "rows"),
    [
        ("NODE_RANK=0 LOCAL_RANK=1 WORLD_SIZE=4", [3, 4, 5]),
        ("NODE_RANK=1 LOCAL_RANK=1 WORLD_SIZE=4", [9, 10, 11]),
        (f"{SRUN} RANK=2 WORLD_SIZE=4", [6, 7, 8]),
        (SBATCH, list(range(12))),
    ],
)
def test_the_rank_is_the_launchers(write, column, launched, variables, rows):
    launched(variables)
    assert column(sl.load(write([12]), 1, workers=0)) == rows


def test_a_rank_that_lightning_leaves_open_has_a_length_but_no_batches(write, launched):
    launched("NODE_RANK=1 LOCAL_RANK=1 WORLD_SIZE=12")
    loader = sl.load(write([24]), 1, workers=0)
    assert len(loader) == 2
    with pytest.raises(sl.ConfigError, match="has no rank"):
        list(loader)


def test_the_tasks_of_a_plain_srun_stay_whole_with_one_warning(write, column, launched):
    launched(SRUN)
    loader = sl.load(folder := write([12]), 1, workers=0)
    with pytest.warns(RuntimeWarning, match="process group, or RANK and WORLD_SIZE") as caught:
        assert column(loader) == column(loader) == list(range(12))
    assert len(caught) == 1
    assert len(list(sl.load(folder, 1, workers=0, ranks=None))) == 12


@pytest.mark.parametrize(
    ("variables", "own", "parents", "ranks", "cores"),
    [
        (SBATCH, 64, 64, 1, 64),
        (SRUN, 16, 64, 4, 16),
        (f"{SRUN} SLURM_CPUS_ON_NODE=16", 16, 16, 4, 4),
        (f"{SRUN} SLURM_NODEID=3", 16, 64, 1, 16),
        (f"{SRUN} LOCAL_WORLD_SIZE=2", 16, 16, 2, 8),
        ("OMPI_COMM_WORLD_LOCAL_SIZE=2", 32, 64, 2, 32),
        ("MPI_LOCALNRANKS=2", 64, 64, 2, 32),
        ("LOCAL_WORLD_SIZE=8", 8, 64, 8, 8),
        ("NODE_RANK=0 LOCAL_RANK=1 WORLD_SIZE=4 MASTER_ADDR=127.0.0.1", 64, 64, 4, 16),
        ("NODE_RANK=1 LOCAL_RANK=1 WORLD_SIZE=4", 64, 64, 2, 32),
    ],
)
def test_a_hosts_cores_are_divided_once(
    monkeypatch, launched, variables, own, parents, ranks, cores
):
    launched(variables)
    monkeypatch.setattr(host, "_cpu_quotas", list)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(parents if pid else own))
    assert (host.local_ranks(), host.available_cores()) == (ranks, cores)


def test_workers_keep_jax_off_the_trainers_accelerator(write, launched):
    launched("JAX_PLATFORMS=tpu")
    platform = {"batch_transform": lambda batch: os.environ["JAX_PLATFORMS"]}
    with sl.load(write([2]), 2, workers=(0, 1), **platform) as loader:
        assert list(loader) == ["cpu"]
