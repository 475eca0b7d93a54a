"""What a user's process can ask of a service."""

from contextlib import suppress
from typing import Any

import ray

from shardloader.service.driver.handles import DispatcherHandle, WorkerHandles
from shardloader.service.driver.session import Session
from shardloader.service.messages import Description, PassReply, PassRequest, Progress
from shardloader.service.payloads import Payload
from shardloader.service.target import SessionLost, Target

# Other threads of the trainer wait for the link meanwhile.
_TAKE_SECONDS = 0.05
_STATUS_SECONDS = 2


class Client:
    def __init__(self, target: Target) -> None:
        self._dispatch = DispatcherHandle(target)
        self._sessions: dict[str, Session] = {}

    def check(self) -> None:
        self._dispatch("check")

    def register(self, key: str, pipe: Payload, path: list[str], compression: str | None) -> None:
        dataset = WorkerHandles(self._dispatch).ask_any("prepare", pipe, path, compression)
        self._dispatch("register", key, dataset)

    def describe(self, dataset_id: str) -> Description:
        description: Description = self._dispatch("describe", dataset_id)
        return description

    def length(self, request: PassRequest) -> int:
        if request.copies:
            copies = len(self._dispatch("workers"))
            return copies * self.length(request._replace(copies=False))
        return int(WorkerHandles(self._dispatch).ask_any("length", request))

    def take(self, key: str, request: PassRequest | None, progress: Progress) -> PassReply:
        """A `request` begins the session."""
        if request and key not in self._sessions:
            self._sessions[key] = Session(self._dispatch, request)
        if key not in self._sessions:
            raise SessionLost("the connection to the service broke off; read on to make a new one")
        return self._sessions[key].take(progress, _TAKE_SECONDS)

    def close(self, key: str, progress: Progress) -> None:
        if session := self._sessions.pop(key, None):
            session.close(progress)

    def status(self) -> dict[str, Any]:
        report: dict[str, Any] = self._dispatch("status")
        asked = {}
        for name in report["workers"]:
            with suppress(ValueError):  # it is dead for good
                asked[name] = ray.get_actor(name).status.remote()
        if asked:
            ray.wait(list(asked.values()), num_returns=len(asked), timeout=_STATUS_SECONDS)
        workers = [{"name": name, **_state(asked.get(name))} for name in report["workers"]]
        return {**report, "workers": workers}


def _state(answer: Any) -> dict[str, Any]:
    unknown = dict.fromkeys(["pid", "node", "open_windows", "elements"])
    try:
        if answer is not None:
            return {"state": "up", **ray.get(answer, timeout=0)}
    except ray.exceptions.GetTimeoutError:
        return {"state": "busy", **unknown}
    except ray.exceptions.RayError:
        pass
    return {"state": "down", **unknown}
