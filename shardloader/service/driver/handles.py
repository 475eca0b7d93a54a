"""The actors of one service as a reader sees them: calls that end in an answer or a clear error."""

import random
from time import monotonic, sleep
from typing import Any

import ray

from shardloader.errors import WorkerError
from shardloader.service.messages import WorkerFailure
from shardloader.service.payloads import Payload
from shardloader.service.target import ReaderError, ServiceError, Target, check_listening

#: A call that has killed this many workers is an error.
MOST_DEATHS = 3
_PATIENCE_SECONDS = 120
_FIRST_ANSWER_SECONDS = 10
_RETRY_SECONDS = 0.25


class DispatcherHandle:
    def __init__(self, target: Target) -> None:
        self.target = target
        try:
            self._actor = ray.get_actor(target.name)
        except ValueError:
            raise ServiceError(
                f"the Ray cluster at {target.address} has no service named {target.name!r}; "
                "it has stopped, or the target is wrong"
            ) from None

    def __call__(self, method: str, *args: Any) -> Any:
        """Waits while a fault-tolerant dispatcher restarts."""
        answer = getattr(self._actor, method).remote(*args)
        deadline = monotonic() + _PATIENCE_SECONDS
        while monotonic() < deadline:
            try:
                return ray.get(answer, timeout=1)
            except ray.exceptions.GetTimeoutError:
                check_listening(self.target.address)
            except ray.exceptions.RayTaskError as error:
                raise error.cause from None
            except ray.exceptions.RayError:
                raise self.target.stopped() from None
        raise ServiceError(f"the service at {self.target} is silent for {_PATIENCE_SECONDS} s")


class WorkerHandles:
    """Tracks which workers are ready. One that fails is asked for its status, which is called a
    greeting here, until Ray has restarted it."""

    def __init__(self, dispatch: DispatcherHandle) -> None:
        self._dispatch = dispatch
        self.actors: dict[str, Any] = {}
        self.ready: list[str] = []
        self.greetings: dict[Any, str] = {}
        self._due: dict[str, float] = {}
        self._failed: set[str] = set()
        self._began = self._last_ready = monotonic()

    def update(self, names: list[str]) -> None:
        for name in names:
            if name not in self.actors:
                try:
                    self.actors[name], self._due[name] = ray.get_actor(name), 0.0
                except ValueError:  # it is dead for good
                    self.actors[name] = None

    def is_awaited(self, name: str) -> bool:
        """Whether a worker that is not ready has merely not answered its first greeting yet."""
        return name not in self._failed and monotonic() - self._began < _FIRST_ANSWER_SECONDS

    def lose(self, name: str) -> None:
        if name in self.ready:
            self.ready.remove(name)
            self._retry(name)

    def _retry(self, name: str) -> None:
        self._failed.add(name)
        self._due[name] = monotonic() + _RETRY_SECONDS

    def greet(self) -> None:
        now = monotonic()
        for name in [name for name, due in self._due.items() if due <= now]:
            del self._due[name]
            self.greetings[self.actors[name].status.remote()] = name
        if self.ready:
            self._last_ready = now
        elif now - self._last_ready > _PATIENCE_SECONDS:
            raise ReaderError(
                f"no worker of the service at {self._dispatch.target} has answered for "
                f"{_PATIENCE_SECONDS} s; add one, or see whether the cluster has room for them"
            )

    def hear(self, greeting: Any) -> None:
        name = self.greetings.pop(greeting)
        try:
            ray.get(greeting)
        except ray.exceptions.RayError:
            self._retry(name)
        else:
            self.ready.append(name)

    def forget(self, reader: str) -> None:
        for actor in filter(None, self.actors.values()):
            actor.forget.remote(reader)

    def ask_any(self, method: str, *args: Any) -> Any:
        """The answer of the first worker that is free."""
        for _ in range(MOST_DEATHS):
            while not self.ready:
                self.update(self._dispatch("workers"))
                self.greet()
                for greeting in wait_for(list(self.greetings), _RETRY_SECONDS):
                    self.hear(greeting)
            name = random.choice(self.ready)
            answer = self.actors[name].attempt.remote(method, *args)
            while not wait_for([answer], 1):
                self._dispatch("check")
            try:
                result = ray.get(answer)
            except ray.exceptions.RayError:
                self._dispatch("check")
                self.lose(name)
                continue
            if isinstance(result, Payload):
                raise WorkerFailure(result)
            return result
        raise WorkerError(f"opening the dataset has killed {MOST_DEATHS} workers of the service")


def wait_for(answers: list[Any], seconds: float) -> list[Any]:
    """All that are ready, as soon as one is."""
    if not answers:
        sleep(seconds)
        return []
    if not ray.wait(answers, timeout=seconds)[0]:
        return []
    return list(ray.wait(answers, num_returns=len(answers), timeout=0)[0])
