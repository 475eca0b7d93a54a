"""Starting a service, and looking at one."""

import os
import re
import secrets
import shutil
import tempfile
import time
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from shardloader.arguments import MOST_WORKERS, is_finite, whole_number
from shardloader.errors import ConfigError, ShardloaderError
from shardloader.service.driver.host import Host, Settings
from shardloader.service.link import Link, ask, unlink
from shardloader.service.target import EMBEDDED, NAME, Target

_EXIT_SECONDS = 10


class Cluster:
    """A running service, as `start` returns it.

    It ends with `stop`, at the end of a `with` block, or with the process that started it.

    Example:
        >>> with service.start(workers=1) as cluster:
        ...     dataset_id = service.register_dataset(cluster.target, sl.load("shards", 64))
    """

    def __init__(self, host: Link, settings: Settings, worker_options: Mapping[str, Any]) -> None:
        self._host, self._worker_options = host, worker_options
        self._targets: list[Target] = []
        self._end = weakref.finalize(self, _end, os.getpid(), host, settings.folder, self._targets)

    @property
    def target(self) -> str:
        """The address that readers give to reach the service: `HOST:PORT/NAME`."""
        return str(self._targets[0])

    def add_worker(self, **worker_options: Any) -> str:
        """Start one more worker. Passes that are under way begin to use it.

        Args:
            **worker_options: Ray's actor options, on top of those given to `start`.

        Returns:
            The worker's name.

        Raises:
            ServiceError: The service has stopped.

        Example:
            >>> with service.start(workers=1) as cluster:
            ...     name = cluster.add_worker()
        """
        return self._add_workers(1, worker_options)[0]

    def stop(self) -> None:
        """End the dispatcher and the workers, and Ray if `start` began it. Readers get an error.

        Example:
            >>> cluster = service.start(workers=1)
            >>> cluster.stop()
        """
        _running.discard(self)
        self._end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"<data service at {self.target}{'' if self._end.alive else ', stopped'}>"

    def _add_workers(self, count: int, options: Mapping[str, Any]) -> list[str]:
        return list(self._host.call("add_workers", count, {**self._worker_options, **options}))

    def _alive(self) -> bool:
        return bool(self._host.call("alive"))


# `start().target` keeps no reference, and its service must not end for that.
_running: set[Cluster] = set()


def start(
    workers: int = 2,
    address: str | None = None,
    work_dir: str | os.PathLike[str] | None = None,
    fault_tolerant_mode: bool = False,
    *,
    name: str | None = None,
    worker_options: Mapping[str, Any] | None = None,
    reader_timeout: float = 30.0,
) -> Cluster:
    """Start a data service: workers that make batches, and a dispatcher that assigns their work.

    Args:
        workers: The number of workers to begin with.
        address: The Ray cluster to run on, as `HOST:PORT` or `"auto"`. By default the service
            starts a Ray of its own on this machine.
        work_dir: The folder for the state that `fault_tolerant_mode` keeps.
        fault_tolerant_mode: Whether registered datasets and progress survive the dispatcher.
        name: The end of the service's target; by default it is random.
        worker_options: Ray's actor options for each worker, such as `num_cpus`.
        reader_timeout: The seconds of silence after which a reader counts as dead; at least 2.

    Returns:
        The running service. Readers need its `target`.

    Raises:
        ConfigError: Ray is not installed, `fault_tolerant_mode` has no `work_dir`, or an argument
            is out of range.
        ServiceError: Ray cannot be started or reached.

    Example:
        >>> with service.start(workers=2) as cluster:
        ...     remote = service.distribute("distributed_epoch", cluster.target)
        ...     batches = list(sl.load("shards", 64).pipe.apply(remote))
    """
    workers = whole_number(workers, "workers", 0, MOST_WORKERS)
    if fault_tolerant_mode and work_dir is None:
        raise ConfigError("fault_tolerant_mode needs a work_dir to keep the dispatcher's state in")
    if address is not None and not isinstance(address, str):
        raise ConfigError(f'address must be HOST:PORT, "auto" or None, not {address!r:.80}')
    if name is not None and not (isinstance(name, str) and re.fullmatch(NAME, name)):
        raise ConfigError(f"name must be up to 64 letters, digits, '.', '_' and '-', not {name!r}")
    if not (is_finite(reader_timeout) and reader_timeout >= 2):
        raise ConfigError(f"reader_timeout must be 2 seconds or more, not {reader_timeout!r}")
    journal = None
    if fault_tolerant_mode and work_dir is not None:
        Path(work_dir).mkdir(mode=0o700, parents=True, exist_ok=True)
        journal = Path(work_dir).absolute() / "dispatcher.sqlite"

    host = Link(Host(), "the service")
    name = (EMBEDDED if address is None else "") + (name or secrets.token_hex(4))
    folder = _socket_folder() if address is None else None
    settings = Settings(name, address, folder, journal, reader_timeout)
    cluster = Cluster(host, settings, dict(worker_options or {}))
    try:
        cluster._targets.append(host.call("start", settings))
        cluster._add_workers(workers, {})
    except BaseException:
        cluster._targets.clear()  # the host may be in the middle of a call: do not wait for it
        cluster.stop()
        raise
    _running.add(cluster)
    return cluster


def status(target: str) -> dict[str, Any]:
    """Ask a service what it is doing.

    Args:
        target: The service's `HOST:PORT/NAME`.

    Returns:
        A dict with the `dispatcher`, and lists of the `datasets`, `jobs` and `workers`.

    Raises:
        ConfigError: `target` has another form.
        ServiceError: The service cannot be reached.

    Example:
        >>> with service.start(workers=2) as cluster:
        ...     len(service.status(cluster.target)["workers"])
        2
    """
    return dict(ask(Target.parse(target), "status"))


def _socket_folder() -> Path:
    """Ray puts Unix sockets some 65 characters below it, and their paths end at 103."""
    base = tempfile.gettempdir()
    return Path(tempfile.mkdtemp(prefix="sl-", dir=base if len(base) < 24 else "/tmp"))


def _end(owner: int, host: Link, folder: Path | None, targets: list[Target]) -> None:
    if os.getpid() != owner:  # a fork is exiting
        return
    import psutil

    processes = []
    with suppress(psutil.Error):
        for pid in host.pids:
            processes += psutil.Process(pid).children(recursive=True)
    for target in targets:
        with suppress(ShardloaderError):
            host.call("stop")
        unlink(target)
    host.close()
    _end_all(processes)
    if folder:
        shutil.rmtree(folder, ignore_errors=True)


def _end_all(processes: list[Any]) -> None:
    """An embedded Ray's workers have process groups of their own, and outlast the host a while."""
    import psutil

    deadline = time.monotonic() + _EXIT_SECONDS
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    for process in processes:
        with suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.01)
