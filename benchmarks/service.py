"""The data service against Ray Data, and with more workers.

Ray is started in this process, which `python -m benchmarks` gives to each topic alone.
"""

import logging
import os
import secrets
import tempfile
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import shardloader as sl
from benchmarks.settings import scaled
from benchmarks.timing import interleaved
from benchmarks.workloads import SHARDS, sentences
from shardloader import service
from shardloader.service.driver.ray_cluster import NAMESPACE, private_environment

BATCH = 64
WORKERS = 2
MANY_WORKERS, SLEEP, SLEEPY_BATCHES = 8, 0.04, scaled(250, 24)


def measure(work: Path) -> list[tuple[str, str]]:
    # A short path, for Ray's sockets.
    with tempfile.TemporaryDirectory(prefix="sl-", dir="/tmp", ignore_cleanup_errors=True) as home:
        shards = _as_parquet(sentences(work), Path(home) / "shards")
        os.environ.update(private_environment(Path(home)), RAY_AUTH_TOKEN=secrets.token_hex(16))
        import ray

        context = ray.init(
            "local",
            num_cpus=WORKERS,
            resources={"TPU": 0},
            include_dashboard=False,
            namespace=NAMESPACE,
            log_to_driver=False,
            logging_level=logging.ERROR,
            _temp_dir=home,
        )
        address = context.address_info["gcs_address"]
        try:
            with service.start(WORKERS, address, Path(home) / "state", True) as cluster:
                rows = _against_ray_data(cluster, shards)
            return rows + _more_workers(address, shards)
        finally:
            ray.shutdown()


def _as_parquet(source: Path, folder: Path) -> Path:
    """The format that both read."""
    folder.mkdir()
    for number, path in enumerate(sorted(source.glob("*.npz"))[:SHARDS]):
        with np.load(path) as shard:
            ids = pa.ListArray.from_arrays(
                shard["ids.offsets"].astype("int32"), shard["ids.values"]
            )
            table = pa.table({"ids": ids, "label": shard["label"]})
        pq.write_table(table, folder / f"{number}.parquet")
    return folder


def _rows_a_second(batches: Iterable[dict]) -> float:
    start = perf_counter()
    return sum(len(batch["label"]) for batch in batches) / (perf_counter() - start)


def _medians(trials: dict) -> list[float]:
    return [median(samples) for samples in interleaved(trials).values()]


def _against_ray_data(cluster: service.Cluster, shards: Path) -> list[tuple[str, str]]:
    import ray.data

    ray.data.DataContext.get_current().enable_progress_bars = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    # Without the cache, both decode the files each epoch. Ray Data is spared the padding.
    loader = sl.load(shards, BATCH, cache=False)
    remote = loader.pipe.apply(service.distribute("distributed_epoch", cluster.target))
    dataset = ray.data.read_parquet(str(shards))
    trials = {
        "service": lambda: _rows_a_second(remote),
        "Ray Data": lambda: _rows_a_second(dataset.iter_batches(batch_size=BATCH)),
    }
    for warm_up in trials.values():
        warm_up()
    ours, theirs = _medians(trials)
    return [
        (f"service, {WORKERS} workers, Parquet sentences by {BATCH}", f"{ours:,.0f} rows/s"),
        ("Ray Data's iter_batches, same shards and cluster", f"{theirs:,.0f} rows/s"),
        ("service against Ray Data", f"{ours / theirs:.1f}x"),
    ]


def _more_workers(address: str, shards: Path) -> list[tuple[str, str]]:
    def sleep(batch: dict) -> dict:
        time.sleep(SLEEP)
        return batch

    source = sl.Mix([(shards / "0.parquet", 1)], rows=SLEEPY_BATCHES * BATCH)
    pipe = sl.load(source, BATCH, batch_transform=sleep).pipe
    with service.start(1, address) as one, service.start(MANY_WORKERS, address) as many:
        remotes = [
            pipe.apply(service.distribute("distributed_epoch", c.target)) for c in (one, many)
        ]
        _rows_a_second(remotes[1])  # so that each worker has its imports behind it
        slow, fast = _medians({str(remote): partial(_rows_a_second, remote) for remote in remotes})
    label = f"{MANY_WORKERS} workers against 1, with a transform that sleeps {SLEEP * 1000:.0f} ms"
    return [(label, f"{fast / slow:.1f}x")]
