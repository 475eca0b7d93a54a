"""What one epoch teaches a softmax regression, in the loader's order and after a true shuffle."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import mean

import numpy as np

import shardloader as sl
from benchmarks.order import classes
from benchmarks.order.classes import CLASSES, FEATURES, ROWS, WINDOWS
from benchmarks.settings import rounds, scaled

BATCH, LEARNING_RATE, TEST_ROWS = 256, 1.0, scaled(20_000, 1_000)


def accuracy(work: Path) -> Iterator[tuple[str, str]]:
    seeds = range(rounds())
    best = [trained(true_shuffle(seed)) for seed in seeds]
    yield "accuracy: a true shuffle", described(best)
    for name, source in classes.sources(work).items():
        scores = [trained(loaded(source, seed)) for seed in seeds]
        points = 100 * (mean(scores) - mean(best))
        yield f"accuracy: {name}", f"{described(scores)}, {points:+.1f} points"


def described(scores: list[float]) -> str:
    return f"{mean(scores):.3f} ({min(scores):.3f} to {max(scores):.3f})"


def true_shuffle(seed: int) -> Iterator[dict]:
    columns, order = classes.in_memory(), np.random.default_rng(seed).permutation(ROWS)
    for rows in np.split(order, range(BATCH, ROWS, BATCH)):
        yield {"x": columns["x"][rows], "cls": columns["cls"][rows]}


def loaded(source, seed: int) -> Iterator[dict]:
    window, fields = ROWS // WINDOWS, ["x", "cls"]
    with sl.load(source, BATCH, shuffle=True, seed=seed, window=window, fields=fields) as loader:
        yield from loader


def trained(batches: Iterable[dict]) -> float:
    """The accuracy on new rows, after plain SGD on these batches."""
    weights, bias = np.zeros((FEATURES, CLASSES), np.float32), np.zeros(CLASSES, np.float32)
    for batch in batches:
        logits = batch["x"] @ weights + bias
        gradient = np.exp(logits - logits.max(axis=1, keepdims=True))
        gradient /= gradient.sum(axis=1, keepdims=True)
        gradient[np.arange(len(gradient)), batch["cls"]] -= 1
        weights -= LEARNING_RATE / BATCH * (batch["x"].T @ gradient)
        bias -= LEARNING_RATE / BATCH * gradient.sum(axis=0)
    labels = classes.sorted_labels(TEST_ROWS)
    logits = classes.features(labels, np.random.default_rng(2)) @ weights + bias
    return float(np.mean(logits.argmax(axis=1) == labels))
