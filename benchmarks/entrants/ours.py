"""shardloader, as a user would call it."""

import shardloader as sl
from benchmarks.entrants.job import Job

VERSION = sl.__version__  # A bare checkout has no package metadata.
load = sl.load  # Imported now, as the peers are, and not on the clock.


def loader_of(job: Job, **options) -> sl.DatasetLoader:
    recipe = sl.Budget if job.budget else sl.Buckets if job.ragged else sl.Rows

    def transform(row: dict) -> dict:
        return {job.field: job.transform(row[job.field])}

    return load(
        job.shards,
        recipe(job.size),
        fields={job.field: sl.Field(job.columns)} if job.columns else None,
        shuffle=True,
        cache=not job.codec,
        transform=transform if job.loops else None,
        **options,
    )


def batches(job: Job, workers="auto"):
    with loader_of(job, workers=workers) as loader:
        for _ in range(job.epochs):
            yield from loader
