"""The saved form of a position among steps. It names a step, so it suits any world size."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from shardloader.errors import CheckpointError
from shardloader.plan.position import (
    STEPS_VERSION,
    Position,
    SourceIdentity,
    check_same,
    check_whole,
    checksums_differ,
    digest,
)
from shardloader.plan.steps.settings import Steps
from shardloader.plan.steps.stages import (
    History,
    Stage,
    WeightSchedule,
    history_until,
    stages_of,
)

_KEYS = {"version", "data", "settings", "total", "sources", "history", "epoch", "step", "within"}
_FLAG = "pass allow_changes=True to the loader's load_state_dict"


class RunIdentity(NamedTuple):
    """What decides a stream of steps. `sources` is empty until they have been scanned."""

    steps: Steps
    settings: dict[str, Any]
    sources: Sequence[SourceIdentity]
    schedules: Sequence[WeightSchedule]


def step_of(position: Position, steps: Steps) -> tuple[int, int]:
    """The first step that is not wholly delivered, and the batches of it that each rank has had."""
    step, extra = divmod(sum(size * done for size, done in position.splits), steps.batches_per_step)
    return step, extra and extra // position.splits[-1][0]


def at_step(position: Position, steps: Steps, step: int) -> Position:
    return replace(position, splits=((steps.batches_per_step, step),) if step else ())


def history_of(position: Position) -> History:
    until, stages = position.history or History()
    return History(until, tuple(Stage(*stage) for stage in stages))


def save(position: Position, run: RunIdentity) -> dict[str, Any]:
    """The keys never vary, and lists hold no dicts: torch.distributed.checkpoint needs both."""
    (step, within), history = step_of(position, run.steps), history_of(position)
    history = history_until(
        stages_of(run.schedules, history), max(step + bool(within), history.until)
    )
    pairs = zip(run.sources, run.schedules, strict=False)
    state = {
        "version": STEPS_VERSION,
        "data": {"rows": sum(source.rows for source in run.sources)},
        "settings": dict(run.settings),
        "total": run.steps.total,
        "sources": [[*source, digest(schedule)] for source, schedule in pairs],
        "history": [history.until, *([start, *shares] for start, shares in history.stages)],
        "epoch": position.epoch,
        "step": step,
        "within": [position.splits[-1][0], within] if within else [],
    }
    return {**state, "check": digest(state)}


def restore(state: Any, run: RunIdentity, allow_changes: bool) -> Position:
    check_whole(state, STEPS_VERSION, _KEYS)
    settings, order = dict(run.settings), state["settings"].get("shuffle")
    if settings.get("shuffle") and (
        order is True or (order and len(state["sources"]) != len(run.sources))
    ):
        settings["shuffle"] = order  # It has a word for each source, and those are compared next.
    check_same("settings", state["settings"], settings)
    changes = _changes(state, run)
    if changes and run.steps.total is None and not all(c.startswith("the shards") for c in changes):
        raise CheckpointError(
            f"the checkpoint is from another mix ({'; '.join(changes)}), and allow_changes=True "
            "can change a mix only in a run with sl.Steps(..., total=...)"
        )
    if changes and not allow_changes:
        raise CheckpointError(
            f"the loader differs from the checkpoint's ({'; '.join(changes)}); to go on with "
            f"these changes from the next step, {_FLAG}"
        )
    step, within = state["step"], state["within"]
    until, *saved = state["history"]
    history = History(until, tuple(Stage(start, tuple(shares)) for start, *shares in saved))
    if changes:
        history = history_until(history.stages, step + bool(within))
    as_scheduled = stages_of(run.schedules, history) == stages_of(run.schedules, History())
    kept = () if as_scheduled else (history.until, tuple(map(tuple, history.stages)))
    position = at_step(Position(state["epoch"], history=kept), run.steps, step)
    return position.advanced(within[0], within[1], None) if within else position


def _changes(state: Any, run: RunIdentity) -> list[str]:
    """The differences that `allow_changes` accepts. Others are refused."""
    changes = []
    if state["total"] != run.steps.total:
        changes.append(f"total: {state['total']} in the checkpoint, {run.steps.total} here")
    then, now = [source[0] for source in state["sources"]], [source.name for source in run.sources]
    if now[: len(then)] != then:
        raise CheckpointError(
            f"the checkpoint has the sources {then}, and the loader {now}; keep them all in their "
            "order, put new ones last, and retire one with a weight of 0"
        )
    for saved, own, schedule in zip(state["sources"], run.sources, run.schedules, strict=False):
        name, rows, files, checksums, weights = saved
        if (rows, files) != (own.rows, own.files):
            raise CheckpointError(
                f"source {name!r} is other data than in the checkpoint ({rows:,} rows then, "
                f"{own.rows:,} now, or other shards); put it back as it was, and add new data to "
                "the mix as a source with a new name"
            )
        if checksums_differ(checksums, own.checksums):
            changes.append(f"the shards of source {name!r} have other checksums")
        if weights != digest(schedule):
            changes.append(f"source {name!r} has another weight")
    return changes + [f"source {name!r} is new" for name in now[len(then) :] if then]
