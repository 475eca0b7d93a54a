"""A hand-vectorised NumPy loop in one process."""

from benchmarks.entrants.job import Job
from benchmarks.entrants.tasks import Tasks


class LazyTasks(Tasks):
    """Each batch is made as it is asked for, so that its memory is reused while still cached."""

    def make(self, table, planned):
        return map(table.take, planned)


def batches(job: Job):
    tasks = LazyTasks(job)
    for index in range(len(tasks)):
        yield from tasks[index]
