"""One pass over a dataset, and which reader holds which piece of it. No I/O happens here."""

from dataclasses import dataclass, field

from shardloader import legacy
from shardloader.service.messages import Piece, Plan, Progress

_PARTS_A_WORKER = 3


@dataclass
class JobState:
    """The part of a job that changes."""

    #: The plan's next piece that has not been touched.
    next: int = 0
    #: Pieces to grant before that one: the rest of one that was cut, and what readers gave back.
    loose: list[Piece] = field(default_factory=list)
    #: Each reader's pieces that are not known to be delivered, by ticket.
    readers: dict[str, dict[int, Piece]] = field(default_factory=dict)


@dataclass
class ServiceJob:
    """One pass and its readers. Each method is safe to call twice, since Ray repeats the calls
    that a restart has interrupted."""

    dataset_id: str
    name: str | None
    epoch: int
    #: What readers must agree on to share the job.
    terms: str
    plan: Plan
    state: JobState = field(default_factory=JobState)

    @property
    def waiting(self) -> int:
        return len(self.state.loose) + len(self.plan.pieces) - self.state.next

    @property
    def held(self) -> int:
        return sum(map(len, self.state.readers.values()))

    def report(self, reader: str, progress: Progress) -> None:
        held = self.state.readers[reader]
        for ticket, left in progress.items():
            if left is None:
                held.pop(ticket, None)
            elif ticket in held:
                held[ticket] = left

    def grant(self, reader: str, tickets: range, most: int, workers: int) -> dict[int, Piece]:
        """A piece for each ticket while there are any, of `most` elements where it can be cut."""
        held = self.state.readers[reader]
        for ticket in tickets:
            if ticket not in held and self.waiting:
                held[ticket] = self._take(min(most, self._fair_share(workers) or most))
        return {ticket: held[ticket] for ticket in tickets if ticket in held}

    def leave(self, reader: str) -> None:
        """What the reader has not delivered goes to the others."""
        self.state.loose[:0] = self.state.readers.pop(reader, {}).values()

    def _fair_share(self, workers: int) -> int | None:
        """Pieces shrink towards the end of a costly pass, so that the workers finish together."""
        parts = _PARTS_A_WORKER * workers
        if self.plan.cheap or self.waiting > parts:
            return None
        pieces = [*self.state.loose, *self.plan.pieces[self.state.next :]]
        if any(piece.last is None for piece in pieces):
            return None
        return -(-sum((piece.last or 0) - piece.first for piece in pieces) // parts)

    def _take(self, most: int) -> Piece:
        state = self.state
        if state.loose:
            piece = state.loose.pop(0)
        else:
            piece = self.plan.pieces[state.next]
            state.next += 1
        if not self.plan.divisible or piece.last is None or piece.last - piece.first <= most:
            return piece
        state.loose.insert(0, piece._replace(first=piece.first + most))
        return piece._replace(last=piece.first + most)


legacy.add_old_names(__name__)
