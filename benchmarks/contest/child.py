"""A library's own process: `python -m benchmarks.contest.child MODULE`. Requests come on standard
input and replies go to standard output, one JSON object a line."""

import gc
import importlib
import importlib.metadata
import json
import os
import sys
import traceback
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import ModuleType

from benchmarks.contest.check import check_epoch
from benchmarks.contest.consumer import time_epochs
from benchmarks.entrants.job import Job


def answer(module: ModuleType, request: dict):
    if request["action"] == "version":
        return getattr(module, "VERSION", None) or importlib.metadata.version(request["package"])
    # JSON has made lists of the tuples, and a job must be hashable.
    job = Job(**{name: tuple(v) if type(v) is list else v for name, v in request["job"].items()})
    if request["action"] == "convert":
        return module.convert(job, Path(job.own))
    if request["action"] == "check":
        return check_epoch(job, module.batches(replace(job, epochs=1), **request["setting"]))

    def batches():  # a generator, so that making the loader is on the clock
        yield from module.batches(job, **request["setting"])

    with closing(batches()) as made:
        return time_epochs(job, made, request["stretch"], request["patience"])


def main() -> None:
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # What a library prints is no reply.
    module = importlib.import_module(f"benchmarks.entrants.{sys.argv[1]}")
    # A framework's million objects would make every full collection slow.
    gc.freeze()
    for line in requests:
        try:
            reply = {"result": answer(module, json.loads(line))}
        except Exception:
            reply = {"error": traceback.format_exc()}
        gc.collect()
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
