"""Slow pipelines: the cause that a profile names, and the gain from following its advice.

Each pipeline is profiled. A setting in the first piece of advice is copied from it as it stands;
advice in words is carried out by the case's `remedy`. Then both forms are timed in turn,
for three rounds or until that has taken two seconds, and the median ratio is given.
"""

import functools
import http.server
import io
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count, islice
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import shardloader as sl
from benchmarks.settings import rounds, scaled
from benchmarks.storage import kept
from shardloader import debug
from shardloader.memory.host import available_cores

BATCH = 32
LATENCY = scaled(0.15, 0.01)  # of each request to the server
STEADY_SECONDS = scaled(0.7, 0.02)
Arguments = dict[str, Any]


@dataclass
class Case:
    """`arguments` are those of `build`. `remedy` has those that carry out advice in words, and
    `words` are a part of that advice."""

    name: str
    arguments: Arguments
    words: str = ""
    remedy: Arguments = field(default_factory=dict)
    steps: int | None = None  # by default whole epochs
    epochs: int = 1
    steady: bool = False  # whether it is timed only once its workers have started
    step: Callable[[], object] | None = None
    environment: dict[str, str] = field(default_factory=dict)
    build: Callable[..., Any] = sl.load


def measure(work: Path) -> list[tuple[str, str]]:
    with _slow_server(work) as url:
        cases = [*_of_code(work), *_of_storage(work, url), *_of_media(work)]
        return [row for case in cases for row in _follow(case, work)]


# The pipelines


def _normalise_row(row: dict) -> dict:
    x = row["x"]
    return {"x": np.array([(value - x.mean()) / x.std() for value in x[:8]], np.float32)}


def _normalise_batch(batch: dict) -> dict:
    x = batch["x"]
    return {"x": (x[:, :8] - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)}


class _Database:
    """Each request takes a millisecond."""

    def __len__(self) -> int:
        return 100_000

    def __getitem__(self, row: int) -> dict:
        time.sleep(0.001)
        return {"x": np.full(8, row)}


def _augment(item: int) -> int:
    return sum(range(200_000))


def _pipe(workers: int = 0) -> Any:
    return sl.pipes.iterable(range(10**6)).map(_augment, workers=workers)


def _python_step() -> None:
    for _ in range(1_000_000):
        pass


def _of_code(work: Path) -> Iterator[Case]:
    rng, cores, steps = np.random.default_rng(0), available_cores(), scaled(100, 4)
    rows = {"source": {"x": rng.random((50_000, 64), np.float32)}, "batches": BATCH}
    slow = rows | {"transform": _normalise_row}
    steady = {"steps": steps, "steady": True}
    vectorised = {"transform": None, "batch_transform": _normalise_batch}
    yield Case("a slow transform", slow, "vectorised `batch_transform`", vectorised, **steady)
    yield Case("too few workers", slow | {"workers": (1, 1)}, **steady)
    many = slow | {"workers": (1, scaled(4, 2) * cores)}
    yield Case("too many workers, start-up included", many, steps=steps)
    yield Case("a `__getitem__` that waits", {"source": _Database(), "batches": 16}, **steady)

    yield Case("a slow stage of a pipe", {}, build=_pipe, **steady)

    names = [f"c{number}" for number in range(200)]
    table = {name: rng.random(scaled(50_000, 500), np.float32) for name in names}
    stacked = {"fields": {"x": sl.Field(names, dtype="float32")}}
    columns = {"source": table, "batches": BATCH, "shuffle": True}
    yield Case("200 columns", columns, "side by side", stacked, epochs=2)

    step = functools.partial(time.sleep, 0.01)
    more = {"workers": (2, 2)}
    yield Case("a slow trainer", rows, "", more, step=step, **steady | {"steps": steps // 2})


def _write_parquet(folder: Path) -> None:
    rng, rows = np.random.default_rng(0), scaled(12_000, 400)
    for shard in range(16):
        values = pa.array(rng.integers(0, 30_000, rows * 128, np.int32))
        table = pa.table({"ids": pa.FixedSizeListArray.from_arrays(values, 128)})
        pq.write_table(table, folder / f"{shard:02}.parquet", compression="gzip")
    _command("index", folder)


def _write_shards(folder: Path) -> None:
    for shard in range(scaled(64, 4)):
        np.savez(folder / f"{shard:02}.npz", x=np.full((1000, 64), shard, np.float32))
    _command("index", folder)


def _command(*arguments: object) -> None:
    command = [sys.executable, "-m", "shardloader", *map(str, arguments)]
    subprocess.run(command, check=True, capture_output=True)


def _of_storage(work: Path, url: str) -> Iterator[Case]:
    parquet = kept(work, "advice-parquet", _write_parquet)
    plain = kept(work, "advice-plain", lambda out: _command("prep", parquet, "--out", out))
    compressed = {"source": parquet, "batches": 256}
    yield Case("compressed shards", compressed, "rewrite them uncompressed", {"source": plain})
    small = compressed | {"memory_budget": scaled(40 << 20, 2 << 20), "window": scaled(4096, 512)}
    yield Case("a cache too small, over 4 epochs", small, epochs=4)

    served = kept(work, "advice-served", _write_shards)
    remote = {"source": f"{url}/{served.relative_to(work)}", "batches": 256}
    yield Case(f"a server that takes {LATENCY * 1000:.0f} ms a request", remote)
    few = {"source": [f"{remote['source']}/{n:02}.npz" for n in range(4)], "cache": False}
    cap = {"SHARDLOADER_CACHE_BYTES": "600K"}
    yield Case("a download cache too small, over 4 epochs", remote | few, epochs=4, environment=cap)


def _of_media(work: Path) -> Iterator[Case]:
    import PIL.Image
    import soundfile

    rng, rows = np.random.default_rng(0), scaled(256, 16)
    photo = PIL.Image.fromarray(rng.integers(0, 256, (60, 80, 3), np.uint8))

    def images(width: int, copies: int = 1) -> Arguments:
        photo.resize((width, width * 3 // 4)).save(file := io.BytesIO(), "JPEG", quality=90)
        return {"source": pa.table({"data": [file.getvalue()] * rows * copies})}

    def sounds(rate: int, kind: str) -> Arguments:
        soundfile.write(file := io.BytesIO(), rng.normal(0, 0.1, 4 * rate), rate, format=kind)
        return {"source": pa.table({"data": [file.getvalue()] * rows})}

    image = {"batches": 8, "fields": {"image": sl.Image("data", size=224)}}
    yield Case("large images", image | images(1280), "little larger than `size`", images(320))
    sound = {"batches": 8, "fields": {"audio": sl.Audio("data", rate=16_000)}}
    yield Case("FLAC at 48 kHz", sound | sounds(48_000, "FLAC"), "as WAV", sounds(16_000, "WAV"))
    beside = images(80, 24) | {"batches": 128, "fields": {"image": sl.Image("data", size=64)}}
    steady = {"steps": scaled(40, 2), "steady": True}
    yield Case("small images beside a trainer in Python", beside, step=_python_step, **steady)


class _SlowHandler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self) -> None:
        time.sleep(LATENCY * self.path.endswith(".npz"))
        super().do_GET()

    def log_message(self, *args: object) -> None:
        pass


@contextmanager
def _slow_server(folder: Path) -> Iterator[str]:
    handler = functools.partial(_SlowHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()


# Following the advice


def _follow(case: Case, work: Path) -> Iterator[tuple[str, str]]:
    with _loader(case, work, {}, {}) as loader:
        profile = debug.profile(loader, case.steps, live=True) if case.step else None
        for _ in islice(profile or (), case.steps):
            case.step()
        advice = (profile or debug.profile(loader, case.steps)).advice[0]
    cause = re.split(r" takes | holds ", advice)[0]
    label = f"{case.name}: blames “{cause}”"
    code = re.search(r"`(\w+=[^`]+)`", re.sub(r"`\.map\(\w+, (.*?)\)`", r"`\1`", advice))
    arguments, environment = case.remedy, {}
    if case.words and case.words in advice:
        done = f"following “{case.words}”"
    elif case.remedy and "no setting would help" in advice.lower():
        done = "no setting would help; " + ", ".join(f"`{k}={v}`" for k, v in case.remedy.items())
    elif code and code[1].startswith("SHARDLOADER_"):
        done, arguments, environment = code[0], {}, dict([code[1].split("=")])
    elif code:
        done, arguments = code[0], eval(f"dict({code[1]})")
    else:
        yield label, f"not followed: {advice}"
        return
    gains, began = [], perf_counter()
    while len(gains) < rounds() and perf_counter() - began < 2:
        gains.append(_seconds(case, work, {}, {}) / _seconds(case, work, arguments, environment))
    yield label, f"{done}: {median(gains):.2f}x as fast"


@contextmanager
def _loader(case: Case, work: Path, arguments: Arguments, environment: dict) -> Iterator[Any]:
    """With an empty download cache."""
    shutil.rmtree(cache := work / "advice-cache", ignore_errors=True)
    variables = {"SHARDLOADER_CACHE": str(cache)} | case.environment | environment
    with patch.dict(os.environ, variables):
        yield (loader := case.build(**case.arguments | arguments))
        if isinstance(loader, sl.DatasetLoader):  # a pipe's workers end with its pass
            loader.close()


def _seconds(case: Case, work: Path, arguments: Arguments, environment: dict) -> float:
    with _loader(case, work, arguments, environment) as loader:
        if not case.steady:
            began = perf_counter()
            for _ in range(case.epochs):
                deque(islice(loader, case.steps), maxlen=0)
            return perf_counter() - began
        # For a set time, since a set number of quick batches would all have been made ahead.
        batches = (batch for _ in count() for batch in loader)
        deque(islice(batches, scaled(20, 1)), maxlen=0)
        began = perf_counter()
        for steps, _ in enumerate(batches, 1):
            if case.step:
                case.step()
            if (seconds := perf_counter() - began) >= STEADY_SECONDS:
                return seconds / steps
    raise AssertionError("the batches have no end")
