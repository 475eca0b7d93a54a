"""Converts the states of pipes from format version 1, which release 0.1.0 wrote."""

from typing import Any


def upgraded_state(state: dict[str, Any]) -> dict[str, Any]:
    """A cursor's state in version 2, which has it under the key of a rank."""
    if state.get("version") != 1 or not {"stages", "cursor"} <= state.keys():
        return state
    return {"version": 2, "rank 0 of 1": (state["stages"], state["cursor"])}


def upgraded_replay(values: dict[str, Any]) -> dict[str, Any]:
    """The values of a `pipes.iterable` that is read again. Version 1 had nothing to check it by."""
    return {"drawn": {}, "generators": None, "checksum": None, **values}
