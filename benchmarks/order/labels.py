"""Distinct labels among consecutive rows, as a share of those after a true shuffle."""

import math
from collections.abc import Iterator

import numpy as np

import shardloader as sl
from benchmarks.order import classes
from benchmarks.order.classes import CLASSES, ROWS, TAR_ROWS, WINDOWS

CONSECUTIVE, BATCH, RANKS = 256, 32, 4
RECIPES = {"`Rows`": sl.Rows(BATCH), "`Buckets`": sl.Buckets(BATCH), "`Packed`": sl.Packed(128, 4)}


def labels() -> Iterator[dict]:
    folder, fields = classes.shards(CLASSES), ["cls", "ids"]
    yield shares("one file", classes.shards(1), fields=fields)
    yield shares("a shard for each class", folder, fields=fields)
    yield shares(
        f"the same on one of {RANKS} ranks", folder, fields=fields, ranks=sl.Ranks(1, RANKS)
    )
    # These are slow to read, so only the first windows are counted.
    yield shares("a tar for each class", classes.tars(), TAR_ROWS, limit=2 * TAR_ROWS // WINDOWS)
    for rows in 20, 200:
        title = f"Parquet, {ROWS // WINDOWS // rows:,} row groups in a window"
        yield shares(title, classes.parquet(rows), limit=ROWS // WINDOWS)


def shares(title: str, source, rows: int = ROWS, **options) -> dict:
    """A figure for each recipe, with ten windows."""
    row, best = {"stored as": title}, after_true_shuffle(rows)
    for name, recipe in RECIPES.items():
        stream = delivered(source, recipe, window=rows // WINDOWS, **options)
        row[name] = f"{distinct(stream) / best:.0%}"
    return row


def delivered(source, recipe, limit: float = math.inf, **options) -> np.ndarray:
    """The labels of one loop in order, or about `limit` of them. A row that is cut counts once."""
    pairs, count = [], 0
    # Without workers, which would read ahead of the limit.
    with sl.load(source, recipe, shuffle=True, index=True, workers=0, **options) as loader:
        for batch in loader:
            real = batch["_index"] >= 0
            pairs.append(np.stack([batch["_index"][real], batch["cls"][real]]))
            count += np.count_nonzero(real)
            if count >= limit:
                break
    index, found = np.concatenate(pairs, axis=1)
    return found[np.diff(index, prepend=-1) != 0]


def distinct(stream: np.ndarray) -> float:
    """The mean number of different labels in each whole group of consecutive rows."""
    groups = stream[: len(stream) // CONSECUTIVE * CONSECUTIVE].reshape(-1, CONSECUTIVE)
    return 1 + float(np.count_nonzero(np.diff(np.sort(groups)), axis=1).mean())


def after_true_shuffle(rows: int) -> float:
    return distinct(np.random.default_rng(0).permutation(classes.sorted_labels(rows)))
