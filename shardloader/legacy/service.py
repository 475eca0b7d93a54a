"""How the service goes on from what releases up to 0.2.0 stored.

Their states hold no orders of the stages, and their default tail was "repeat".
"""

from collections.abc import Iterable
from typing import Any

from shardloader.legacy.pipes import OLD_ORDER, Revised

#: The tails of `ranks="auto"`: today's, and that in the pickles of those releases.
AUTOMATIC_TAILS: tuple[Any, ...] = None, "repeat"


def requested_orders(order: Any) -> Any:
    """The orders that a reader asks the workers for, once a state has given it this one."""
    return () if order is OLD_ORDER else order


def implied_tail(order: Any, registered: str) -> Any:
    """The tail that a state with this order was saved under, if its age tells."""
    return "repeat" if order is OLD_ORDER and registered == "split" else None


def kept_tail(saved: object) -> Any:
    """The tail that a reader keeps from a state in place of its loader's own, if any."""
    return "repeat" if saved == "repeat" else None


def seeds_apart(orders: Any, stages: Iterable[Any]) -> bool:
    """Whether the seed of a worker's stream is `kept_apart`."""
    return orders != () and all(stage.current for stage in stages if isinstance(stage, Revised))
