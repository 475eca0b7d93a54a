"""How well rows are shuffled, and what that costs."""

import sys
from pathlib import Path

from benchmarks.order.accuracy import accuracy
from benchmarks.order.costs import memory, speed
from benchmarks.order.labels import labels
from benchmarks.settings import chosen

PARTS = {"labels": labels, "accuracy": accuracy, "speed": speed, "memory": memory}


def measure(work: Path) -> list[tuple[str, str]]:
    wanted, rows = chosen("parts", list(PARTS)), []
    for name, part in PARTS.items():
        if name not in wanted:
            rows.append((name, "not run: `--parts` leaves it out"))
            continue
        for row in part(work):
            print(*row, sep=": ", file=sys.stderr, flush=True)
            rows.append(row)
    return rows
