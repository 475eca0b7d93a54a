"""What statistics and profiles cost, and whether following a profile's advice helps."""

import re
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median, quantiles
from time import perf_counter, process_time
from typing import Any
from unittest.mock import patch

import shardloader as sl
from benchmarks.figures import against
from benchmarks.settings import rounds, scaled
from benchmarks.workloads import sentences
from shardloader import debug, pipes

PAIRS = scaled(21, 3)
# Workers run most of an epoch ahead, so one epoch alone says little.
EPOCHS = scaled(6, 1)
STEPS = scaled(80, 8)
WARM_UP = scaled(30, 4)
PLANTED = 0.008  # seconds a batch


def measure(work: Path) -> list[tuple[str, str]]:
    source = sentences(work)
    return [*_costs(source, "auto"), *_costs(source, 0), *_advice(source)]


def _costs(source: Path, workers: Any) -> Iterator[tuple[str, str]]:
    """The loop does nothing with its batches, which makes any cost look its largest."""
    with sl.load(source, sl.Buckets(64), shuffle=True, workers=workers) as loader:
        plain = partial(_epochs, lambda: loader)
        plain()

        def without_statistics() -> float:
            with _statistics_replaced(loader, lambda _: lambda *_, **__: None):
                return plain()

        def profiled() -> float:
            return _epochs(partial(debug.profile, loader, live=True))

        name = f"sentences, `workers={workers!r}`"
        share = median(_statistics_share(loader) for _ in range(PAIRS // 3))
        yield f"{name}: time spent in statistics", against(f"{share:.1%}", "under 2%", share < 0.02)
        yield f"{name}: with statistics, against without", _extra(plain, without_statistics)[1]
        extra, figure = _extra(profiled, plain)
        yield f"{name}: profiled, against not", against(figure, "under 10%", extra < 0.1)
        yield f"{name}: noise, as one run against the same", _extra(plain, plain)[1]


def _epochs(batches: Callable[[], Iterable[Any]]) -> float:
    began = perf_counter()
    for _ in range(EPOCHS):
        deque(batches(), maxlen=0)
    return perf_counter() - began


def _extra(case: Callable[[], float], base: Callable[[], float]) -> tuple[float, str]:
    """How much longer `case` takes. The two go first in turn."""
    extras = []
    for pair in range(PAIRS):
        if pair % 2:
            seconds, base_seconds = case(), base()
        else:
            base_seconds, seconds = base(), case()
        extras.append(seconds / base_seconds - 1)
    low, middle, high = quantiles(extras)
    return middle, f"{middle:+.1%} (quartiles {low:+.1%} to {high:+.1%})"


@contextmanager
def _statistics_replaced(loader: Any, replace: Callable[[Any], Any]) -> Iterator[None]:
    """Statistics have no switch, so the calls that keep them are swapped.

    This leaves the three sums for each run that a batch worker makes for rows and padding.
    """
    cursor = loader._cursor
    calls = [
        (cursor.ledger, "add"),
        (cursor.ledger, "waited_since"),
        (cursor.ledger.windows, "set"),
        (cursor.ledger.runs, "set"),
        (cursor.engine.staff, "report_if_due"),
    ]
    with ExitStack() as stack:
        for owner, name in calls:
            stack.enter_context(patch.object(owner, name, replace(getattr(owner, name))))
        yield


def _statistics_share(loader: Any) -> float:
    """Timed directly, since so small a cost is lost in the noise between two runs."""
    spent = []

    def timed(call: Callable[..., Any]) -> Callable[..., Any]:
        def timed_call(*args: Any, **named: Any) -> Any:
            began = perf_counter()
            result = call(*args, **named)
            spent.append(perf_counter() - began)
            return result

        return timed_call

    with _statistics_replaced(loader, timed):
        seconds = _epochs(lambda: loader)
    return sum(spent) / seconds


def _advice(source: Path) -> Iterator[tuple[str, str]]:
    """Each case is run again with the very setting that its profile prints."""

    def augment(batch: Any) -> Any:
        until = process_time() + PLANTED
        while process_time() < until:
            pass
        return batch

    def read(paths: list[str]) -> list[int]:
        time.sleep(4 * PLANTED)
        return list(range(4))

    def stage(workers: int = 0) -> Any:
        return pipes.iterable(range(10**6)).map(augment, workers=workers)

    def reader(workers: int = 1) -> Any:
        pattern, files = str(source / "*.npz"), [0] * 1000
        return sl.DatasetLoader(pattern, files, read, sl.Rows(1), num_dataset_workers=workers)

    def transform(dataset_workers: int = 1, batch_workers: int = 1) -> Any:
        workers = dataset_workers, batch_workers
        return sl.load(source, 16, batch_transform=augment, workers=workers)

    cases = {"stage (computes)": stage, "reader (waits)": reader, "transform (computes)": transform}
    for name, build in cases.items():
        profile = debug.profile(build(), STEPS)
        setting = re.search(r"\w*workers=(\d+|\(\d+, \d+\))", profile.advice[0])
        label = f"slow {name}: blames `{profile.bottleneck.name}`"
        if setting is None:
            yield label, f"no setting advised: {profile.advice[0]}"
            continue
        counts = [int(count) for count in re.findall(r"\d+", setting[1])]
        gain = median(_steady(build()) / _steady(build(*counts)) for _ in range(rounds()))
        yield f"{label}; speed with its `{setting[0]}`", f"{gain:.2f}x"


def _steady(subject: Any) -> float:
    """The seconds for `STEPS`, once the workers are up."""
    items = iter(subject)
    deque(islice(items, WARM_UP), maxlen=0)
    began = perf_counter()
    deque(islice(items, STEPS), maxlen=0)
    seconds = perf_counter() - began
    (items if isinstance(items, pipes.Cursor) else subject).close()
    return seconds
