"""The reader's end of a pass: hands out one element at a time, and knows where it stands."""

import secrets
import time
from collections.abc import Iterator
from itertools import chain
from typing import Any

from shardloader.errors import DataError
from shardloader.execution.gauge import Gauge
from shardloader.pipes.errors import deliver
from shardloader.service.link import Link, ask, link_to
from shardloader.service.messages import PassReply, PassRequest, Piece, Progress, ServedRun
from shardloader.service.target import SessionLost, Target


class Receiver:
    """Gets runs from the service and yields their elements. After an error, the next call
    begins a new session at the element that was due."""

    def __init__(self, target: Target, request: PassRequest, level: Gauge) -> None:
        self._target, self._level = target, level
        self._request = request  # at the start of the present run
        self._session: tuple[Link, str] | None = None
        self._progress: Progress = {}
        self._run: ServedRun | None = None
        self._elements: Iterator[Any] = iter(())
        self._left = 0
        self._only_gaps = not request.position.splits and not request.shared
        #: Whether the last element has been handed out.
        self.finished = False

    @property
    def request(self) -> PassRequest:
        """The request that would resume after the last element that was handed out."""
        return self._request if self._run is None else _moved(self._request, *self._reached())

    def next(self) -> Any:
        while not self._left:
            if self.finished:
                raise StopIteration
            try:
                self._refill()
            except BaseException:
                self.close()
                raise
        try:
            element = next(self._elements)
        except BaseException:
            self.close()
            raise
        self._left -= 1
        return deliver(element)

    def close(self) -> None:
        self._settle()
        session, self._session, progress, self._progress = self._session, None, self._progress, {}
        if session:
            session[0].tell("call", "close", session[1], progress)

    def _reached(self) -> tuple[int, Piece, Piece | None]:
        """The steps taken in the present run, its piece, and what is left of that."""
        assert self._run
        run = self._run
        if not self._left:
            return run.made + run.gap, run.before, run.after
        steps = run.made - self._left
        return steps, run.before, run.before._replace(first=run.before.first + steps)

    def _settle(self) -> None:
        if self._run:
            self._progress[self._run.ticket] = self._reached()[2]
            self._request = self.request
        self._run, self._elements, self._left = None, iter(()), 0

    def _refill(self) -> None:
        failure = self._run and self._run.failure
        self._settle()
        if failure:
            deliver(failure.value())
        reply = self._take()
        self._level.capacity = reply.level[1]
        self._level.set(reply.level[0])
        if reply.copies is not None and self._request.copies_left is None:
            self._request = self._request._replace(copies_left=tuple(reply.copies))
        if reply.run:
            self._run, self._left = reply.run, reply.run.made
            self._elements = chain.from_iterable(reply.run.elements.values())
            self._only_gaps &= not self._left
        elif reply.ended:
            self.finished = True
            self.close()
            if self._only_gaps and self._request.position.splits:
                raise DataError('nothing is left of this epoch: on_error="skip" skipped all of it')
        else:
            time.sleep(0.001)  # another thread may be waiting for the link

    def _take(self) -> PassReply:
        fresh = self._session is None
        self._session = self._session or (link_to(self._target), secrets.token_hex(8))
        request = self._request if fresh else None
        try:
            reply: PassReply = ask(self._target, "take", self._session[1], request, self._progress)
        except SessionLost:
            if self._request.shared:
                raise
            self.close()  # nobody else reads this pass, so its position is all that matters
            return self._take()
        self._progress = {}
        return reply


def _moved(request: PassRequest, steps: int, piece: Piece, left: Piece | None) -> PassRequest:
    if request.copies:
        others = (left if old.window == piece.window else old for old in request.copies_left or ())
        return request._replace(copies_left=tuple(filter(None, others)))
    window = None
    if piece.last is None:  # windows of unknown length cannot be found by counting steps
        window = (left.window, left.first) if left else (piece.window + 1, 0)
    position = request.position.advanced(request.place.world_size, steps, window)
    return request._replace(position=position, bookmark=left.bookmark if left and window else None)
