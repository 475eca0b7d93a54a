"""The dispatcher actor: keeps the datasets, and grants each piece of a pass to one reader."""

import os
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray

from shardloader.errors import CheckpointError
from shardloader.service.actors.job_table import JobTable
from shardloader.service.actors.jobs import ServiceJob
from shardloader.service.actors.journal import Journal
from shardloader.service.messages import Dataset, Description, Grant, Progress

_SWEEP_SECONDS = 0.5


class Dispatcher:
    """The Ray actor around a `JobTable`. It runs no code of the user's, and sees no element."""

    def __init__(self, name: str, journal: Path | None, reader_timeout: float) -> None:
        self._reader_timeout = reader_timeout
        self._refusal: CheckpointError | None = None
        try:
            self._table = JobTable(Journal(journal), time.monotonic())
        except CheckpointError as error:
            self._refusal = error
            return
        # After a restart, Ray still knows the workers.
        self._workers = [n for n in ray.util.list_named_actors() if n.startswith(f"{name}/")]
        itself = ray.get_runtime_context().current_actor
        threading.Thread(target=_keep_sweeping, args=(itself,), daemon=True).start()

    def check(self) -> None:
        if self._refusal:
            raise self._refusal

    def enlist(self, names: list[str]) -> None:
        self._workers = list(dict.fromkeys([*self._workers, *names]))

    def workers(self) -> list[str]:
        return self._workers

    def register(self, dataset_id: str, dataset: Dataset) -> None:
        self._table.register(dataset_id, dataset)

    def dataset(self, dataset_id: str) -> Dataset:
        return self._table.dataset(dataset_id)

    def describe(self, dataset_id: str) -> Description:
        return self._table.dataset(dataset_id).description

    def join(self, key: str, job: ServiceJob, reader: str) -> None:
        self._table.join(key, job, reader, time.monotonic())

    def claim(self, reader: str, progress: Progress, tickets: range, most: int) -> Grant:
        pieces = self._table.claim(
            reader, progress, tickets, most, time.monotonic(), len(self._workers)
        )
        return Grant(pieces, self._workers)

    def leave(self, reader: str, progress: Progress) -> None:
        self._table.leave(reader, progress)

    def sweep(self) -> None:
        """Free what dead readers hold."""
        for reader in self._table.silent(time.monotonic() - self._reader_timeout):
            self._table.leave(reader, {})
            for name in self._workers:
                with suppress(ValueError):  # it is dead for good
                    ray.get_actor(name).forget.remote(reader)

    def status(self) -> dict[str, Any]:
        itself = {"pid": os.getpid(), "node": ray.get_runtime_context().get_node_id()}
        return {"dispatcher": itself, **self._table.status(), "workers": self._workers}


def _keep_sweeping(dispatcher: Any) -> None:
    while True:
        time.sleep(_SWEEP_SECONDS)
        ray.get(dispatcher.sweep.remote())
