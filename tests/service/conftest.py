import os
import secrets
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

import shardloader as sl
from shardloader import service
from shardloader.service.driver.ray_cluster import private_environment

ROWS = 4000


def wait_until(condition):
    while not (value := condition()):  # the test's own time limit ends this
        time.sleep(0.05)
    return value


def running(processes):
    found = []
    for process in processes:
        with suppress(psutil.Error):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


# `ray start` adds no node to a cluster that keeps to loopback, but Ray's test cluster does.
ADD_NODES = """
import sys
from ray.cluster_utils import Cluster
cluster = Cluster()
for name in sys.stdin:
    resources = {name.strip(): 100, "TPU": 0}
    node = cluster.add_node(num_cpus=0, resources=resources, include_dashboard=False)
    print("added", cluster.address, node.all_processes["raylet"][0].process.pid, flush=True)
"""


def kill_tree(pid):
    with suppress(psutil.Error):
        parent = psutil.Process(pid)
        for process in [parent, *parent.children(recursive=True)]:
            with suppress(psutil.Error):
                process.kill()


class Nodes:
    """A Ray cluster of several nodes on this machine."""

    kill = staticmethod(kill_tree)

    def __init__(self, folder):
        self._holder = subprocess.Popen(
            [sys.executable, "-c", ADD_NODES],
            env={**os.environ, **private_environment(folder), "RAY_TMPDIR": str(folder)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def add(self, name):
        """Gives the id of the node's main process."""
        print(name, file=self._holder.stdin, flush=True)
        line = next(line for line in self._holder.stdout if line.startswith("added"))
        _, self.address, pid = line.split()
        return int(pid)

    def close(self):
        with self._holder:
            kill_tree(self._holder.pid)


@pytest.fixture(scope="session")
def until():
    return wait_until


@pytest.fixture(scope="session")
def still_running():
    return running


@pytest.fixture(scope="session")
def token():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_AUTH_MODE", "token")
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(16))
        yield


@pytest.fixture(scope="module")
def nodes(token):
    # Not under tmp_path, which is too long for Ray's sockets.
    with tempfile.TemporaryDirectory(prefix="sl-", dir="/tmp", ignore_cleanup_errors=True) as home:
        cluster = Nodes(Path(home))
        try:
            cluster.add("first")
            cluster.add("second")
            yield cluster
        finally:
            cluster.close()


@pytest.fixture(scope="module")
def cluster(nodes, tmp_path_factory):
    """A fault-tolerant service with a worker on each of two nodes."""
    folder = tmp_path_factory.mktemp("work")
    with service.start(0, nodes.address, folder, True, reader_timeout=8) as started:
        started.add_worker(resources={"first": 1})
        started.add_worker(resources={"second": 1})
        yield started


@pytest.fixture(scope="session")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    with sl.ShardWriter(folder, ragged=["ids"], shard_rows=500) as writer:
        ids = [np.full(1 + row % 17, row, np.int32) for row in range(ROWS)]
        writer.write_batch({"x": np.arange(ROWS), "ids": ids})
    return folder


@pytest.fixture(scope="session")
def plain():
    """Batches of dicts as lists, to compare."""
    return lambda batches: [{k: np.asarray(v).tolist() for k, v in b.items()} for b in batches]
