"""A helper process that talks to Ray, so that the user's own process never has to.

Ray allows a process one cluster and one token, reads its settings at import, takes over SIGTERM,
and ends a process whose cluster has gone. None of that may happen to a trainer.
"""

import importlib.util
import os
import threading
import weakref
from collections import deque
from contextlib import suppress
from typing import Any

from shardloader.errors import ConfigError, ShardloaderError, WorkerError
from shardloader.execution.processes.executor import ProcessExecutor
from shardloader.pipes.errors import deliver
from shardloader.service.driver.entry import Connection, perform
from shardloader.service.payloads import Payload
from shardloader.service.target import ReaderError, ServiceError, Target, check_listening
from shardloader.wording import install_hint


class Link:
    """Calls the methods of an object in the helper process, from any thread."""

    def __init__(self, driver: object, label: str) -> None:
        if importlib.util.find_spec("ray") is None:
            raise ConfigError(f"the data service needs Ray; {install_hint('ray')}")
        self._executor = ProcessExecutor(driver, {"link": 1})
        weakref.finalize(self, self._executor.close)
        self._label = label
        self._lock = threading.Lock()
        self._deferred: deque[tuple[Any, ...]] = deque()

    @property
    def closed(self) -> bool:
        return self._executor.closed

    @property
    def pids(self) -> list[int]:
        return self._executor.pids

    def call(self, method: str, *args: Any) -> Any:
        try:
            with self._lock:
                return self._call(method, *args)
        finally:
            self._catch_up()

    def tell(self, method: str, *args: Any) -> None:
        """Call as soon as the link is free. A finaliser may do this in the middle of a call."""
        self._deferred.append((method, *args))
        self._catch_up()

    def close(self) -> None:
        if not self.closed:
            with self._lock:
                self._executor.close()

    def _catch_up(self) -> None:
        while self._deferred and not self.closed and self._lock.acquire(blocking=False):
            try:
                with suppress(ShardloaderError, IndexError):
                    self._call(*self._deferred.popleft())
            finally:
                self._lock.release()

    def _call(self, method: str, *args: Any) -> Any:
        if self.closed:
            raise ServiceError(f"{self._label} has stopped")
        task = self._executor.submit("link", perform, method, *args, label=self._label)
        try:
            result = task.result()
        except ShardloaderError as error:
            if isinstance(error, WorkerError) and task.crash:
                raise ServiceError(f"{self._label} is lost: Ray ended the connection") from error
            error.__notes__ = []  # the helper's traceback says nothing that the message does not
            raise
        except BaseException:
            task.cancel()
            raise
        return deliver(result.value()) if isinstance(result, Payload) else result


_links: dict[tuple[int, Target], Link] = {}


def link_to(target: Target) -> Link:
    """This process's link to a service, which lasts until that service stops."""
    key = os.getpid(), target
    if (known := _links.get(key)) is not None and not known.closed:
        return known
    link = Link(Connection(target), f"the service at {target}")
    try:
        check_listening(target.address)
        link.call("call", "check")
    except BaseException:
        link.close()
        raise
    if (known := _links.get(key)) is not None and not known.closed:  # another thread was quicker
        link.close()
        return known
    _links[key] = link
    return link


def unlink(target: Target) -> None:
    if (link := _links.pop((os.getpid(), target), None)) is not None:
        link.close()


def ask(target: Target, method: str, *args: Any) -> Any:
    """One call to a service. After a failure, the next call connects afresh."""
    try:
        return link_to(target).call("call", method, *args)
    except ServiceError as error:
        if not isinstance(error, ReaderError):
            unlink(target)
        raise
