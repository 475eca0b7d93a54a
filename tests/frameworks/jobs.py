"""What the jobs have in common."""

import json
import multiprocessing
import os
import signal
import socket
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path

import shardloader as sl

RECIPES = {"rows": sl.Rows(18), "buckets": sl.Buckets(16, 3), "budget": sl.Budget(285)}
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


def run_ranks(function, ranks=2, variables=True, killed=False):
    """Runs `function(rank)` in forks, which spares each the seconds that the imports take."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        os.environ["MASTER_PORT"] = str(server.getsockname()[1])

    def start(rank):
        if variables:
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
            os.environ.update(WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
        function(rank)

    fork = multiprocessing.get_context("fork")
    running = [fork.Process(target=start, args=[rank]) for rank in range(ranks)]
    for process in running:
        process.start()
    while running:
        ended = wait([process.sentinel for process in running])
        running.remove(process := next(p for p in running if p.sentinel in ended))
        process.join()
        if process.exitcode != (-signal.SIGKILL if killed else 0):
            os._exit(1)  # the test ends the others


def report(run, rank, record):
    Path(f"{run}-{rank}.json").write_text(json.dumps(record))


def report_and_die(rank, record):
    import torch.distributed

    report("first", rank, record)
    with suppress(RuntimeError):  # the other may have died already
        torch.distributed.barrier()
    os.kill(os.getpid(), signal.SIGKILL)
