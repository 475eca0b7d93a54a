"""Checks that the trainer can capture a CUDA graph at any moment, while a loader works."""

import time
from contextlib import contextmanager
from functools import partial
from itertools import cycle, product

import torch

from gpu_checks.data import WORKERS, arrays_of


@contextmanager
def capture_at_once(graph):
    """`torch.cuda.graph` first waits for the GPU, and meanwhile the loader may come to rest."""
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        try:
            yield
        finally:
            graph.capture_end()


class Graphs:
    """Captures copies of batches. On the CPU there is no graph, and a replay copies anew."""

    def __init__(self, trainer):
        self._trainer, self._ways = trainer, cycle([capture_at_once, torch.cuda.graph])
        # To destroy a graph would itself break a later capture, and each reads its batch.
        self._kept = []

    def capture(self, get_batch, seconds=0.02):
        """Calls `get_batch` in a capture that lasts long enough for the loader to work in it.
        Returns a function that replays the graph, and gives the copy that it made."""
        if not self._trainer.on_gpu:
            return partial(self._trainer.copy, get_batch())
        graph = torch.cuda.CUDAGraph()
        with next(self._ways)(graph):
            batch = get_batch()
            outputs = self._trainer.copy(batch)
            time.sleep(seconds)
        self._kept.append((graph, batch))

        def replay():
            graph.replay()
            return self._trainer.copy(outputs)

        return replay

    def through_a_graph(self, batch, seconds=0.02):
        """As a trainer does it: capture on fixed inputs, fill them, and replay."""
        tensors, device = arrays_of(batch), self._trainer.device
        inputs = [torch.zeros_like(tensor, device=device) for tensor in tensors]
        replay = self.capture(lambda: inputs, seconds)
        for fixed, tensor in zip(inputs, tensors, strict=True):
            fixed.copy_(tensor, non_blocking=True)
        return replay()


def moments(count):
    """The first batches of an epoch, its last, and some between."""
    return {0, 1, 2, count - 1, *range(0, count, max(1, count // 7))}


def after_iter(trainer, loader, expected):
    graphs, numbers = Graphs(trainer), torch.arange(8, device=trainer.device)
    batches = iter(loader)
    # A second is time for worker processes to start, and for the first allocations.
    copy = graphs.through_a_graph([numbers], seconds=1)
    trainer.consume(batches, expected)
    trainer.compare([copy], [[numbers.cpu().numpy()]])


def between_batches(trainer, loader, expected):
    graphs, chosen = Graphs(trainer), moments(len(expected))
    copies = [
        graphs.through_a_graph(batch) if number in chosen else trainer.copy(batch)
        for number, batch in enumerate(loader)
    ]
    trainer.compare(copies, expected)


def around_next(trainer, loader, expected):
    graphs, chosen = Graphs(trainer), moments(len(expected))
    take = partial(next, iter(loader))
    copies = [
        graphs.capture(take)() if number in chosen else trainer.copy(take())
        for number in range(len(expected))
    ]
    trainer.compare(copies, expected)


MOMENTS = {
    "right after iter()": after_iter,
    "between batches": between_batches,
    "with next() inside": around_next,
}


def check(trainer, case, moment, **options):
    expected = case.expected
    if trainer.on_gpu:
        torch.cuda.empty_cache()  # Only a fresh allocation can break a capture.
    with case.load(output="torch", **options) as loader:
        moment(trainer, loader, expected)


def checks(data, trainer):
    cases = [data.large, data.small]
    # The CPU has no capture that workers could disturb, and `paths` checks each kind of them.
    kinds = WORKERS if trainer.on_gpu else ["auto"]
    for name, case, how, workers in product(MOMENTS, cases, trainer.ways(), kinds):
        # A copy that the user captures from pinned memory is torch's own matter.
        if "device" in how or MOMENTS[name] is not around_next:
            run = partial(check, trainer, case, MOMENTS[name], workers=workers, **how)
            yield f"{name}, {case.name}, {how}, {workers=}", run
