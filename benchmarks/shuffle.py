"""How well rows that are stored in the order of their labels are shuffled."""

from collections.abc import Callable

from benchmarks.order.accuracy import accuracy
from benchmarks.order.labels import labels


def parts() -> dict[str, Callable]:
    return {"labels": labels, "accuracy": accuracy}
