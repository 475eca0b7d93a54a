"""Steps: balance, shares, speed and seeking."""

import os
import subprocess
import sys
from functools import partial
from itertools import islice
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np

import shardloader as sl
from benchmarks.contest.consumer import consume
from benchmarks.figures import compact
from benchmarks.settings import scaled
from benchmarks.storage import kept
from benchmarks.timing import epochs_a_second, interleaved
from benchmarks.workloads import SENTENCE_ROWS, SHARDS, sentences, text_sentences, write_shards
from shardloader.formats.manifest import read_manifest, write_manifest

ROWS = SHARDS * SENTENCE_ROWS
TOKENS, LARGE_SHARDS, LINE = scaled(10**12, 10**9), scaled(10_000, 1_100), 4_096
TRAINING_STEPS = scaled(160, 4)


def measure(work: Path) -> list[tuple[str, str]]:
    shards = sentences(work)
    return [
        *levels(shards),
        *shares(work, shards),
        *speeds(shards),
        *seeks(work),
        ("DDP on 2 ranks: seconds to the same loss", training(work, shards)),
    ]


def level(shards: Path, ranks: int, **settings) -> float:
    """Each step's mean over its largest padded size, averaged over an epoch."""
    steps = sl.Steps(ranks, **settings)
    with sl.load(shards, sl.Buckets(64), shuffle=True, steps=steps) as loader:
        sizes = np.reshape([batch["ids"].size for batch in loader], (-1, ranks))
    return float((sizes.mean(axis=1) / sizes.max(axis=1)).mean())


def levels(shards: Path) -> list[tuple[str, str]]:
    rows = []
    for ranks, lanes in (8, 1), (32, 1), (8, 8):
        found, without = level(shards, ranks, lanes=lanes), level(shards, ranks, balance=False)
        figure = f"{found:.3f} ({without:.2f} unbalanced)"
        rows.append((f"mean over largest padded size: {ranks} ranks, `lanes={lanes}`", figure))
    return rows


def shares(work: Path, shards: Path) -> list[tuple[str, str]]:
    """Sentences are mixed with runs of four of them, at 3:1 and from step 150 at 1:2."""

    def columns(generator: np.random.Generator, rows: int) -> dict:
        text = text_sentences()
        starts = generator.integers(len(text) - 4, size=rows)
        return {"ids": [np.concatenate(text[n : n + 4]) for n in starts], "label": starts}

    write_shards(work / "long", 4, SENTENCE_ROWS // 4, columns, ["ids"])
    mix = sl.Mix({"short": (shards, 3), "long": (work / "long", {0: 1, 150: 6})}, unit="tokens")
    rows = []
    for recipe in sl.Buckets(64), sl.Budget(4096), sl.Packed(4096, 1), sl.Concat(1024, 4):
        with sl.load(mix, recipe, shuffle=True, steps=sl.Steps(8, total=300)) as loader:
            counted = [[0, 0]]
            for _ in range(300):
                list(islice(loader, 8))
                counted.append([own.tokens for own in loader.stats().sources.values()])
        tokens = np.subtract(counted[100:], counted[:-100])
        share = tokens[:, 0] / tokens.sum(axis=1)
        errors = 100 * abs(np.r_[share[:51] - 3 / 4, share[150:] - 1 / 3])
        first, changed = errors[0], errors[51]
        figure = f"{first:.2f} points from step 0, {changed:.2f} from a change"
        largest = np.diff(np.sum(counted, axis=1)).max() / tokens.sum(axis=1).mean()
        figure += (
            f"; at worst {errors.max():.2f}, with up to {largest:.0%} of the tokens in one step"
        )
        rows.append((f"error of the token share over 100 steps of 8: `{recipe!r}`", figure))
    return rows


def stream_rate(shards: Path, recipe: object) -> float:
    """Rows a second after the first pass."""
    with sl.load(shards, recipe, shuffle=True, steps=sl.Steps(8, total=10**9)) as loader:
        consume(batches := iter(loader), "ids", ROWS)
        start = perf_counter()
        return consume(batches, "ids", seconds=scaled(1, 0.02)) / (perf_counter() - start)


def speeds(shards: Path) -> list[tuple[str, str]]:
    def epochs(steps: sl.Steps | None) -> float:
        make = partial(sl.load, shards, sl.Buckets(64), shuffle=True, steps=steps)
        return ROWS * epochs_a_second(make, "ids")

    trials = {
        "": partial(epochs, None),
        "Steps(8)": partial(epochs, sl.Steps(8)),
        "Steps(8, total=...)": partial(stream_rate, shards, sl.Buckets(64)),
    }
    rates = {name: median(samples) for name, samples in interleaved(trials).items()}
    without, rows = rates.pop(""), []
    for name, rate in rates.items():
        figure = f"{compact(rate)}, {rate / without:.0%} of {compact(without)} without"
        label = f"rows a second, `Buckets(64)` on sentences: `{name}`"
        rows.append((label, figure))
    return rows


def sparse_corpus(folder: Path) -> None:
    """Files of zeros that take no room on the disk, and their manifest."""
    shape, first = (TOKENS // LINE // LARGE_SHARDS + 1, LINE), folder / "00000.npy"
    header = np.lib.format.open_memmap(first, "w+", np.uint16, shape).offset
    command = [sys.executable, "-m", "shardloader", "index", folder]
    subprocess.run(command, check=True, capture_output=True)
    (info,), names = read_manifest(folder).values(), [f"{n:05d}.npy" for n in range(LARGE_SHARDS)]
    with first.open("rb") as file:
        start = file.read(header)
    for name in names[1:]:
        (folder / name).write_bytes(start)
        os.truncate(folder / name, info.file_bytes)
    write_manifest(folder, dict.fromkeys(names, info))


def seeks(work: Path) -> list[tuple[str, str]]:
    """From before `load` to the first batch. Files are seen through Python's audit events."""
    folder, rows = kept(work, f"sparse-{TOKENS}-{LARGE_SHARDS}", sparse_corpus), []
    opened: set[str] = set()
    sys.addaudithook(lambda event, args: opened.add(str(args[0])) if event == "open" else None)
    total = TOKENS // (1024 * LINE)
    for lanes in 128, 1:
        opened.clear()
        start, steps = perf_counter(), sl.Steps(1024, total=total, lanes=lanes)
        with sl.load(folder, 1, shuffle=True, steps=steps, ranks=sl.Ranks(517, 1024)) as loader:
            loader.seek(total * 9 // 10)
            next(iter(loader))
            seconds = perf_counter() - start
        shards = sum(path.endswith(".npy") for path in list(opened))
        figure = f"{seconds:.2f} s; {shards} shards opened"
        label = f"rank 517 of 1,024, a trillion tokens, `lanes={lanes}`: `seek` to 90%, first batch"
        rows.append((label, figure))
    return rows


def train(work: Path, shards: Path, rank: int, balance: bool) -> None:
    """Saves the seconds of training so far and the loss on fixed batches, every ten steps."""
    import torch
    import torch.distributed as dist

    from benchmarks.training import LanguageModel

    torch.set_num_threads(1)
    torch.manual_seed(0)
    store = dist.FileStore(str(work / f"store-{balance}"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    model = LanguageModel(max(map(len, text_sentences())))
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    load = partial(sl.load, shards, sl.Buckets(16), shuffle=True, output="torch")
    with load(seed=1) as loader:
        held = list(islice(loader, 6))
    curve, seconds = [], 0.0
    with load(steps=sl.Steps(2, total=TRAINING_STEPS, balance=balance)) as loader:
        start = perf_counter()
        for step, batch in enumerate(loader, 1):
            optimizer.zero_grad()
            parallel(batch).backward()
            optimizer.step()
            if step % scaled(10, 2) == 0:
                seconds += perf_counter() - start
                with torch.no_grad():
                    dist.all_reduce(loss := torch.stack([model(batch) for batch in held]).mean())
                curve.append((step, seconds, loss.item() / 2))
                start = perf_counter()
    if rank == 0:
        np.save(work / f"curve-{balance}.npy", curve)
    del parallel
    dist.destroy_process_group()


def training(work: Path, shards: Path) -> str:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    context, curves = get_context("forkserver"), {}
    context.set_forkserver_preload(["torch._dynamo", "benchmarks.training"])
    for balance in True, False:
        ranks = [context.Process(target=train, args=(work, shards, r, balance)) for r in range(2)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
        curves[balance] = np.load(work / f"curve-{balance}.npy")
    loss = max(curve[:, 2].min() for curve in curves.values())  # the lowest that both reach
    level, mixed = (curve[(curve[:, 2] <= loss).argmax()] for curve in curves.values())
    pace = curves[False][-1, 1] / curves[True][-1, 1]
    return (
        f"loss {loss:.2f} in {level[1]:.1f} s ({level[0]:.0f} steps) with `balance`, and "
        f"{mixed[1]:.1f} s ({mixed[0]:.0f} steps) without; {pace:.2f}x the steps a second"
    )
