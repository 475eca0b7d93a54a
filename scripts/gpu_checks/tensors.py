"""Checks of torch tensors: each path and kind of batch, and trainers that lag or write."""

from contextlib import nullcontext
from functools import partial
from itertools import product

import torch

from gpu_checks.data import WORKERS, arrays_of

ROUTES = {
    "a loader": lambda loader, how: loader,
    "prefetch": lambda loader, how: loader.pipe.prefetch(2),
    "convert": lambda loader, how: loader.pipe.convert("torch", **how).prefetch(2),
}


def check_epoch(trainer, case, how, workers, route="a loader", products=2):
    options = {} if route == "convert" else {"output": "torch", **how}
    expected = case.expected
    with case.load(workers=workers, **options) as loader:
        trainer.consume(trainer.placed(ROUTES[route](loader, how), **how), expected, products)


def paths(data, trainer):
    by_type = {"device": trainer.device.type, "pin_memory": True}
    ways = [{}, *trainer.ways(), by_type]
    for case, how, workers, route in product([data.large, data.small], ways, WORKERS, ROUTES):
        # Worker processes take long to start, and the routes do not depend on them.
        if route == "a loader" or workers != (1, 2):
            name = f"{case.name} from {route}, {how}, {workers=}"
            yield name, partial(check_epoch, trainer, case, how, workers, route)


def forms(data, trainer):
    for case, how, workers in product(data.other_forms(), trainer.ways(), [(1, 2), 0]):
        yield f"{case.name}, {how}, {workers=}", partial(check_epoch, trainer, case, how, workers)


def lagging_streams(data, trainer):
    def check(case, how, stream):
        with torch.cuda.stream(torch.cuda.Stream()) if stream == "its own" else nullcontext():
            check_epoch(trainer, case, how, "auto", products=10)

    streams = ["the default", "its own"] if trainer.on_gpu else ["the default"]
    for case, how, stream in product([data.large, data.small], trainer.ways(), streams):
        name = f"{case.name}, {how}, with the trainer far behind on {stream} stream"
        yield name, partial(check, case, how, stream)


def writes(data, trainer):
    def check(how, workers):
        with data.small.load(workers=workers, output="torch", **how) as loader:
            batches = list(loader)
        kept, overwritten = batches[::2], batches[1::2]
        weight = torch.ones((), device=kept[0]["features"].device, requires_grad=True)
        # Each product saves its batch, and `backward` fails if that counts as written to.
        loss = sum((weight * batch["features"]).sum() for batch in kept)
        for batch in overwritten:
            for tensor in arrays_of(batch):
                tensor.zero_()
        loss.backward()
        torch.testing.assert_close(weight.grad, loss.detach(), rtol=1e-4, atol=0)
        trainer.compare(map(arrays_of, kept), data.small.expected[::2])

    for how, workers in product([{}, *trainer.ways()], WORKERS):
        name = f"writing to batches leaves the others and their backward, {how}, {workers=}"
        yield name, partial(check, how, workers)
