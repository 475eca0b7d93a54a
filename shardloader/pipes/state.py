"""A cursor's state as plain data, and back."""

import copy
from typing import TYPE_CHECKING, Any

from shardloader.errors import CheckpointError
from shardloader.pipes import cursor as cursors
from shardloader.pipes.graph import upstream
from shardloader.pipes.nesting import like, parts
from shardloader.pipes.packing import unsaveable
from shardloader.pipes.pipe import Pipe

if TYPE_CHECKING:
    from shardloader.pipes.cursor import Cursor

VERSION = 1
State = dict[str, Any]


def save(cursor: "Cursor[Any]") -> State:
    if cursor._status == "closed":
        raise CheckpointError(
            f"the cursor of {cursor.pipe!r} is closed; take its state before closing it"
        )
    return {"version": VERSION, "stages": _stages(cursor.pipe), "cursor": capture(cursor)}


def load(cursor: "Cursor[Any]", state: State) -> None:
    if not isinstance(state, dict) or not {"version", "stages", "cursor"} <= state.keys():
        raise CheckpointError("this is not the state of a pipe: pass what cursor.state_dict() gave")
    if state["version"] != VERSION:
        raise CheckpointError(
            f"the state has version {state['version']!r}, and this shardloader reads version "
            f"{VERSION}; upgrade shardloader"
        )
    saved, here = [*state["stages"], "nothing"], [*_stages(cursor.pipe), "nothing"]
    for theirs, ours in zip(saved, here, strict=False):
        if theirs != ours:
            raise CheckpointError(
                f"the state belongs to another pipe: it has {theirs} where this pipe has {ours}"
            )
    try:
        cursor.close()
        getattr(cursor, "__dict__", {}).clear()
        cursor._epoch = state["cursor"]["epoch"]
        cursor._begin()
        restore(cursor, state["cursor"])
    except BaseException:
        cursor._step = _unusable
        raise


def _unusable(cursor: "Cursor[Any]") -> Any:
    raise CheckpointError("loading a state into this cursor failed; load another, or iterate anew")


def _stages(pipe: Pipe) -> list[str]:
    return [f"{p.kind}.{type(p).__name__}({p._describe_settings()})" for p in upstream([pipe])]


def capture(cursor: "Cursor[Any]") -> State:
    """One stage's state. Attributes that hold cursors nest their own states under "inputs"."""
    saved: State = {"epoch": cursor._epoch, "delivered": cursor._delivered}
    if cursor._status != "open":
        return saved
    numbers = {id(pipe): number for number, pipe in enumerate(cursor.pipe.inputs())}

    def nested(child: "Cursor[Any]") -> State:
        return {"pipe": numbers.get(id(child.pipe), child.pipe), **capture(child)}

    values, inputs = {}, {}
    memo: dict[int, Any] = {id(cursor.pipe): cursor.pipe}
    for name, value in cursor.get_state().items():
        if isinstance(value, cursors.Cursor):
            inputs[name] = nested(value)
        elif _holds_cursors(value):
            inputs[name] = {"each": like(value, map(nested, parts(value)))}
        else:
            try:
                values[name] = copy.deepcopy(value, memo)
            except Exception as error:
                raise unsaveable(cursor.pipe, name, error) from None
    return {**saved, "values": values, "inputs": inputs}


def _holds_cursors(value: Any) -> bool:
    if type(value) not in (list, tuple, dict) or not value:
        return False
    return all(isinstance(part, cursors.Cursor) for part in parts(value))


def restore(cursor: "Cursor[Any]", saved: State) -> None:
    """Bring a cursor that has only been started to a captured state."""
    cursor._delivered = saved["delivered"]
    if "values" not in saved:
        cursor._end("exhausted")
        return
    spare: dict[tuple[int, int], list[Cursor[Any]]] = {}
    for child in reversed(cursor._opened):
        spare.setdefault((id(child.pipe), child.epoch), []).append(child)

    def reopened(inner: State) -> "Cursor[Any]":
        pipe = inner["pipe"]
        pipe = cursor.pipe.inputs()[pipe] if isinstance(pipe, int) else pipe
        started = spare.get((id(pipe), inner["epoch"]))
        child = started.pop() if started else cursor.open(pipe, inner["epoch"])
        restore(child, inner)
        return child

    state = copy.deepcopy(saved["values"], {id(cursor.pipe): cursor.pipe})
    for name, inner in saved["inputs"].items():
        each = inner.get("each")
        state[name] = like(each, map(reopened, parts(each))) if each else reopened(inner)
    cursor.set_state(state)
