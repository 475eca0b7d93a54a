"""The dict that `Cursor.state_dict` gives: a position, and what tells which pipe it belongs to."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from shardloader.errors import CheckpointError
from shardloader.legacy.pipes import order_of_each_stage, upgraded_stages, upgraded_state
from shardloader.memory.host import process_group
from shardloader.pipes.pipe import Pipe, upstream

State = dict[str, Any]
VERSION = 3


def state_of(pipe: Pipe, captured: State) -> State:
    # torch.distributed.checkpoint loads dicts into the shape of a fresh state, but a tuple whole.
    # And it keeps one rank's value of a key that several have.
    key = "rank {} of {}".format(*process_group() or (0, 1))
    return {"version": VERSION, key: ([*_described(pipe), saved_orders(pipe)], captured)}


def opened_state(state: Any) -> tuple[list[Any], State]:
    """The stages' descriptions followed by their orders, and the captured cursor."""
    state = upgraded_state(state if isinstance(state, dict) else {})
    if state.get("version", VERSION) not in range(1, VERSION + 1):
        raise CheckpointError(
            f"the state has version {state['version']!r}, and this shardloader reads version "
            f"{VERSION}; upgrade shardloader"
        )
    found = [value for key, value in state.items() if str(key).startswith("rank ")]
    if "version" not in state or len(found) != 1:
        raise CheckpointError("this is not the state of a pipe: pass what cursor.state_dict() gave")
    stages, captured = found[0]
    return upgraded_stages(stages), captured


def accept_state(pipe: Pipe, state: Any) -> State:
    """Check that a state is of this pipe, give the stages its orders, and return its cursor."""
    (*stages, orders), captured = opened_state(state)
    before = saved_orders(pipe)
    if len(stages) == len(before):  # first, since a loader's splits depend on its order
        use_orders(pipe, orders)
    for theirs, ours in zip_longest(stages, _described(pipe), fillvalue="nothing"):
        if theirs != ours:
            use_orders(pipe, before)
            raise CheckpointError(
                f"the state belongs to another pipe: it has {theirs} where this pipe has {ours}"
            )
    return captured


def saved_orders(pipe: Pipe) -> tuple[Any, ...]:
    return tuple(stage._saved_order() for stage in upstream([pipe]))


def use_orders(pipe: Pipe, orders: Sequence[Any]) -> None:
    for stage, order in zip(upstream([pipe]), order_of_each_stage(orders), strict=False):
        stage._use_order(order)


def _described(pipe: Pipe) -> list[str]:
    return [f"{stage._stage_name()}({stage._describe_settings()})" for stage in upstream([pipe])]
