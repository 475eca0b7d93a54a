"""Shuffling through a sliding buffer."""

from typing import Any, TypeVar

from shardloader.pipes.kinds import IterPipe
from shardloader.pipes.stages.transform import Transform, TransformCursor
from shardloader.samplers.arguments import whole_number
from shardloader.samplers.randomness import random_bits, resolve_seed

T = TypeVar("T")
BLOCK = 1024  # draws made at a time; part of the order, so changing it changes every shuffle


class Shuffler(Transform[T]):
    settings = ("buffer_size", "seed")
    keeps_elements = True

    def __init__(self, source: IterPipe[T], buffer_size: int, seed: int | None) -> None:
        self.source = source
        self.buffer_size = whole_number(buffer_size, "shuffle's buffer_size")
        self.seed = resolve_seed(seed)

    def __len__(self) -> int:
        return len(self.source)

    class Cursor(TransformCursor):
        transient = ("bits", "level")

        def start(self) -> None:
            super().start()
            self.buffer: list[Any] = []
            self.draws = 0
            self.bits: list[int] = []
            self.level = self.gauge("shuffle", self.pipe.buffer_size)

        def next(self) -> Any:
            buffer = self.buffer
            before = len(buffer)
            if before < self.pipe.buffer_size:
                for item in self.source:
                    buffer.append(item)
                    if len(buffer) == self.pipe.buffer_size:
                        break
            # In the steady state one comes in for each that leaves, and the level stands.
            if len(buffer) != before + 1 or not self.bits:
                self.level.set(len(buffer))
            if not buffer:
                raise StopIteration
            if not self.bits:
                block, used = divmod(self.draws, BLOCK)
                bits = random_bits(self.seed_for("shuffle", self.pipe.seed, block), BLOCK)
                self.bits = bits[used:][::-1].tolist()
            self.draws += 1
            slot = self.bits.pop() % len(buffer)
            item = buffer[slot]
            buffer[slot] = buffer[-1]
            buffer.pop()
            return item
