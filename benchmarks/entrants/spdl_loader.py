"""SPDL, mapping the hand-vectorised code in threads or in processes."""

from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial

from spdl.pipeline import PipelineBuilder

from benchmarks.entrants.job import Job
from benchmarks.entrants.tasks import Tasks

_worker_tasks = cache(Tasks)


def in_worker(job: Job, index: int) -> list[dict]:
    return _worker_tasks(job)[index]


def batches(job: Job, threads: int = 0, processes: int = 0, thread_queue: bool = False):
    tasks = Tasks(job)
    with ExitStack() as stack:
        builder = PipelineBuilder().add_source(range(len(tasks)))
        if processes:
            pool = stack.enter_context(ProcessPoolExecutor(processes))
            builder.pipe(partial(in_worker, job), concurrency=2 * processes, executor=pool)
        else:
            builder.pipe(tasks.__getitem__, concurrency=threads)
        pipeline = builder.add_sink(4).build(
            num_threads=threads + 1,  # one more for the output queue, whose puts block
            use_thread_output_queue=thread_queue,
        )
        stack.enter_context(pipeline.auto_stop())
        for run in pipeline:
            yield from run
