"""The jobs beside these tests run as real processes on loopback, and write down what they saw."""

import json
from pathlib import Path

import numpy as np
import pytest

import shardloader as sl

ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "JAX_PLATFORMS": "cpu",
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """200 rows of unlike lengths in small shards. `row` is each one's number."""
    folder, rng = tmp_path_factory.mktemp("job"), np.random.default_rng(0)
    with sl.ShardWriter(folder / "shards", ragged=["ids"], shard_rows=25) as writer:
        for row in range(200):
            writer.write({"ids": rng.integers(1, 30, rng.integers(2, 24), np.int32), "row": row})
    return folder


@pytest.fixture(scope="module")
def launch(folder, run_with_frameworks):
    """Runs a job, and gives the two ranks' records of each of its runs."""

    def run(name):
        run_with_frameworks(Path(__file__).with_name(name), cwd=folder, **ENVIRONMENT)
        runs = {path.stem[:-2] for path in folder.glob("*-0.json")}
        return {
            run: [json.loads((folder / f"{run}-{rank}.json").read_text()) for rank in range(2)]
            for run in runs
        }

    return run
