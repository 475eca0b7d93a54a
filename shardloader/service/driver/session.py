"""One reader's pass: claims pieces for workers that are free, and gathers their runs in order.

A piece is a pure function of the plan, and the session knows how much of it has come. So when a
worker dies, another goes on from that very element.
"""

import json
import secrets
import threading
from collections import Counter, deque
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

import ray

from shardloader.errors import ShardloaderError, WorkerError
from shardloader.service.actors.jobs import ServiceJob
from shardloader.service.driver.handles import (
    MOST_DEATHS,
    DispatcherHandle,
    WorkerHandles,
    wait_for,
)
from shardloader.service.messages import PassReply, PassRequest, Piece, Plan, Progress, ServedRun
from shardloader.service.payloads import Payload, error_payload, payload_of

_HEARTBEAT_SECONDS = 0.5
_POLL_SECONDS = 0.02
# One call is being served while the next waits, so that a worker never waits for a message.
_CALLS_A_WORKER = 2
# Pieces that a reader holds at once, for each worker; fewer where others could have them.
_AHEAD, _AHEAD_SHARED = 4, 2
_MOST_RUNS_A_PIECE = 64
# Pieces are delivered in order, so each worker's must fit the reader's buffer while it waits.
_PIECE_BYTES = 16 << 20
_PIECE_SECONDS = 0.2
# A worker plans the whole window for any piece of it, which should stay a small part of the cost.
_OPENINGS = 4
_GROWTH = 4
_CHEAP_START = 256


class _Pace:
    """How many elements of a window a worker takes at once."""

    def __init__(self, cheap: bool) -> None:
        self.size = _CHEAP_START if cheap else 1
        self._opening = 0.0

    def record(self, run: ServedRun) -> None:
        if not run.made:
            return
        each = run.seconds / run.made
        if run.opening_seconds and run.made > 1:
            each = (run.seconds - run.opening_seconds) / (run.made - 1)
            self._opening = max(0.9 * self._opening, run.opening_seconds - each)
        by_time = max(_PIECE_SECONDS, _OPENINGS * self._opening) / max(each, 1e-9)
        by_bytes = _PIECE_BYTES * run.made / run.elements.nbytes
        self.size = max(int(min(by_time, by_bytes, _GROWTH * self.size)), 1)


@dataclass
class _Claim:
    ticket: int
    #: What has not come yet.
    left: Piece | None
    worker: str | None = None
    asked: bool = False
    deaths: int = 0
    runs: deque[ServedRun] = field(default_factory=deque)


class Session:
    """One reader's pass. A thread makes all calls to Ray, so they go on while the trainer works."""

    def __init__(self, dispatch: DispatcherHandle, request: PassRequest) -> None:
        self._dispatch, self._request = dispatch, request
        self._workers, self._reader = WorkerHandles(dispatch), secrets.token_hex(8)
        self._changed = threading.Condition()
        self._claims: deque[_Claim] = deque()
        self._calls: dict[Any, _Claim] = {}
        self._progress: Progress = {}
        self._tickets = self._bytes = 0
        self._heard = 0.0
        self._dry = self._closing = self._taken = False
        self._error: Exception | None = None
        #: The pieces of the whole pass, once they are known.
        self.pieces: list[Piece] | None = None
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def take(self, progress: Progress, seconds: float) -> PassReply:
        with self._changed:
            if progress:
                self._progress.update(progress)
                self._taken = True
                self._changed.notify_all()
            self._changed.wait_for(lambda: self._error or self._ended() or self._next(), seconds)
            if self._error:
                raise self._error
            copies = self.pieces if self._request.copies else None
            if (claim := self._next()) is None:
                return PassReply(None, self._ended(), self.level(), copies)
            run = claim.runs.popleft()
            self._bytes -= run.elements.nbytes
            if run.after is None or self._request.copies:
                self._claims.remove(claim)
                self._claims += [claim] if run.after else []  # copies take turns
            self._taken = True
            self._changed.notify_all()
        run = run._replace(elements=run.elements.decompressed())
        return PassReply(run, False, self.level(), copies)

    def level(self) -> tuple[int, int]:
        """The bytes that wait here, and their bound."""
        return self._bytes, 2 * _PIECE_BYTES * max(len(self._workers.ready), 1)

    def close(self, progress: Progress) -> None:
        with self._changed:
            self._progress.update(progress)
            self._closing = True
            self._changed.notify_all()
        if self.pieces is not None:  # else a worker may be planning for a long while yet
            self._thread.join()

    def _next(self) -> _Claim | None:
        for claim in self._claims:
            if claim.runs:
                return claim
            if not self._request.copies:
                break
        return None

    def _ended(self) -> bool:
        return self._dry and not self._claims and not self._progress

    def _work(self) -> None:
        try:
            self._join()
            while not self._closing:
                self._workers.greet()
                self._claim()
                self._ask()
                self._listen()
        except Exception as error:
            with self._changed:
                self._error = error
                self._changed.notify_all()
                # Only the cursor can say how much of its last run it has delivered.
                self._changed.wait_for(lambda: self._closing)
        self._calls.clear()
        self._claims.clear()
        self._workers.forget(self._reader)
        with suppress(ShardloaderError):
            self._dispatch("leave", self._reader, self._progress)

    def _join(self) -> None:
        request = self._request
        about = self._dispatch("describe", request.dataset_id)
        plan = self._plan()
        epoch, key, name = request.position.epoch, self._reader, None
        if request.shared:
            key, name = json.dumps([*request.shared, epoch]), request.shared[0]
        mode = "parallel_epochs" if request.copies else "distributed_epoch"
        terms = f"{about.label} {about.fingerprint.data} {about.fingerprint.settings} as {mode}"
        job = ServiceJob(request.dataset_id, name, epoch, terms, plan)
        self._dispatch("join", key, job, self._reader)
        self._pace, self.pieces = _Pace(plan.cheap), plan.pieces

    def _plan(self) -> Plan:
        request = self._request
        if not request.copies:
            plan: Plan = self._workers.ask_any("plan", request)
            return plan
        if request.copies_left is not None:
            return Plan(list(request.copies_left))
        self._workers.ask_any("status")
        self._workers.update(self._dispatch("workers"))
        return Plan([Piece(copy) for copy in range(len(self._living()))])

    def _living(self) -> list[str]:
        return [name for name, actor in self._workers.actors.items() if actor]

    def _claim(self) -> None:
        """Tell the dispatcher what has been delivered, and get a piece for each free worker."""
        with self._changed:
            workers, progress = len(self._workers.ready), dict(self._progress)
            unfinished = sum(claim.left is not None for claim in self._claims)
            ahead = _AHEAD_SHARED if self._request.shared else _AHEAD
            wanted = min(
                _CALLS_A_WORKER * workers - unfinished, ahead * workers - len(self._claims)
            )
            if self._request.copies:
                wanted = len(self.pieces or ()) + 1
            elif self._claims and self._bytes >= self.level()[1]:
                wanted = 0
            # What others give back is still taken up, until the moment this reader has no more.
            due = monotonic() - self._heard > _HEARTBEAT_SECONDS
            last = bool(progress) and not self._claims
            must_report = due or last or (progress and self._request.shared)
            if not must_report and (self._dry or wanted <= 0):
                return
        tickets = range(self._tickets, self._tickets + max(wanted, not self._claims))
        grant = self._dispatch("claim", self._reader, progress, tickets, self._pace.size)
        self._workers.update(grant.workers)
        with self._changed:
            self._progress = {t: p for t, p in self._progress.items() if progress.get(t, ()) != p}
            self._claims += [_Claim(ticket, piece) for ticket, piece in grant.pieces.items()]
            self._tickets, self._heard = tickets.stop, monotonic()
            self._dry = len(grant.pieces) < len(tickets) if tickets else self._dry
            self._changed.notify_all()

    def _ask(self) -> None:
        with self._changed:
            self._taken = False
            load = Counter(claim.worker for claim in self._claims if claim.left)
            for place, claim in enumerate(self._claims):
                # The claim that is being delivered must go on, however full the others make it.
                awaited = (place == 0 or self._request.copies) and len(claim.runs) < 2
                room = self._bytes < self.level()[1] and len(claim.runs) < _MOST_RUNS_A_PIECE
                if claim.asked or claim.left is None or not (awaited or room):
                    continue
                if claim.worker not in self._workers.ready:
                    claim.worker = self._choose(claim.left, load)
                    load[claim.worker] += 1
                if claim.worker:
                    attempt = self._workers.actors[claim.worker].attempt.remote
                    call = attempt("make", self._reader, claim.ticket, self._request, claim.left)
                    self._calls[call], claim.asked = claim, True

    def _choose(self, piece: Piece, load: Counter[str | None]) -> str | None:
        if self._request.copies and (living := self._living()):
            own = living[piece.window % len(living)]
            if own in self._workers.ready:
                return own
            if self._workers.is_awaited(own):
                return None
        return min(self._workers.ready, key=load.__getitem__, default=None)

    def _listen(self) -> None:
        answers = [*self._calls, *self._workers.greetings]
        if not self._calls:
            with self._changed:
                pause = _POLL_SECONDS if answers else _HEARTBEAT_SECONDS / 2
                if not (answers and not self._workers.ready):
                    self._changed.wait_for(lambda: self._taken or self._closing, pause)
        patient = self._calls or not self._workers.ready
        for answer in wait_for(answers, _POLL_SECONDS if patient else 0):
            if answer in self._calls:
                self._receive(answer, self._calls.pop(answer))
            else:
                self._workers.hear(answer)

    def _receive(self, answer: Any, claim: _Claim) -> None:
        assert claim.left and claim.worker
        try:
            run = ray.get(answer)
        except ray.exceptions.RayError:
            # A call that only waited behind the fatal one is not to blame.
            claim.deaths += claim.worker in self._workers.ready
            self._workers.lose(claim.worker)
            claim.worker, claim.asked = None, False
            if claim.deaths < MOST_DEATHS:
                return
            self._dispatch("check")
            run = _deadly(claim.left)
        if isinstance(run, Payload):
            run = ServedRun(claim.ticket, claim.left, claim.left, 0, 0, payload_of(), run, 0, 0)
        self._pace.record(run)
        with self._changed:
            claim.runs.append(run)
            claim.left, claim.asked, claim.deaths = None if run.failure else run.after, False, 0
            self._bytes += run.elements.nbytes
            self._changed.notify_all()


def _deadly(piece: Piece) -> Payload:
    error = WorkerError(
        f"window {piece.window}, from element {piece.first} on, has killed {MOST_DEATHS} workers "
        "of the service; read it without the service to find the cause"
    )
    return error_payload(error)
