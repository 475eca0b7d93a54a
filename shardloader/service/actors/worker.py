"""The worker actor: makes the next run of a piece whenever a reader asks for it.

A run belongs to the reader that asked, so a worker holds no elements: only open cursors.
"""

import os
import sys
from collections.abc import Hashable
from contextlib import closing
from typing import Any

import ray

from shardloader.errors import WorkerError
from shardloader.service.actors.served import ServedPipe, serve
from shardloader.service.actors.streams import Stream
from shardloader.service.messages import Dataset, PassRequest, Piece, Plan, ServedRun
from shardloader.service.payloads import Payload, error_payload, stored_payload

# Datasets that nobody reads are kept, with their caches, for the next epoch; but only so many.
_MOST_IDLE_DATASETS = 2


class Worker:
    def __init__(self, service: str, environment: dict[str, str | None]) -> None:
        self._service = service
        for name, value in environment.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})
        # By their id and the order of their loaders, the least recently used first.
        self._datasets: dict[Hashable, tuple[ServedPipe, str | None]] = {}
        self._streams: dict[tuple[str, int], tuple[Hashable, Stream]] = {}
        self._elements = 0

    def status(self) -> dict[str, Any]:
        return {
            "pid": os.getpid(),
            "node": ray.get_runtime_context().get_node_id(),
            "open_windows": len(self._streams),
            "elements": self._elements,
        }

    def attempt(self, method: str, *args: Any) -> Any:
        """Call a method that may run the user's code. Its error comes as a `Payload`, for the
        reader to open."""
        try:
            return getattr(self, method)(*args)
        except Exception as error:
            return error_payload(error)

    def prepare(self, pipe: Payload, path: list[str], compression: str | None) -> Dataset:
        with closing(_serve(pipe, path)) as served:
            description = served.describe(compression)
            # A loader has now looked at all its shards, which spares each worker that.
            return Dataset(description, stored_payload(served.pipe), path)

    def plan(self, request: PassRequest) -> Plan:
        return self._served(request)[0].plan(request)

    def length(self, request: PassRequest) -> int:
        return self._served(request)[0].length(request)

    def make(self, reader: str, ticket: int, request: PassRequest, piece: Piece) -> ServedRun:
        """The next run of the piece, whether or not this worker made the one before."""
        served, compression = self._served(request)
        _, stream = self._streams.pop((reader, ticket), (None, None))
        if stream is None or stream.left is None or stream.left.first != piece.first:
            if stream:
                stream.close()
            stream = served.stream(request, piece)
        run = stream.run(ticket, compression)
        self._elements += run.made
        if run.after is None or run.failure:
            stream.close()
        else:
            self._streams[reader, ticket] = (request.dataset_id, request.orders), stream
        return run

    def forget(self, reader: str) -> None:
        for key in [key for key in self._streams if key[0] == reader]:
            self._streams.pop(key)[1].close()

    def _served(self, request: PassRequest) -> tuple[ServedPipe, str | None]:
        key = request.dataset_id, request.orders
        if (known := self._datasets.pop(key, None)) is None:
            description, pipe, path = ray.get(ray.get_actor(self._service).dataset.remote(key[0]))
            known = _serve(pipe, path, request.orders), description.compression
        read = {dataset for dataset, _ in self._streams.values()}
        for idle in [other for other in self._datasets if other not in read][:-_MOST_IDLE_DATASETS]:
            self._datasets.pop(idle)[0].close()
        self._datasets[key] = known
        known[0].attend(request)
        return known


def _serve(pipe: Payload, path: list[str], orders: tuple[Any, ...] | None = None) -> ServedPipe:
    sys.path += [entry for entry in path if entry not in sys.path and os.path.exists(entry)]
    try:
        return serve(pipe, orders)
    except ImportError as error:
        raise WorkerError(
            f"a worker cannot load the dataset: {error}; install that module on every node"
        ) from error
