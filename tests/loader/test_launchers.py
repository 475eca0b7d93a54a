import os
import pickle
import re
import subprocess
import sys

import pytest

import shardloader as sl
from shardloader import pipes
from shardloader.memory import host

SBATCH = "SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_NTASKS_PER_NODE=4"
SRUN = (
    "SLURM_PROCID=1 SLURM_NTASKS=13 SLURM_STEP_NUM_TASKS=13 SLURM_STEP_TASKS_PER_NODE=4(x3),1 "
    "SLURM_NODEID=2"
)
MPIRUN = "OMPI_COMM_WORLD_SIZE=13 OMPI_COMM_WORLD_RANK=1 SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=0"
SPAWNED = """
import multiprocessing, os

def report(barrier):
    from shardloader.memory.host import local_ranks

    barrier.wait()
    os.write(1, b"%d " % local_ranks())
    barrier.wait()

if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(2)
    ranks = [context.Process(target=report, args=[barrier]) for _ in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
"""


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


@pytest.mark.parametrize("variables", [SRUN, MPIRUN, "PMI_SIZE=13 PMI_RANK=1"])
def test_tasks_without_a_process_group_must_be_given_ranks(write, column, launched, variables):
    launched(variables)
    folder = write([13])
    with pytest.raises(sl.ConfigError, match=r"13 processes.*ranks=None") as caught:
        list(sl.load(folder, 1, workers=0))
    advised = eval(re.search(r"ranks=(.*);", str(caught.value))[1])
    assert column(sl.load(folder, 1, workers=0, ranks=advised)) == [1]
    assert column(sl.load(folder, 1, workers=0, ranks=None)) == list(range(13))


@pytest.mark.parametrize("variables", ["RANK=1 WORLD_SIZE=2", MPIRUN])
def test_the_full_form_must_be_told_how_processes_share_the_data(write, launched, variables):
    def batches(sampler, **ranks):
        loader = sl.DatasetLoader(files, sampler, None, sl.Rows(2), batchify_fn=len, **ranks)
        return len(list(pickle.loads(pickle.dumps(loader))))

    files = f"{write([4, 4])}/*.npz"
    launched(variables)
    for sampler in "random", [1, 0], sl.SplitSampler(2):
        with pytest.raises(sl.ConfigError, match=r'ranks="auto".*ranks=None'):
            batches(sampler)
    assert batches("random", ranks=None) == 4
    assert batches([1]) == batches(sl.SplitSampler(2, 2, 1)) == 2
    launched("RANK=1 WORLD_SIZE=2")
    assert batches("random", ranks="auto") == 2


@pytest.mark.parametrize("kind", [sl.DistributedRandomSampler, sl.DistributedSequentialSampler])
def test_distributed_samplers_must_be_given_their_part(launched, kind):
    launched("RANK=1 WORLD_SIZE=2")
    for arguments in (6,), (6, 2):
        with pytest.raises(sl.ConfigError, match="num_replicas= and rank="):
            kind(*arguments)
    assert (len(kind(6, 2, 1)), len(kind(6, 1))) == (3, 6)


def test_a_stream_must_be_divided_or_declared_whole(launched):
    launched("RANK=1 WORLD_SIZE=2")
    numbers = pipes.iterable(range(4))
    for pipe in numbers.map(abs), pipes.concat(numbers.shard(2, 1), numbers):
        with pytest.raises(sl.ConfigError, match=r"shard\(world_size, rank\).*ranks=None"):
            list(pipe)
    assert list(numbers.map(abs).shard(2, 1)) == [1, 3]
    assert list(pipes.iterable(range(4), ranks=None)) == [0, 1, 2, 3]
    assert list(pipes.iterable(sl.DistributedSequentialSampler(4, 2, 1))) == [2, 3]
    assert numbers.to_map()[2] == 2


def test_spawned_processes_count_each_other(tmp_path):
    (tmp_path / "job.py").write_text(SPAWNED)
    root = os.path.dirname(os.path.dirname(sl.__file__))
    output = subprocess.check_output(
        [sys.executable, tmp_path / "job.py"], env={**os.environ, "PYTHONPATH": root}
    )
    assert output.split() == [b"2", b"2"]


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
        ("LOCAL_SIZE=8 RANK=3 WORLD_SIZE=16", 64, 64, 8, 8),
        ("NODE_RANK=0 LOCAL_RANK=1 WORLD_SIZE=4 MASTER_ADDR=127.0.0.1", 64, 64, 4, 16),
        ("NODE_RANK=1 LOCAL_RANK=1 WORLD_SIZE=4", 64, 64, 2, 32),
    ],
)
def test_a_hosts_cores_are_divided_once(
    monkeypatch, launched, variables, own, parents, ranks, cores
):
    launched(variables)
    monkeypatch.setattr(host, "_cpu_quota", lambda: 1024)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(parents if pid else own))
    assert (host.local_ranks(), host.available_cores()) == (ranks, cores)


def test_a_loader_from_before_the_launch_takes_only_its_share_of_the_cores(monkeypatch, launched):
    monkeypatch.setattr(host, "_cpu_quota", lambda: 1024)
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8))
    made = [sl.load({"x": [1, 2]}, 1, workers=workers) for workers in ("processes", (3, 3))]
    launched("LOCAL_SIZE=4")
    assert [pickle.loads(pickle.dumps(each)).stats().workers for each in made] == [(2, 2), (3, 3)]


def test_workers_keep_jax_off_the_trainers_accelerator(write, launched):
    launched("JAX_PLATFORMS=tpu")
    platform = {"batch_transform": lambda batch: os.environ["JAX_PLATFORMS"]}
    with sl.load(write([2]), 2, workers=(0, 1), **platform) as loader:
        assert list(loader) == ["cpu"]
