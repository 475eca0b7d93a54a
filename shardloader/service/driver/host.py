"""The owner of a service's actors. Ray ends them when this process ends for any reason."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from shardloader.errors import ConfigError, ShardloaderError
from shardloader.service.driver.ray_cluster import embed, join
from shardloader.service.target import ServiceError, Target

# A worker that is not up by then is waiting for room on the cluster, and joins when there is some.
_WORKER_START_SECONDS = 60


class Settings(NamedTuple):
    name: str
    #: An existing cluster, or else the folder for an embedded one.
    address: str | None
    folder: Path | None
    journal: Path | None
    reader_timeout: float


class Host:
    def __init__(self) -> None:
        self._actors: list[Any] = []
        self._environment: dict[str, str | None] = {}

    def start(self, settings: Settings) -> Target:
        if settings.folder:
            # Ray's daemons get a home of their own; the user's functions need the real one.
            self._environment = {"HOME": os.environ.get("HOME")}
        address = embed(settings.folder) if settings.folder else join(str(settings.address))
        import ray

        from shardloader.service.actors.dispatcher import Dispatcher

        self._name = name = settings.name
        restarts = -1 if settings.journal else 0
        options = {"num_cpus": 0, "max_restarts": restarts, "max_task_retries": restarts}
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}  # where the journal is
        try:
            actor = ray.remote(Dispatcher).options(name=name, label_selector=here, **options)
            self._actors.append(actor.remote(name, settings.journal, settings.reader_timeout))
            ray.get(self._actors[0].check.remote())
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
        except ray.exceptions.ActorAlreadyExistsError:
            raise ConfigError(f"the cluster at {address} has a service {name!r} already") from None
        except ray.exceptions.RayError as error:
            raise ServiceError(f"the dispatcher did not start: {error}") from None
        return Target(address, name)

    def add_workers(self, count: int, options: dict[str, Any]) -> list[str]:
        if not self._actors:
            raise ServiceError("the service has stopped: the process that held it has died")
        import ray

        from shardloader.service.actors.worker import Worker

        options = {"num_cpus": 0, "scheduling_strategy": "SPREAD", "max_restarts": -1, **options}
        names = [f"{self._name}/worker-{len(self._actors) + n}" for n in range(count)]
        try:
            actors = [ray.remote(Worker).options(name=name, **options) for name in names]
            workers = [actor.remote(self._name, self._environment) for actor in actors]
        except (TypeError, ValueError) as error:
            raise ConfigError(f"Ray refuses the worker_options: {error}") from None
        self._actors += workers
        try:
            ray.get(self._actors[0].enlist.remote(names))
            greetings = [worker.status.remote() for worker in workers]
            if greetings:
                ray.get(ray.wait(greetings, num_returns=count, timeout=_WORKER_START_SECONDS)[0])
        except ray.exceptions.RayError as error:
            raise ServiceError(f"a worker did not start: {error}") from None
        return names

    def alive(self) -> bool:
        if not self._actors:
            return False
        import ray

        try:
            ray.get(self._actors[0].check.remote())
        except (ray.exceptions.RayError, ShardloaderError):
            return False
        return True

    def stop(self) -> None:
        if not self._actors:
            return
        import ray

        for actor in self._actors:
            ray.kill(actor)
        self._actors = []
