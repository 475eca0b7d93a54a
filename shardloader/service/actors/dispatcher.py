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
from shardloader.service.actors.journal import Journal

_SWEEP_SECONDS = 0.5


class Dispatcher(JobTable):
    """A `JobTable` as a Ray actor. It runs no code of the user's, and sees no element."""

    def __init__(self, name: str, journal: Path | None, reader_timeout: float) -> None:
        self._reader_timeout = reader_timeout
        self._refusal: CheckpointError | None = None
        try:
            super().__init__(Journal(journal))
        except CheckpointError as error:
            self._refusal = error
            return
        # After a restart, Ray still knows the workers.
        self.enlist([n for n in ray.util.list_named_actors() if n.startswith(f"{name}/")])
        itself = ray.get_runtime_context().current_actor
        threading.Thread(target=_keep_sweeping, args=(itself,), daemon=True).start()

    def check(self) -> None:
        if self._refusal:
            raise self._refusal

    def sweep(self) -> None:
        """Free what dead readers hold."""
        for reader in self.silent(time.monotonic() - self._reader_timeout):
            self.leave(reader, {})
            for name in self._workers:
                with suppress(ValueError):  # it is dead for good
                    ray.get_actor(name).forget.remote(reader)

    def status(self) -> dict[str, Any]:
        itself = {"pid": os.getpid(), "node": ray.get_runtime_context().get_node_id()}
        return {"dispatcher": itself, **super().status()}


def _keep_sweeping(dispatcher: Any) -> None:
    while True:
        time.sleep(_SWEEP_SECONDS)
        ray.get(dispatcher.sweep.remote())
