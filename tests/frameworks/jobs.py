"""What the jobs have in common."""

import json
import os
import signal
from pathlib import Path

import shardloader as sl

RECIPES = {"rows": sl.Rows(18), "buckets": sl.Buckets(16, 3), "budget": sl.Budget(270)}
EPOCHS = 3


def load(recipe, **settings):
    """Its epochs differ in length, unless the recipe is Rows."""
    settings = {"shuffle": True, "window": 50, "seed": 9, "index": True} | settings
    return sl.load("shards", RECIPES.get(recipe, recipe), **settings)


def planned(recipe, rank=0, world_size=1):
    """The rows of each batch of each epoch, as a plain loop gets them."""
    with load(recipe, ranks=sl.Ranks(rank, world_size)) as loader:
        return [[batch["row"].tolist() for batch in loader] for _ in range(EPOCHS)]


def error_of(call):
    try:
        call()
    except sl.ShardloaderError as error:
        return str(error)


def report(rank, record):
    Path(f"rank{rank}.json").write_text(json.dumps(record))


def report_and_die(rank, record):
    import torch.distributed

    report(rank, record)
    torch.distributed.barrier()
    os.kill(os.getpid(), signal.SIGKILL)
