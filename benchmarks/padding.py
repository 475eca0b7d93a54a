"""Padding and shuffling."""

import itertools
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from statistics import mean, median

import numpy as np

import shardloader as sl
from benchmarks.figures import with_spread
from benchmarks.recipes import BUCKETS, BUDGET, PACKED, loader_makers
from benchmarks.settings import PUBLIC_TEXT, scaled
from benchmarks.timing import epochs_a_second, interleaved
from benchmarks.workloads import sentences, word_ids, write_shards

TIMED = BUCKETS, BUDGET, PACKED
LABELS = 64
WINDOW = scaled(65_536, 2_048)


def measure(work: Path) -> list[tuple[str, str]]:
    return [
        *recipes(sentences(work)),
        *shuffle_quality(work),
        ("NTREX, English and German, `Budget(1024)`", parallel_text(work / "ntrex")),
        ("a JAX step under 4 `widths`", compilations(sentences(work))),
    ]


def tokens_and_padding(arrays: Iterable[np.ndarray]) -> tuple[int, float]:
    """Counted in the batches themselves: no word has the id 0."""
    tokens, cells = np.sum([(np.count_nonzero(array), array.size) for array in arrays], axis=0)
    return int(tokens), 1 - tokens / cells


def recipes(shards: Path) -> list[tuple[str, str]]:
    makers, rows, tokens = loader_makers(shards), [], {}
    for name, make in makers.items():
        with make() as loader:
            tokens[name], share = tokens_and_padding(batch["ids"] for batch in loader)
        rows.append((f"padding: {name}", f"{share:.2%}"))
    rates = interleaved({n: partial(epochs_a_second, makers[n], "ids") for n in TIMED})
    speeds = {name: [tokens[name] * rate for rate in rates[name]] for name in rates}
    for name, samples in speeds.items():
        figure, ratio = with_spread(samples), median(samples) / median(speeds[BUCKETS])
        if name != BUCKETS:
            figure = f"{figure}, {ratio:.2f}x {BUCKETS}"
        rows.append((f"real tokens a second: {name}", figure))
    return rows


def label_sorted(folder: Path, shards: int, rows: int, **options) -> tuple[float, float]:
    """The mean of distinct labels in a batch of 64, and the bytes read over those stored."""
    firsts = itertools.count(0, rows)

    def columns(generator: np.random.Generator, rows: int) -> dict:
        label = (next(firsts) + np.arange(rows)) * LABELS // (shards * rows)
        return {"x": generator.random((rows, 64), np.float32), "label": label}

    write_shards(folder, shards, rows, columns)
    # Without workers, whose reading ahead into the next epoch would be counted.
    with sl.load(folder, 64, shuffle=True, workers=0, **options) as loader:
        distinct = mean(len(set(batch["label"].tolist())) for batch in loader)
        stored = sum(path.stat().st_size for path in folder.glob("*.npz"))
        return distinct, loader.stats().bytes_read / stored


def shuffle_quality(work: Path) -> list[tuple[str, str]]:
    small, _ = label_sorted(work / "small", LABELS, 512)
    large, read = label_sorted(work / "large", 20, WINDOW // 2, window=WINDOW)
    perfect = LABELS * (1 - (1 - 1 / LABELS) ** 64)
    return [
        ("distinct labels in a batch of 64: a perfect shuffle", f"{perfect:.1f}"),
        ("the same: 64 small shards of one label each", (f"{small:.1f}")),
        (
            "the same: a label-sorted corpus of ten windows, in 20 shards",
            f"{large:.1f}, reading {read:.2f}x the corpus",
        ),
    ]


def parallel_text(folder: Path) -> str:
    files = {"src": PUBLIC_TEXT / "ntrex.eng.txt", "tgt": PUBLIC_TEXT / "ntrex.deu.txt"}
    if not all(path.exists() for path in files.values()):
        return "not run: SHARDLOADER_SAMPLES is not set"
    sides = {side: word_ids(path.read_text("utf-8").splitlines()) for side, path in files.items()}
    with sl.ShardWriter(folder, ragged=list(sides)) as writer:
        writer.write_batch(sides)
    with sl.load(folder, sl.Budget(1024, by=tuple(sides)), shuffle=True) as loader:
        batches = list(loader)
    arrays = [batch[side] for batch in batches for side in sides]
    largest = max(array.size for array in arrays)
    return f"{tokens_and_padding(arrays)[1]:.1%} padding; the largest side has {largest:,} cells"


def compilations(shards: Path) -> str:
    import jax

    traced = []

    @jax.jit
    def step(batch: dict):
        traced.append(batch["ids"].shape)
        return batch["ids"].sum()

    recipe = sl.Buckets(64, widths=(16, 32, 64, 128), last="pad", too_long="truncate")
    with sl.load(shards, recipe, shuffle=True, output="jax") as loader:
        steps = len([step(batch) for batch in loader])
    return f"{len(traced)} compilations in {steps:,} steps"
