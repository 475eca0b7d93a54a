"""Grain, mapping the hand-vectorised code in threads or in processes."""

import grain

from benchmarks.entrants.job import Job
from benchmarks.entrants.tasks import Tasks


def batches(job: Job, threads: int = 0, processes: int = 0):
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads)
    dataset = grain.MapDataset.source(Tasks(job)).to_iter_dataset(options)
    if processes:
        dataset = dataset.mp_prefetch(
            grain.MultiprocessingOptions(num_workers=processes, per_worker_buffer_size=2)
        )
    runs = iter(dataset)
    try:
        for run in runs:
            yield from run
    finally:
        runs.close()
