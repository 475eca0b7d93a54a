"""The training loop that is the same for every loader, and its clock."""

import math
from collections.abc import Iterable, Iterator
from time import perf_counter

from benchmarks.entrants.job import Job

_PAGE, _SMALL = 4 << 10, 64 << 10


def consume(batches: Iterable[dict], field: str, rows=math.inf, seconds=math.inf) -> int:
    """Take batches until either limit is reached, and return their rows.

    One value is read from each page of a large batch, so that memory which is handed over
    unmapped or unread is paid for; of a small batch, the last value.
    """
    taken, deadline = 0, perf_counter() + seconds
    for batch in batches:
        array = batch[field]
        if array.nbytes > _SMALL:
            array.reshape(-1)[:: _PAGE // array.itemsize].max()
        else:
            array.item(-1)
        taken += len(array)
        if taken >= rows or perf_counter() > deadline:
            break
    return taken


def time_epochs(job: Job, batches: Iterator[dict], stretch: float, patience: float) -> dict:
    """Rows a second in the first epoch and in later ones, from a generator not yet started.

    A first epoch that is not over `patience` seconds after its first batch is extrapolated, and
    the next `stretch` seconds of it stand for later epochs.
    """
    start = perf_counter()
    opening = consume(batches, job.field, 1)
    opened = perf_counter()
    rest = job.rows - opening
    taken = consume(batches, job.field, rest, patience)
    ended = perf_counter()
    first = job.rows / (opened - start + (ended - opened) * rest / taken)
    whole, later = taken >= rest, 0
    if whole:
        while perf_counter() - ended < stretch:
            later += consume(batches, job.field, job.rows)
    else:
        later = consume(batches, job.field, seconds=stretch)
    return {"first": first, "later": later / (perf_counter() - ended), "whole": whole}
