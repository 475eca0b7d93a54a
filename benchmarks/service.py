"""The data service beside Ray Data.

Ray is started in this process, which `python -m benchmarks` gives to each topic alone.
"""

import logging
import os
import secrets
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import shardloader as sl
from benchmarks.figures import compact, ratio
from benchmarks.timing import interleaved
from benchmarks.workloads import SHARDS, sentences
from shardloader import service
from shardloader.service.driver.ray_cluster import NAMESPACE, private_environment

BATCH = 64
WORKERS = 2


def parts() -> dict[str, Callable]:
    return {"ray_data": on_one_node}


def on_one_node() -> list[dict]:
    # A short path, for Ray's sockets.
    with tempfile.TemporaryDirectory(prefix="sl-", dir="/tmp", ignore_cleanup_errors=True) as home:
        shards = _as_parquet(sentences(), Path(home) / "shards")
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
                return _against_ray_data(cluster, shards)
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


def _against_ray_data(cluster: service.Cluster, shards: Path) -> list[dict]:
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
    ours, theirs = interleaved(trials).values()
    return [
        {
            "the service, rows a second": compact(median(ours)),
            "Ray Data": compact(median(theirs)),
            "shardloader's speed": ratio(ours, theirs),
        }
    ]
