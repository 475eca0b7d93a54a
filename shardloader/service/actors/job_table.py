"""What the dispatcher knows: datasets, jobs, workers, and when each reader was last heard from."""

from time import monotonic
from typing import Any

from shardloader.errors import ConfigError
from shardloader.service.actors.jobs import JobState, ServiceJob
from shardloader.service.actors.journal import Journal
from shardloader.service.messages import Dataset, Description, Grant, Plan, Progress
from shardloader.service.target import SessionLost


class JobTable:
    """The datasets and jobs. Each change is written to the journal before its method returns."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._workers: list[str] = []
        self._datasets: dict[str, Dataset] = journal.read("dataset")
        self._jobs: dict[str, ServiceJob] = journal.read("job")
        self._heard: dict[str, tuple[str, float]] = {}  # each reader's job, and the time
        for key, standing in journal.read("standing").items():
            self._jobs[key].state = standing
            self._heard.update(dict.fromkeys(standing.readers, (key, monotonic())))

    def enlist(self, names: list[str]) -> None:
        self._workers = list(dict.fromkeys([*self._workers, *names]))

    def workers(self) -> list[str]:
        return self._workers

    def register(self, dataset_id: str, dataset: Dataset) -> None:
        self._journal.write(dataset_id, dataset=dataset)
        self._datasets[dataset_id] = dataset

    def dataset(self, dataset_id: str) -> Dataset:
        if dataset_id not in self._datasets:
            known = ", ".join(list(self._datasets)[-5:]) or "none"
            raise ConfigError(
                f"the service has no dataset with the id {dataset_id!r:.80} (the latest: {known}); "
                "register it with register_dataset"
            )
        return self._datasets[dataset_id]

    def describe(self, dataset_id: str) -> Description:
        return self.dataset(dataset_id).description

    def join(self, key: str, offered: ServiceJob, reader: str) -> None:
        """The first reader of a job brings its plan."""
        job = self._jobs.setdefault(key, offered)
        if job.terms != offered.terms:
            raise ConfigError(
                f"the job {job.name!r} reads {job.terms}, not {offered.terms}; "
                "choose another job_name"
            )
        job.state.readers.setdefault(reader, {})
        self._heard[reader] = key, monotonic()
        self._journal.write(key, job=job, standing=job.state)

    def claim(self, reader: str, progress: Progress, tickets: range, most: int) -> Grant:
        if reader not in self._heard:
            raise SessionLost(
                "the service took this reader for dead, as it was silent for longer than "
                "reader_timeout, and has given its windows to others"
            )
        key = self._heard[reader][0]
        self._heard[reader], job = (key, monotonic()), self._jobs[key]
        job.report(reader, progress)
        pieces = job.grant(reader, tickets, most, len(self._workers))
        if progress or pieces:
            self._journal.write(key, standing=job.state)
        return Grant(pieces, self._workers)

    def leave(self, reader: str, progress: Progress) -> None:
        if reader not in self._heard:
            return
        key = self._heard.pop(reader)[0]
        job = self._jobs[key]
        job.report(reader, progress)
        job.leave(reader)
        if job.name is None:
            del self._jobs[key]
            self._journal.delete(key, "job", "standing")
            return
        if not (job.waiting or job.state.readers):
            # Its name stays, so that a reader who comes late does not begin the pass again.
            job.plan, job.state = Plan([]), JobState()
        self._journal.write(key, job=job, standing=job.state)

    def silent(self, since: float) -> list[str]:
        return [reader for reader, (_, heard) in self._heard.items() if heard < since]

    def status(self) -> dict[str, Any]:
        datasets = [
            {"id": key, "pipe": about.label, "compression": about.compression}
            for key, (about, _, _) in self._datasets.items()
        ]
        jobs = [
            {
                "name": job.name,
                "dataset": job.dataset_id,
                "epoch": job.epoch,
                "readers": len(job.state.readers),
                "windows_held": job.held,
                "windows_waiting": job.waiting,
            }
            for job in self._jobs.values()
        ]
        return {"datasets": datasets, "jobs": jobs, "workers": self._workers}
