"""DDP training that is killed on 2 ranks and goes on from its checkpoint on 3.

Run it as it is: it starts the ranks itself, with gloo on loopback. `train` is what a real job
would run under torchrun.
"""

import json
import os
import signal
import sys
import tempfile
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

import shardloader as sl

ROWS, KILLED_AT_STEP = 2000, 12


def train(work: Path, rank: int, world_size: int) -> None:
    store = dist.FileStore(str(work / f"store-{world_size}"), world_size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)
    loader = sl.load(work / "shards", sl.Buckets(32, 4), shuffle=True, index=True, output="torch")
    model = torch.nn.EmbeddingBag(100, 2, padding_idx=0)
    if (work / "checkpoint.pt").exists():
        checkpoint = torch.load(work / "checkpoint.pt")
        model.load_state_dict(checkpoint["model"])
        loader.load_state_dict(checkpoint["loader"])
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    optimiser = torch.optim.SGD(model.parameters(), lr=20)

    for step, batch in enumerate(loader, 1):
        loss = torch.nn.functional.cross_entropy(parallel(batch["ids"]), batch["label"])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        with open(work / f"log-{world_size}-{rank}", "a") as log:
            print(json.dumps({"loss": loss.item(), "rows": batch["_index"].tolist()}), file=log)
        if world_size == 2 and step == KILLED_AT_STEP:
            if rank == 0:  # the loader's state is the same on every rank
                state = {"model": model.state_dict(), "loader": loader.state_dict()}
                torch.save(state, work / "checkpoint.pt")
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
    del parallel
    dist.destroy_process_group()


def launch(work: Path, world_size: int) -> list[dict]:
    context = get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo"])  # so that ranks start quickly
    ranks = [
        context.Process(target=train, args=(work, rank, world_size)) for rank in range(world_size)
    ]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    codes = [rank.exitcode for rank in ranks]
    logs = [(work / f"log-{world_size}-{r}").read_text().splitlines() for r in range(world_size)]
    steps = [json.loads(line) for log in logs for line in log]
    mean = np.mean([step["loss"] for step in steps])
    print(f"{world_size} ranks: steps {[len(log) for log in logs]}, exit {codes}, loss {mean:.3f}")
    return steps


def main() -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        with sl.ShardWriter(work / "shards", ragged=["ids"], shard_rows=300) as writer:
            for label in rng.integers(0, 2, ROWS):
                ids = rng.integers(1, 60, rng.integers(3, 40)) + 40 * label
                writer.write({"ids": ids, "label": label})
        steps = launch(work, 2) + launch(work, 3)
    rows = [row for step in steps for row in step["rows"] if row >= 0]
    print(f"{len(rows)} rows trained on, {len(set(rows))} distinct, of {ROWS}")


if __name__ == "__main__":
    main()
