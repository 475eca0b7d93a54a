"""A dataset of a service, as a pipe."""

import enum
from dataclasses import replace
from typing import Any

from shardloader import pipes
from shardloader.errors import CheckpointError, ConfigError
from shardloader.legacy.service import AUTOMATIC_TAILS, implied_tail, kept_tail, requested_orders
from shardloader.pipes.spec import check_spec
from shardloader.pipes.state import opened_state
from shardloader.plan.position import (
    Fingerprint,
    Position,
    order_in,
    restore,
    save,
    saved_order,
    saved_tail,
    shuffles,
    with_order,
)
from shardloader.plan.ranks import RankInfo, Ranks, find_rank
from shardloader.service.link import ask
from shardloader.service.messages import Description, PassRequest, Piece
from shardloader.service.receiver import Receiver
from shardloader.service.records import read_description, record_of
from shardloader.service.target import Target

_ALONE = RankInfo(0, 1, "repeat")


class ShardingPolicy(enum.Enum):
    """How a service divides a dataset among its workers. A member's string works in its place.

    Attributes:
        OFF: `"parallel_epochs"`. Each worker sends the whole dataset.
        DYNAMIC: `"distributed_epoch"`. Workers take parts as they become free, and each element
            arrives once.

    Example:
        >>> service.ShardingPolicy("distributed_epoch").name
        'DYNAMIC'
    """

    OFF = "parallel_epochs"
    DYNAMIC = "distributed_epoch"


def checked_policy(mode: object) -> ShardingPolicy:
    try:
        return ShardingPolicy(mode)
    except ValueError:
        raise ConfigError(
            'processing_mode must be a ShardingPolicy, "parallel_epochs" or "distributed_epoch", '
            f"not {mode!r:.80}"
        ) from None


class Remote(pipes.IterPipe[Any]):
    settings = ("mode",)
    steady_length, _is_source = False, True

    def __init__(
        self,
        policy: ShardingPolicy,
        target: Target,
        dataset_id: str,
        description: Description,
        spec: Any,
        job_name: str | None,
        ranks: Ranks | None,
    ) -> None:
        self.mode, self.target, self.dataset_id = policy.value, target, dataset_id
        self.description, self.spec, self.job_name, self.ranks = description, spec, job_name, ranks

    def __getstate__(self) -> dict[str, Any]:
        records = {"target": tuple(self.target), "description": record_of(self.description)}
        return {**super().__getstate__(), **records}

    def __setstate__(self, state: dict[str, Any]) -> None:
        description = read_description(state["description"])
        vars(self).update(state, target=Target(*state["target"]), description=description)

    def extra_repr(self) -> str:
        name = f", job_name={self.job_name!r}" if self.job_name else ""
        return f"{self.mode}, {self.target}, {self.dataset_id}{name}"

    def __len__(self) -> int:
        request = self._request(0)
        if request.shared:
            raise TypeError(f"{self!r} has no length: it depends on the job's other readers")
        return int(ask(self.target, "length", request))

    def _known_spec(self) -> list[Any]:
        return [self.description.element_spec.value() if self.spec is None else self.spec]

    def _request(self, epoch: int) -> PassRequest:
        place, copies = self._place(), self.mode == ShardingPolicy.OFF.value
        shared = None
        # Ranks need no name to share a pass: each works out its own part.
        if self.job_name is not None and place.world_size == 1:
            shared = self.job_name, self._rounds().get(epoch, 0)
        orders = self._cache.get("orders")
        return PassRequest(
            self.dataset_id, Position(epoch), place, copies, shared=shared, orders=orders
        )

    def _saved_order(self) -> Any:
        restored = self._cache.get("orders")
        return self.description.orders if restored is None else restored

    def _use_order(self, order: Any) -> None:
        as_registered = order == self.description.orders
        self._cache["orders"] = None if as_registered else requested_orders(order)
        if tail := implied_tail(order, (self.description.place or _ALONE).tail):
            self._use_tail(tail)

    @property
    def _shuffles(self) -> bool:  # type: ignore[override]
        return shuffles(self.description.fingerprint.settings.get("shuffle", True))

    @property
    def _shared(self) -> bool:  # type: ignore[override]
        return self._request(0).shared is not None

    def _division(self) -> tuple[int, int]:
        return self._place()[:2]

    def _use_tail(self, saved: object) -> None:
        self._cache["tail"] = kept_tail(saved) if self.description.is_loader else None

    def _place(self) -> RankInfo:
        built, ranks = self.description.place or _ALONE, self.ranks
        built = built._replace(tail=self._cache.get("tail") or built.tail)
        if ranks is None:
            return built
        if ranks.tail == "split" and not self.description.is_loader:
            raise ConfigError(
                'tail="split" divides a loader\'s batches, and cannot divide the elements of a '
                'pipe; use "repeat", "drop" or "uneven"'
            )
        place = find_rank(ranks)
        if built.world_size > 1 and place[:2] != built[:2]:
            raise ConfigError(
                f"the loader was built for rank {built.rank} of {built.world_size}, so ranks would "
                "split it twice; register it with ranks=None"
            )
        if built.tail == "split":
            return place._replace(tail=ranks.tail or built.tail)
        automatic = ranks in [Ranks(tail=tail) for tail in AUTOMATIC_TAILS]
        return place._replace(tail=built.tail) if automatic else place

    def _rounds(self) -> dict[int, int]:
        """How often each pass of a named job has been read to its end through this pipe."""
        rounds: dict[int, int] = self._cache.setdefault("rounds", {})
        return rounds

    class Cursor(pipes.Cursor[Any]):
        pipe: "Remote"

        def start(self) -> None:
            self.level = self.gauge("bytes", None)
            self._read(self.pipe._request(self.epoch))

        def _read(self, request: PassRequest) -> None:
            self.receiver = Receiver(self.pipe.target, request, self.level)
            self.on_close(self.receiver.close)

        def next(self) -> Any:
            try:
                element = self.receiver.next()
            except StopIteration:
                if shared := self.receiver.request.shared:
                    self.pipe._rounds()[self.epoch] = shared[1] + 1
                raise
            if self.pipe.spec is not None:
                check_spec(self.pipe.spec, element)
            return element

        def get_state(self) -> dict[str, Any]:
            request = self.receiver.request
            if request.shared:
                raise CheckpointError(
                    f"{self.pipe!r} shares its pass with other readers, so it has no position of "
                    "its own; use ranks in place of job_name"
                )
            left = request.copies_left
            return {
                "position": save(request.position, self._fingerprint()),
                "bookmark": request.bookmark,
                "copies": None if left is None else [list(piece) for piece in left],
            }

        def set_state(self, state: dict[str, Any]) -> None:
            copies = state["copies"]
            about, order = self.pipe.description, saved_order(state["position"])
            own = order_in(about.fingerprint.settings)
            if about.is_loader and shuffles(own) == shuffles(order):
                self.pipe._use_order(None if order == own else (order,))
            self.pipe._use_tail(saved_tail(state["position"]))
            orders, known = self.pipe._cache.get("orders"), self._fingerprint()
            other_length = known.data.get("elements") and known.data != state["position"]["data"]
            if other_length and orders is not None:  # A loader's batches vary with its order.
                alone = PassRequest(self.pipe.dataset_id, Position(), _ALONE, False, orders=orders)
                known = replace(known, data={"elements": ask(self.pipe.target, "length", alone)})
            request = self.receiver.request._replace(
                place=self.pipe._place(),
                orders=orders,
                position=restore(state["position"], known),
                bookmark=state["bookmark"],
                copies_left=None if copies is None else tuple(Piece(*piece) for piece in copies),
            )
            self._read(request)

        def loader_state_dict(self) -> dict[str, Any]:
            """The checkpoint that the registered loader would give here, for it to load."""
            self._check_loader()
            if not self.receiver.finished:
                return dict(self.get_state()["position"])
            return save(Position(self.epoch + 1), self._fingerprint())

        def load_state_dict(self, state: dict[str, Any]) -> None:
            """Go to a saved position: of this pipe, or of the loader that was registered."""
            if isinstance(state, dict) and "splits" in state:
                self._check_loader()
                self.pipe._use_tail(saved_tail(state))
                position = restore(state, self._fingerprint(saved_order(state)))
                with self.pipe.cursor(position.epoch) as fresh:
                    own = fresh.state_dict()
                opened_state(own)[1]["values"]["position"] = state
                state = own
            super().load_state_dict(state)

        def _check_loader(self) -> None:
            request = self.receiver.request
            if request.copies or not self.pipe.description.is_loader:
                raise CheckpointError(
                    'only a loader that is read with "distributed_epoch" has a loader\'s checkpoint'
                )

        def _fingerprint(self, order: object = None) -> Fingerprint:
            """With a loader's `order`, or else with the one that it is read in."""
            known, tail = self.pipe.description.fingerprint, self.pipe._place().tail
            order = (self.pipe._saved_order() or [None])[0] if order is None else order
            own = order_in(known.settings)
            if own is not None and order is not None and shuffles(own) == shuffles(order):
                known = replace(known, settings=with_order(known.settings, order))
            if self.pipe.description.is_loader and "tail" not in known.settings:
                return known
            return replace(known, settings={**known.settings, "tail": tail})
