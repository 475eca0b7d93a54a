"""The jobs beside these tests run as real processes on loopback, and write down what they saw."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import shardloader as sl


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """200 rows of unlike lengths in small shards. `row` is each one's number."""
    folder, rng = tmp_path_factory.mktemp("job"), np.random.default_rng(0)
    with sl.ShardWriter(folder / "shards", ragged=["ids"], shard_rows=25) as writer:
        for row in range(200):
            writer.write({"ids": rng.integers(1, 30, rng.integers(2, 24), np.int32), "row": row})
    return folder


@pytest.fixture(scope="module")
def launch(folder):
    """Runs a job, and gives each rank's record. With `ranks=1` the job starts the others itself."""

    def run(name, *args, ranks=2, killed=False):
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        common = {
            **os.environ,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(port),
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            "HF_HUB_OFFLINE": "1",
            "JAX_PLATFORMS": "cpu",
        }
        command = [sys.executable, Path(__file__).with_name(name), *args]
        processes, log = [], folder / "log"
        with log.open("w") as output:
            for rank in range(ranks):
                place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
                env = common | {k: str(v) for k, v in place.items() if ranks > 1}
                streams = {"stdout": output, "stderr": output}
                processes.append(
                    subprocess.Popen(command, cwd=folder, env=env, process_group=0, **streams)
                )
        try:
            codes = {process.wait(170) for process in processes}
        finally:
            for process in processes:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        assert codes == {-signal.SIGKILL if killed else 0}, log.read_text()[-6000:]
        return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2)]

    return run
