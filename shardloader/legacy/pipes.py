"""Converts the states and pickles of pipes that earlier releases wrote."""

from collections.abc import Iterable
from typing import Any

from shardloader import pickles


def upgraded_state(state: dict[str, Any]) -> dict[str, Any]:
    """A cursor's state in version 2, which has it under the key of a rank."""
    if state.get("version") != 1 or not {"stages", "cursor"} <= state.keys():
        return state
    return {"version": 2, "rank 0 of 1": (state["stages"], state["cursor"])}


def upgraded_replay(values: dict[str, Any]) -> dict[str, Any]:
    """The values of a `pipes.iterable` that is read again. Version 1 had nothing to check it by."""
    return {"drawn": {}, "generators": None, "checksum": None, **values}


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
