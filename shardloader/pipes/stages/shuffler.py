"""Shuffling through a sliding buffer."""

from typing import Any

from shardloader.arguments import whole_number
from shardloader.ordering import random_bits
from shardloader.pipes.kinds import IterPipe
from shardloader.pipes.stages.transform import OneToOne, TransformCursor

BLOCK = 1024  # draws made at a time; part of the order, so changing it changes every shuffle


class Shuffler(OneToOne):
    settings = ("buffer_size", "seed")
    keeps_elements = _shuffles = True

    def __init__(self, source: IterPipe[Any], buffer_size: int, seed: int | None) -> None:
        self.source = source
        self.buffer_size = whole_number(buffer_size, "shuffle's buffer_size")
        self.seed = self._resolve_seed(seed)

    class Cursor(TransformCursor):
        def start(self) -> None:
            super().start()
            self.buffer: list[Any] = []
            self.size = self.pipe.buffer_size
            self.bits: list[int] = []  # what is left of the present block, reversed
            self.drawn = 0  # including those
            self.level = self.gauge("shuffle", self.size)

        def next(self) -> Any:
            buffer, size = self.buffer, self.size
            if not self.bits or len(buffer) + 1 != size:
                return self._fill_and_draw()
            # The steady state: one comes in for each that leaves, and the level stands.
            try:
                item = next(self.source)
            except StopIteration:
                return self._fill_and_draw()
            slot = self.bits.pop() % size
            if slot + 1 != size:
                item, buffer[slot] = buffer[slot], item
            return item

        def _fill_and_draw(self) -> Any:
            buffer = self.buffer
            for item in self.source if self.source._status == "open" else ():
                buffer.append(item)
                if len(buffer) >= self.size:
                    break
            self.level.set(len(buffer))
            if not buffer:
                raise StopIteration
            if not self.bits:
                block, used = divmod(self.drawn, BLOCK)
                bits = random_bits(self.seed_for("shuffle", self.pipe.seed, block), BLOCK)
                self.bits = bits[used:][::-1].tolist()
                self.drawn += len(self.bits)
            slot = self.bits.pop() % len(buffer)
            buffer[-1], buffer[slot] = buffer[slot], buffer[-1]
            return buffer.pop()

        def get_state(self) -> dict[str, Any]:
            drawn = self.drawn - len(self.bits)
            return {"source": self.source, "buffer": self.buffer, "drawn": drawn}
