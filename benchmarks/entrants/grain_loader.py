"""Grain, mapping the hand-vectorised code in threads or in processes."""

import pickle

import grain

from benchmarks.entrants.job import Job
from benchmarks.entrants.tasks import Tasks


def batches(job: Job, threads: int = 0, processes: int = 0):
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads)
    dataset = grain.MapDataset.source(Tasks(job)).to_iter_dataset(options)
    # Each array would get a shared-memory segment of its own, which pays only for large ones.
    pickled = processes and job.run > 1
    if pickled:
        dataset = dataset.map(pickle.dumps)
    if processes:
        dataset = dataset.mp_prefetch(
            grain.MultiprocessingOptions(num_workers=processes, per_worker_buffer_size=2)
        )
    runs = iter(dataset)
    try:
        for run in runs:
            yield from pickle.loads(run) if pickled else run
    finally:
        runs.close()
