"""jax.distributed on two processes with two devices each."""

import os
from functools import partial

import jax
import numpy as np
from jax._src.lib import xla_client
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jobs import error_of, load, planned, report, run_ranks

import shardloader as sl

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"
jax.config.update("jax_cpu_collectives_implementation", "gloo")
# JAX has no setting that keeps gloo on loopback.
gloo = partial(xla_client._xla.make_gloo_tcp_collectives, hostname="127.0.0.1")
xla_client._xla.make_gloo_tcp_collectives = gloo


def main(rank):
    early = load("buckets", output="numpy")
    next(iter(early))  # if this started JAX's backend, the next line would raise
    address = f"127.0.0.1:{os.environ['MASTER_PORT']}"
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
    record = {
        "found": [b["row"].tolist() for b in early],
        "planned": planned("buckets", rank, 2)[0],
    }

    mesh = Mesh(np.array(jax.devices()), "data")
    by_rows, replicated = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in (["data"], []))

    def joined(recipe, device=by_rows, **settings):
        with load(recipe, output="jax", device=device, **settings) as loader:
            return list(loader)

    one_width = sl.Buckets(16, widths=[24], last="pad")
    batches = joined(one_width)
    record["shapes"] = list({batch["ids"].shape for batch in batches})
    record["joined"] = [
        process_allgather(batch["_index"], tiled=True).tolist() for batch in batches
    ]
    record["packed"] = list(
        {b["ids"].shape for b in joined(sl.Packed(32, 4), fields="ids", index=False)}
    )
    record["whole"] = list({batch["ids"].shape for batch in joined(one_width, ranks=None)})
    record["refused"] = [
        error_of(lambda: joined("budget")),
        error_of(lambda: joined("rows", fields="row")),
        error_of(lambda: joined(sl.Rows(16, "drop"))),
        error_of(lambda: joined(sl.Buckets(16, widths=[12, 24], last="pad"))),
        error_of(lambda: joined(sl.Packed(32, 4))),
        error_of(lambda: joined(sl.Packed(32, 4), fields="ids")),
        error_of(lambda: joined(one_width, ranks=sl.Ranks(tail="uneven"))),
        error_of(lambda: joined(one_width, replicated)),
        error_of(lambda: joined(sl.Rows(2, "drop"), batch_transform=dict, workers=0)),
    ]
    report("jax", rank, record)
    jax.distributed.shutdown()


run_ranks(main, variables=False)
