"""The worker's side: take a task, run it, reply, until the trainer goes."""

import os
import socket
import threading
import time
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from shardloader.execution.executor import waking_politely
from shardloader.execution.failures import Failure
from shardloader.execution.pickling import Bytes, Names
from shardloader.execution.processes.messages import (
    TRAINER_ARENA,
    Message,
    Ready,
    Reply,
    Request,
    Start,
    decode,
    encode,
)
from shardloader.execution.processes.payloads import Payload, PayloadWriter, Stored
from shardloader.execution.task import Keep, SharedValue, TaskContext, running, unsendable
from shardloader.memory.arena import HEADER_BYTES, Arena, Region
from shardloader.memory.mapping import Mapping

_PARENT_CHECK_SECONDS = 0.5
_MOST_CACHED_MAPPINGS = 64


class Worker:
    def __init__(self, start: Start) -> None:
        self._fds = start.arena_fds
        fd = self._fds[start.arena]
        self._arena = Arena(fd, start.arena, start.idle_bytes)
        self._header = Mapping(fd, 0, HEADER_BYTES, "write").array().view("int64")
        self._shared: dict[int, SharedValue[Any]] = {}
        self._inbox: dict[int, Bytes] = {}
        self._names = Names(self._find_shared)
        self._writer = PayloadWriter(self._arena, self._names.classes, everything=start.lock_memory)
        self.task = TaskContext(
            empty=self._writer.empty,
            is_placed=self._writer.is_placed,
            progress=self._header.data,
            known=self._names.classes,
        )
        self._context: Any = None
        self._broken: Exception | None = None
        try:
            self._context, classes = start.context.open(self._view, self._names)
            self._names.classes.extend(classes)
        except Exception as error:
            error.add_note("A worker could not load the functions that were sent to it.")
            self._broken = error

    def serve(self, request: Request) -> Reply:
        for number in request.forget:
            self._shared.pop(number, None)
        for offset in request.free:
            self._arena.free(offset)
        started, cpu = time.perf_counter(), time.process_time()
        self._header[:3] = request.number, -1, -1
        self.task.sections, self.task.foreign = {}, []
        try:
            outcome, kept = self._run(request.call)
            failed = False
        except BaseException as error:
            outcome, kept, failed = self._writer.pack(Failure.capture(error)), None, True
        self._writer.free_unused()
        self._header[0] = 0
        times = started, time.perf_counter() - started, time.process_time() - cpu
        sections, foreign = self.task.sections, bool(self.task.foreign)
        return Reply(request.number, outcome, failed, kept, *times, sections, foreign)

    def _run(self, call: Payload) -> tuple[Payload, Stored | None]:
        if self._broken:
            raise self._broken
        fn, args = call.open([self._read(region) for region in call.regions], self._names)
        result = fn(self._context, *args)
        try:
            if not isinstance(result, Keep):
                return self._writer.pack(result), None
            kept = Stored.make(result.value, self._arena, self._names.classes)
            return self._writer.pack(result.summary), kept
        except Exception as error:
            raise unsendable(error) from error

    def _read(self, region: Region) -> Bytes:
        """A copy: the task may change or keep its arguments, and may have to be run again."""
        if region.offset not in self._inbox:
            if len(self._inbox) >= _MOST_CACHED_MAPPINGS:
                self._inbox.clear()
            mapping = Mapping(self._fds[TRAINER_ARENA], region.offset, region.size, "read")
            self._inbox[region.offset] = mapping.array()
        return self._inbox[region.offset][: region.used].copy()

    def _view(self, stored: Stored) -> Bytes:
        offset, size, _ = stored.region
        return Mapping(self._fds[stored.arena], offset, size, "private").array()

    def _find_shared(self, number: int, stored: Stored) -> SharedValue[Any]:
        if number not in self._shared:
            opener = partial(stored.open, self._view, self._names)
            self._shared[number] = SharedValue(number, opener, lambda: stored)
        return self._shared[number]


def main(fd: int, parent: int) -> NoReturn:
    threading.Thread(target=_follow, args=(parent,), daemon=True).start()
    channel = socket.socket(fileno=fd)
    channel.set_inheritable(False)
    os.register_at_fork(after_in_child=channel.close)
    received = bytearray()

    def receive() -> Message:
        while (message := decode(received)) is None:
            with waking_politely():
                data = channel.recv(1 << 16)
            if not data:
                raise ConnectionError
            received.extend(data)
        return message

    with suppress(ConnectionError):
        start = receive()
        assert isinstance(start, Start)
        for arena_fd in start.arena_fds.values():
            os.set_inheritable(arena_fd, False)
        worker = Worker(start)
        channel.sendall(encode(Ready()))
        running.set(worker.task)
        while isinstance(request := receive(), Request):
            channel.sendall(encode(worker.serve(request)))
    os._exit(0)  # threads that a user's function left behind must not keep us


def _follow(parent: int) -> None:
    """The lifeline is quicker, but only Linux has it, and a fork made in C holds it open."""
    while os.getppid() == parent:
        time.sleep(_PARENT_CHECK_SECONDS)
    os._exit(0)
