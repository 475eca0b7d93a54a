"""Checks that a loader delivers each row once, shuffled, zero-padded and in batches that fit."""

import hashlib
from collections import Counter
from collections.abc import Iterable

import numpy as np

from benchmarks.entrants.job import Job
from benchmarks.entrants.table import Table


class WrongRows(Exception):
    pass


def check_epoch(job: Job, batches: Iterable[dict]) -> None:
    table = Table.mapped(job)
    stored = [table.row(index) for index in range(len(table))]
    expected = [_digest(row[job.field], row.get("label")) for row in stored]
    delivered = [digest for batch in batches for digest in _digests(job, batch)]
    missing, extra = Counter(expected) - Counter(delivered), Counter(delivered) - Counter(expected)
    if missing or extra:
        raise WrongRows(f"{missing.total():,} rows are missing and {extra.total():,} are extra")
    if delivered == expected:
        raise WrongRows("the rows are not shuffled")


def _digests(job: Job, batch: dict) -> list[bytes]:
    lines = batch[job.field]
    size = len(lines) * (lines.shape[1] if job.budget else 1)
    if size > job.size:
        raise WrongRows(f"a batch has size {size:,}, over {job.size:,}")
    labels = np.asarray(batch["label"]) if "label" in batch else [None] * len(lines)
    if job.ragged:
        pairs = list(zip(lines, np.asarray(batch[f"{job.field}_length"]), strict=True))
        if any(line[length:].any() for line, length in pairs):
            raise WrongRows("the padding is not zero")
        lines = [line[:length] for line, length in pairs]
    return [_digest(line, label) for line, label in zip(lines, labels, strict=True)]


def _digest(values: np.ndarray, label: np.int64 | None) -> bytes:
    header = f"{values.dtype} {values.shape} {label}".encode()
    return hashlib.sha256(header + values.tobytes()).digest()
