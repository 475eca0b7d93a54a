"""What readers, the dispatcher and the workers tell each other.

Whatever holds the user's code or data travels in a `Payload`, which only readers and workers open.
"""

from typing import Any, NamedTuple

from shardloader.plan.position import Fingerprint, Position
from shardloader.plan.ranks import RankInfo
from shardloader.service.payloads import Payload


class Description(NamedTuple):
    """What a reader needs to know of a dataset."""

    label: str
    element_spec: Payload
    compression: str | None
    fingerprint: Fingerprint
    is_loader: bool
    #: The rank that a loader was built for, if it was given one.
    place: RankInfo | None
    #: Each stage's order as it was registered. A bare loader has its own in the fingerprint.
    orders: tuple[Any, ...] | None = None


class Dataset(NamedTuple):
    description: Description
    pipe: Payload
    #: The registering process's `sys.path`.
    path: list[str]


class Piece(NamedTuple):
    """Elements `first` up to `last` of a window: a loader's window, a split of a pipe, or one copy
    of a whole dataset. Without `last` it goes on to the window's end."""

    window: int
    first: int = 0
    last: int | None = None
    #: How many elements the whole window has, where that is known.
    size: int | None = None
    #: The rank, if it takes the piece only to fill up its steps.
    repeat: int | None = None
    #: A state of the window's cursor from `first` or earlier, which saves reading up to there.
    bookmark: bytes | None = None
    #: Those of a loader's `Slice`.
    boundaries: tuple[int, ...] = ()


class PassRequest(NamedTuple):
    """The pass that a reader wants."""

    dataset_id: str
    position: Position
    place: RankInfo
    #: Whether each worker sends the whole dataset.
    copies: bool = False
    #: What is left of each copy, after a restore.
    copies_left: tuple[Piece, ...] | None = None
    #: The name and the round under which readers share the pass.
    shared: tuple[str, int] | None = None
    bookmark: bytes | None = None
    #: After a restore, what `use_orders` is given for the dataset. None leaves it as registered.
    orders: tuple[Any, ...] | None = None


class Plan(NamedTuple):
    pieces: list[Piece]
    #: Whether a worker can begin in the middle of a window without making what comes before.
    divisible: bool = False
    #: Whether elements cost so little that a worker had best take a window whole.
    cheap: bool = False


class ServedRun(NamedTuple):
    """`made` elements of a piece, then `gap` that were skipped, then perhaps an error."""

    ticket: int
    #: What is left of the piece before these elements, and after them.
    before: Piece
    after: Piece | None
    made: int
    gap: int
    elements: Payload
    failure: Payload | None
    seconds: float
    #: The part of `seconds` that passed before the piece's first element was ready.
    opening_seconds: float


class PassReply(NamedTuple):
    """What a cursor gets each time it asks. There may be no run yet."""

    run: ServedRun | None
    ended: bool
    #: The bytes that wait for the cursor, and their bound.
    level: tuple[int, int]
    #: Where each worker sends the whole dataset: the copies that the pass began with.
    copies: list[Piece] | None


#: For each ticket, the part of its piece that the reader has yet to deliver, or None if it is done.
Progress = dict[int, Piece | None]


class Grant(NamedTuple):
    """The dispatcher's answer to a reader. At the end, it has fewer pieces than were wanted."""

    pieces: dict[int, Piece]
    workers: list[str]


class WorkerFailure(Exception):
    """Carries a worker's error through the process that talks to Ray. Its only argument is the
    error's `Payload`, which stays unopened there."""
