"""Distinct labels among consecutive rows, as a share of those after a true shuffle."""

import math
from collections.abc import Iterator
from pathlib import Path
from statistics import mean

import numpy as np

import shardloader as sl
from benchmarks.order import classes
from benchmarks.order.classes import CLASSES, NARROW_ROWS, ROWS, TAR_ROWS, WINDOWS

CONSECUTIVE, BATCH, RANKS = 256, 32, 4
RECIPES = {
    "Rows": sl.Rows(BATCH),
    "Buckets": sl.Buckets(BATCH),
    "Budget": sl.Budget(512),
    "Packed": sl.Packed(128, 4),
    "Concat": sl.Concat(128, 4),
}
ROW_GROUPS = 20, 200
TWO_RECIPES = "Rows", "Buckets"


def labels(work: Path) -> Iterator[tuple[str, str]]:
    for name, source in classes.sources(work).items():
        yield f"labels: {name}", shares(source, RECIPES, fields=["cls", "ids"])
    # These are slow to read, so only the first windows are counted.
    yield (
        f"labels: a tar for each class, {TAR_ROWS:,} rows",
        shares(classes.tars(work), RECIPES, TAR_ROWS, limit=2 * TAR_ROWS // WINDOWS),
    )
    for rows in ROW_GROUPS:
        name = f"Parquet, row groups of {rows} rows, {ROWS // WINDOWS // rows:,} in a window"
        yield f"labels: {name}", shares(classes.parquet(work, rows), RECIPES, limit=ROWS // WINDOWS)
    narrow = distinct(delivered(classes.narrow_shards(work), CONSECUTIVE))
    yield (
        f"labels: the default window, {NARROW_ROWS:,} rows of 8 bytes",
        f"`Rows` {narrow / after_true_shuffle(NARROW_ROWS):.2f}",
    )
    for name, (source, options) in variants(classes.shards(work, CLASSES)).items():
        yield f"labels: {name}", shares(source, TWO_RECIPES, fields=["cls", "ids"], **options)


def variants(folder: Path) -> dict[str, tuple[object, dict]]:
    """Sources and options under which all classes stay equally likely."""
    files, generator = sorted(folder.glob("*.npz")), np.random.default_rng(0)
    halves = sl.Mix([(files[: CLASSES // 2], 1), (files[CLASSES // 2 :], 1)])
    selection = sl.Select(folder, generator.random(ROWS) < 0.5)
    weighted = sl.Weighted(folder, generator.uniform(0.5, 1.5, ROWS), rows=ROWS)
    total = ROWS // (8 * BATCH)
    return {
        f"each of {RANKS} ranks": (folder, {"world_size": RANKS}),
        "a `Mix` of the two halves of the classes": (halves, {}),
        "a `Select` of a random half": (selection, {"rows": ROWS // 2}),
        "`Weighted`, by random weights": (weighted, {}),
        "`Steps(8, total=...)`": (folder, {"steps": sl.Steps(8, total=total)}),
        "`Steps(8, lanes=4)`": (folder, {"steps": sl.Steps(8, lanes=4)}),
        "`Steps(8, total=..., lanes=4)`": (folder, {"steps": sl.Steps(8, total=total, lanes=4)}),
    }


def shares(source, recipes, rows: int = ROWS, world_size: int = 1, **options) -> str:
    """A figure for each of the named recipes, with ten windows. Of ranks, it is their mean."""
    figures, best = [], after_true_shuffle(rows)
    for name in recipes:
        streams = (
            delivered(
                source,
                RECIPES[name],
                window=rows // WINDOWS,
                ranks=sl.Ranks(rank, world_size),
                **options,
            )
            for rank in range(world_size)
        )
        figures.append(f"`{name}` {mean(map(distinct, streams)) / best:.2f}")
    return ", ".join(figures)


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
