"""What one epoch teaches a softmax regression, in the loader's order and after a true shuffle."""

from collections.abc import Iterable, Iterator
from statistics import mean

import numpy as np

import shardloader as sl
from benchmarks.order import classes
from benchmarks.order.classes import CLASSES, FEATURES, ROWS, WINDOWS
from benchmarks.settings import rounds, scaled

BATCH, LEARNING_RATE, TEST_ROWS = 256, 1.0, scaled(20_000, 1_000)


def accuracy() -> Iterator[str]:
    shards, seeds = classes.shards(CLASSES), range(rounds())
    ours = mean(trained(loaded(shards, seed)) for seed in seeds)
    best = mean(trained(true_shuffle(seed)) for seed in seeds)
    yield (
        f"After one epoch on a shard for each class, a linear model is right on {ours:.1%} of new "
        f"rows. After a true shuffle it is right on {best:.1%}."
    )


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
