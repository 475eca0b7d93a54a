"""A bare torch process group that comes late, and then torch.distributed.checkpoint."""

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from jobs import error_of, load, planned, report, run_ranks


def rows(batches):
    return [batch["row"].tolist() for batch in batches]


def make():
    loader = load("budget")
    return {"loader": loader, "pipe": iter(load("buckets").pipe.shuffle(4, seed=0).prefetch(2))}


def main(rank):
    peeked, begun, on_one, restored = (load("buckets") for _ in range(4))
    next(iter(peeked)), next(old_loop := iter(begun))
    if rank == 0:
        next(iter(on_one))
    restored.load_state_dict(begun.state_dict())
    next(iter(restored))
    dist.init_process_group("gloo", rank=rank, world_size=2)
    record = {
        "planned": planned("buckets", rank, 2)[0],
        "length": len(peeked),
        "old loop": error_of(lambda: next(old_loop)),
        "new loops": [rows(peeked), rows(begun), rows(on_one)],
        "restored": rows(restored),
        "taken before": planned("buckets")[0][0],
    }

    saved, loops = make(), {}
    for name, reader in saved.items():
        next(loop := iter(reader)), next(loop)
        loops[name] = loop
    dcp.save(saved, checkpoint_id="distributed")
    dcp.load(fresh := make(), checkpoint_id="distributed")
    record["unbroken"] = {name: rows(loop) for name, loop in loops.items()}
    record["resumed"] = {name: rows(reader) for name, reader in fresh.items()}
    report("late", rank, record)
    dist.destroy_process_group()


run_ranks(main, variables=False)
