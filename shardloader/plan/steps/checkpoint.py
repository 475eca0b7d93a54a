"""The saved form of a position among steps. It names a step, so it suits any world size."""

from collections.abc import Sequence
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
    shuffles,
)
from shardloader.plan.recipes.base import Recipe
from shardloader.plan.steps.stages import (
    History,
    Schedules,
    Stage,
    at_step,
    history_until,
    step_of,
)

_KEYS = {"version", "data", "settings", "total", "sources", "history", "epoch", "step", "within"}
_FLAG = "pass allow_changes=True to the loader's load_state_dict"
# The settings that a run with a total may change: the size of a step, and the recipe.
_STAGED = "batches_per_step", "batches"


class RunIdentity(NamedTuple):
    """What decides a stream of steps. `sources` is empty until they have been scanned."""

    recipe: Recipe
    settings: dict[str, Any]
    sources: Sequence[SourceIdentity]
    schedules: Schedules


def save(position: Position, run: RunIdentity) -> dict[str, Any]:
    """The keys never vary, and lists hold no dicts: torch.distributed.checkpoint needs both."""
    steps, history = run.schedules.steps, run.schedules.history(position)
    step, within = step_of(position, steps)
    history = history_until(run.schedules.stages(history), max(step + bool(within), history.until))
    pairs = zip(run.sources, run.schedules.weights, strict=False)
    state = {
        "version": STEPS_VERSION,
        "data": {"rows": sum(source.rows for source in run.sources)},
        "settings": dict(run.settings),
        "total": steps.total,
        "sources": [[*source, digest(schedule)] for source, schedule in pairs],
        "history": [history.until, *(_saved(stage, run.settings) for stage in history.stages)],
        "epoch": position.epoch,
        "step": step,
        "within": [position.splits[-1][0], within] if within else [],
    }
    return {**state, "check": digest(state)}


def restore(state: Any, run: RunIdentity, allow_changes: bool) -> Position:
    check_whole(state, STEPS_VERSION, _KEYS)
    settings, order = dict(run.settings), state["settings"].get("shuffle")
    if shuffles(settings.get("shuffle")) and (
        order is True or (shuffles(order) and len(state["sources"]) != len(run.sources))
    ):
        settings["shuffle"] = order  # It has a word for each source, and those are compared next.
    steps, schedules, saved = run.schedules.steps, run.schedules, state["settings"]
    staged = _STAGED if steps.total and saved.get("has a total") else ()
    changed = [name for name in staged if saved[name] != settings[name]]
    if "batches" in changed:
        from shardloader.plan.steps.earlier_recipes import check_change, recipe_from

        # After a seek back, the next step follows another recipe than the one that was saved.
        begun = state["step"] + bool(state["within"])
        for stage in history_until(_history(state).stages, begun).stages[-1:]:
            check_change(recipe_from(stage.recipe, run.recipe), run.recipe)
    check_same("settings", saved, settings | {name: saved[name] for name in changed})
    changes = [f"{n}: {saved[n]!r} in the checkpoint, {settings[n]!r} here" for n in changed]
    changes += _changes(state, run)
    if changes and steps.total is None and not all(c.startswith("the shards") for c in changes):
        raise CheckpointError(
            f"the checkpoint is from another mix ({'; '.join(changes)}), and allow_changes=True "
            "can change a mix only in a run with sl.Steps(..., total=...)"
        )
    if changes and not allow_changes:
        raise CheckpointError(
            f"the loader differs from the checkpoint's ({'; '.join(changes)}); to go on with "
            f"these changes from the next step, {_FLAG}"
        )
    step, within, history = state["step"], state["within"], _history(state)
    if changes:
        history = history_until(history.stages, step + bool(within))
    as_scheduled = schedules.stages(history) == schedules.stages(History())
    kept = () if as_scheduled else (history.until, tuple(map(tuple, history.stages)))
    position = at_step(Position(state["epoch"], history=kept), steps, step)
    return position.advanced(within[0], within[1], None) if within else position


def _saved(stage: Stage, settings: dict[str, Any]) -> list[Any]:
    own = [stage.batches, stage.recipe]
    return [stage.start, *stage.shares, *[own] * (own != [settings[name] for name in _STAGED])]


def _history(state: Any) -> History:
    until, *saved = state["history"]
    stages, usual = [], [state["settings"][name] for name in _STAGED]
    for start, *shares in saved:
        own = shares.pop() if isinstance(shares[-1], list) else usual
        stages.append(Stage(start, tuple(shares), *own))
    return History(until, tuple(stages))


def _changes(state: Any, run: RunIdentity) -> list[str]:
    """The differences that `allow_changes` accepts. Others are refused."""
    changes, (schedules, steps, _) = [], run.schedules
    if state["total"] != steps.total:
        changes.append(f"total: {state['total']} in the checkpoint, {steps.total} here")
    then, now = [source[0] for source in state["sources"]], [source.name for source in run.sources]
    if now[: len(then)] != then:
        raise CheckpointError(
            f"the checkpoint has the sources {then}, and the loader {now}; keep them all in their "
            "order, put new ones last, and retire one with a weight of 0"
        )
    for saved, own, schedule in zip(state["sources"], run.sources, schedules, strict=False):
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
