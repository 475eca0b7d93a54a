"""A piece that a worker is making, a run at a time."""

import pickle
import random
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter
from typing import Any

import cloudpickle
import numpy as np

from shardloader.columns.allocator import Packer
from shardloader.errors import CheckpointError
from shardloader.execution.generators import call_seeded
from shardloader.execution.task import unsendable
from shardloader.loader.stream import BatchStream
from shardloader.pipes import Cursor
from shardloader.pipes.errors import Raised, pull
from shardloader.service.messages import Piece, ServedRun
from shardloader.service.payloads import PayloadWriter, error_payload

# A call through Ray costs about a millisecond, which a run this long or this large makes small.
_RUN_SECONDS, _RUN_BYTES, _RUN_ELEMENTS = 0.1, 4 << 20, 4096
# Bookmarks take at most a twentieth of a stream's time.
_BOOKMARK_SPACING, _BOOKMARK_SECONDS = 20, 0.1


class Stream(ABC):
    def __init__(self, piece: Piece) -> None:
        #: What is still to be made.
        self.left: Piece | None = piece
        self._fresh = True

    def run(self, ticket: int, compression: str | None) -> ServedRun:
        assert self.left
        before, writer, start = self.left, PayloadWriter(), perf_counter()
        count = gap = 0
        opening, failure, ended = 0.0, None, False
        try:
            self._resume()
            while not gap and writer.nbytes < _RUN_BYTES and count < _RUN_ELEMENTS:
                if before.first + count == before.last:
                    break
                made, gap = self._make(writer)
                count += made
                if self._fresh:
                    self._fresh, opening = False, perf_counter() - start
                if perf_counter() - start > _RUN_SECONDS:
                    break
        except StopIteration:
            ended = True
        except Exception as error:
            failure = error_payload(error)
        first = before.first + count + gap
        if ended or (first == before.last and failure is None):
            self.left = None
        else:
            self.left = before._replace(first=first)
        if self.left and failure is None:
            self.left = self._paused(self.left, perf_counter() - start)
        elements = writer.payload().compressed(compression)
        seconds = perf_counter() - start
        return ServedRun(ticket, before, self.left, count, gap, elements, failure, seconds, opening)

    def _resume(self) -> None:  # noqa: B027
        """Other streams have run in this process meanwhile."""

    def _paused(self, left: Piece, seconds: float) -> Piece:
        return left

    @abstractmethod
    def _make(self, writer: PayloadWriter) -> tuple[int, int]:
        """Add an iterable of elements. Gives their number, and that of those skipped after them."""

    @abstractmethod
    def close(self) -> None: ...


class LoaderStream(Stream):
    """Sends the loader's own runs as they are, a few flat buffers each."""

    def __init__(self, piece: Piece, batches: BatchStream) -> None:
        super().__init__(piece)
        self._batches = batches

    def _make(self, writer: PayloadWriter) -> tuple[int, int]:
        run = self._batches.next_run(Packer(lambda size: np.empty(size, np.uint8)))
        try:
            writer.add(run.batches, copy=False)
        except Exception as error:
            raise unsendable(error) from error
        return len(run.batch_stats), run.gap

    def close(self) -> None:
        self._batches.stop()


class PipeStream(Stream):
    """Has global generators of its own, so that another worker can make the same elements again."""

    def __init__(self, piece: Piece, open_cursor: Callable[[], Cursor[Any]], seed: int) -> None:
        super().__init__(piece)
        self._open_cursor, self._seed = open_cursor, seed
        self._cursor: Cursor[Any] | None = None
        self._generators: Any = None
        self._until_bookmark = _BOOKMARK_SECONDS

    def _resume(self) -> None:
        if self._cursor is not None:
            _set_generators(self._generators)
            return
        assert self.left
        self._cursor = cursor = call_seeded(self._seed, self._open_cursor)
        done = 0
        if self.left.bookmark:
            done, state, generators = pickle.loads(self.left.bookmark)
            cursor.load_state_dict(state)
            _set_generators(generators)
        try:
            for _ in range(self.left.first - done):
                pull(cursor)
        except StopIteration:
            raise CheckpointError(
                f"{cursor.pipe!r} now ends before element {self.left.first}, which it gave before; "
                "its data must be the same each time it is read"
            ) from None

    def _make(self, writer: PayloadWriter) -> tuple[int, int]:
        element = pull(self._cursor)
        try:
            writer.add((element,))
        except Exception as error:
            writer.add((Raised(unsendable(error)),))
        return 1, 0

    def _paused(self, left: Piece, seconds: float) -> Piece:
        assert self._cursor
        self._generators = random.getstate(), np.random.get_state()
        self._until_bookmark -= seconds
        if self._until_bookmark > 0:
            return left
        start = perf_counter()
        with suppress(Exception):  # a cursor that cannot be saved is read again instead
            saved = left.first, self._cursor.state_dict(), self._generators
            left = left._replace(bookmark=cloudpickle.dumps(saved))
        self._until_bookmark = max(_BOOKMARK_SECONDS, _BOOKMARK_SPACING * (perf_counter() - start))
        return left

    def close(self) -> None:
        if self._cursor is not None:
            self._cursor.close()


def _set_generators(states: Any) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
