"""Training that is killed on 2 ranks, resumes on 1 and on 4, and has the unbroken run's losses.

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

STEPS = sl.Steps(8, total=30)


def train(work: Path, run: Path, rank: int, world_size: int, killed_at: int | None) -> None:
    store = dist.FileStore(str(run / f"store-{world_size}"), world_size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    sources = {"short": (work / "short", 3), "long": (work / "long", {0: 1, 15: 6})}
    mix = sl.Mix(sources, unit="tokens")
    loader = sl.load(mix, sl.Buckets(16, 4), shuffle=True, steps=STEPS, output="torch")
    model = torch.nn.EmbeddingBag(100, 2, padding_idx=0)
    if (run / "checkpoint.pt").exists():
        checkpoint = torch.load(run / "checkpoint.pt")
        model.load_state_dict(checkpoint["model"])
        loader.load_state_dict(checkpoint["loader"])
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=10)

    own = STEPS.batches_per_step // world_size
    batches = iter(loader)
    for step in range(loader.state_dict()["step"], STEPS.total):
        optimizer.zero_grad()
        mean = torch.zeros(())
        for _ in range(own):
            batch = next(batches)
            loss = torch.nn.functional.cross_entropy(parallel(batch["ids"]), batch["label"])
            (loss / own).backward()  # DDP takes the mean over the ranks
            mean += loss.detach() / STEPS.batches_per_step
        optimizer.step()
        dist.all_reduce(mean)
        if rank == 0:
            with open(run / "log", "a") as log:
                print(json.dumps([step, mean.item()]), file=log)
            if step % 4 == 3:  # the loader's state is the same on every rank
                state = {"model": model.state_dict(), "loader": loader.state_dict()}
                torch.save(state, run / "checkpoint.pt")
        if step == killed_at:
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
    del parallel
    dist.destroy_process_group()


def launch(work: Path, name: str, world_size: int, killed_at: int | None = None) -> np.ndarray:
    """The run's losses so far. A step that was taken again after a kill has its latest."""
    (run := work / name).mkdir(exist_ok=True)
    context = get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo"])  # so that ranks start quickly
    ranks = [
        context.Process(target=train, args=(work, run, rank, world_size, killed_at))
        for rank in range(world_size)
    ]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    losses = dict(map(json.loads, (run / "log").read_text().splitlines()))
    codes = [rank.exitcode for rank in ranks]
    print(f"{name}, world size {world_size}: {len(losses)} steps done, exit {codes}")
    return np.array(list(losses.values()))


def main() -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        for name, lengths in {"short": (3, 20), "long": (20, 60)}.items():
            with sl.ShardWriter(work / name, ragged=["ids"], shard_rows=300) as writer:
                for label in rng.integers(0, 2, 1000):
                    ids = rng.integers(1, 60, rng.integers(*lengths)) + 40 * label
                    writer.write({"ids": ids, "label": label})
        unbroken = launch(work, "unbroken", 2)
        launch(work, "resumed", 2, killed_at=9)
        launch(work, "resumed", 1, killed_at=21)
        resumed = launch(work, "resumed", 4)
    print(f"first loss {unbroken[0]:.4f}, last loss {unbroken[-1]:.4f}")
    print(f"the runs differ by at most {np.abs(unbroken - resumed).max():.1e}")


if __name__ == "__main__":
    main()
