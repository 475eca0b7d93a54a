"""What the trainer and a worker say to each other, and its framing on their socket."""

import pickle
from typing import NamedTuple

from shardloader.execution.processes.payloads import Payload, Stored

TRAINER_ARENA = 0
_LENGTH_BYTES = 4


class Start(NamedTuple):
    arena: int
    arena_fds: dict[int, int]
    context: Stored
    lock_memory: bool
    idle_bytes: int


class Ready(NamedTuple):
    """The worker has loaded its context, so a task's time counts from here."""


class Request(NamedTuple):
    number: int
    call: Payload  # (fn, args), in the trainer's arena
    free: list[int]  # offsets in the worker's arena
    forget: list[int]  # shared values


class Reply(NamedTuple):
    number: int
    outcome: Payload  # the result, a kept result's summary, or a Failure
    failed: bool
    kept: Stored | None
    started: float
    seconds: float
    cpu_seconds: float
    sections: dict[str, float]
    foreign: bool  # whether unpickling the outcome runs code of the user's


Message = Start | Ready | Request | Reply


def encode(message: Message) -> bytes:
    data = pickle.dumps(message, protocol=5)
    return len(data).to_bytes(_LENGTH_BYTES) + data


def decode(received: bytearray) -> Message | None:
    """Take the first message off `received`, if all of it is there."""
    end = _LENGTH_BYTES + int.from_bytes(received[:_LENGTH_BYTES])
    if len(received) < end:
        return None
    message: Message = pickle.loads(received[_LENGTH_BYTES:end])
    del received[:end]
    return message
