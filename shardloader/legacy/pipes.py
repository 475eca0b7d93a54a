"""Converts the states and pickles of pipes that earlier releases wrote."""

from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any

from shardloader import pickles

#: What a stage is told by a state from up to release 0.2.0, since those saved no orders.
OLD_ORDER = True


class Revised:
    """For a stage whose draws have changed since release 0.2.0. The pickles and states of that
    release are not `current`, and keep theirs."""

    current = False

    def _saved_order(self) -> Any:
        return None if self.current else OLD_ORDER

    def _use_order(self, order: Any) -> None:
        self.current = order is not OLD_ORDER


def order_of_each_stage(orders: Sequence[Any]) -> Iterable[Any]:
    return orders or repeat(OLD_ORDER)


def upgraded_state(state: dict[str, Any]) -> dict[str, Any]:
    """A cursor's state, with its content under the key of a rank, which version 1 lacked."""
    if state.get("version") != 1 or not {"stages", "cursor"} <= state.keys():
        return state
    return {"version": 2, "rank 0 of 1": (state["stages"], state["cursor"])}


def upgraded_stages(stages: list[Any]) -> list[Any]:
    """A state's stages, followed by their orders. Up to version 2 there were none."""
    return stages if stages and not isinstance(stages[-1], str) else [*stages, ()]


def upgraded_source(values: dict[str, Any]) -> dict[str, Any]:
    """The values of a `pipes.iterable`. Version 1 had nothing to check a second reading by, and
    neither it nor version 2 told the data an epoch."""
    return {"drawn": {}, "generators": None, "checksum": None, "told": None, **values}


def described_slices(slices: Iterable[dict[str, Any]]) -> str:
    """The text by which a state knows a loader's split, in the words of release 0.1.0."""
    fields = (", ".join(f"{k}={v}" for k, v in own.items() if v != ()) for own in slices)
    each = [f"Portion({text}, ending=None)" for text in fields]
    return f"portions=({', '.join(each)}{',' if len(each) == 1 else ''})"


def upgraded_slices(slices: Iterable[Any]) -> list[tuple[Any, ...]]:
    """The slices of a loader's split. Up to release 0.2.0 the seventh field was always None."""
    return [(*fields[:6], *filter(None, fields[6:])) for fields in slices]


def waiting_error(data: bytes, buffers: list[Any], summary: str, notes: list[str]) -> Any:
    """An error in a buffer. Up to release 0.2.0, only its notes told whether a stage was named."""
    noted = any(note.startswith("Raised in stage ") for note in notes)
    return pickles.find("error")(noted, data, buffers, summary, notes)
