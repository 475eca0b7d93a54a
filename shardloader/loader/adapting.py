"""What the adapters for training frameworks ask of a loader."""

import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from shardloader.columns.layout import ROWS
from shardloader.errors import ConfigError
from shardloader.loader.dataset_loader import DatasetLoader
from shardloader.outputs import Converter
from shardloader.outputs.trees import map_leaves
from shardloader.plan.position import Position
from shardloader.plan.ranks import Ranks, Tail, find_place


class Step(NamedTuple):
    """A batch of tensors. `size` is above `rows` if `last="pad"` has filled it with empty rows."""

    batch: Any
    rows: int
    size: int
    repeated: bool
    last: bool


def steps(loader: DatasetLoader, start: Position | None = None) -> Iterator[Step]:
    """The batches of a loop over the loader, or those from `start` to the end of its epoch."""
    batches = iter(loader) if start is None else loader._iterate_from(start)
    cursor = loader._cursor
    convert = Converter("torch" if cursor.job.options.converter.identity else "numpy")
    recipe = getattr(getattr(cursor.job.context, "form", None), "recipe", None)
    full_size = recipe.size if recipe and recipe.last == "pad" else 0
    for batch in batches:
        delivery = cursor.current.delivery
        rows = int(delivery.stretch.tally[cursor.current.taken - 1, ROWS])
        last = loader.epoch != cursor.epoch
        yield Step(convert(batch), rows, full_size or rows, delivery.repeated, last)


def without_filling(step: Step) -> Step:
    """The step without the empty rows of `last="pad"`."""

    def cut(value: Any, name: str = "") -> Any:
        if type(value) is dict:
            return {key: cut(part) for key, part in value.items()}
        shape = getattr(value, "shape", None)
        if shape is None and type(value) is list and len(value) == step.size:
            return value[: step.rows]
        if shape is None and isinstance(value, list | tuple):
            return map_leaves(cut, value)
        return value[: step.rows] if shape and shape[0] == step.size else value

    return step if step.rows == step.size else step._replace(batch=cut(step.batch), size=step.rows)


def length_from(loader: DatasetLoader, start: Position) -> int:
    """This rank's steps in the epoch of `start`, those before it included."""
    return loader._ask(lambda: loader._cursor.length(start))


def state_at(loader: DatasetLoader, position: Position | None) -> dict[str, Any]:
    """The state at an earlier position, or with None at the present one."""
    return loader._ask(lambda: loader._cursor.state_dict(position))


def position_of(loader: DatasetLoader, state: Any) -> Position:
    """Load a state, and say where it is."""
    loader.load_state_dict(state)
    return loader._cursor.position


def for_evaluation(loader: DatasetLoader, rank: int, world_size: int, tail: Tail) -> DatasetLoader:
    """A copy with this tail, so that the loader itself may be in the middle of training. Ranks
    that are left to be found are the framework's."""
    ranks = loader._cursor.job.options.ranks
    if ranks._automatic:
        return loader._copy_for(Ranks(rank, world_size, tail))
    _check_world_size(ranks, world_size)
    return loader._copy_for(Ranks(ranks.rank, ranks.world_size, tail))


def check_for_training(loader: DatasetLoader, world_size: int) -> None:
    ranks = loader._cursor.job.options.ranks
    _check_world_size(ranks, world_size)
    if ranks.tail == "uneven" and world_size > 1:
        raise ConfigError(
            'with tail="uneven" some ranks would wait for a training step that others never take; '
            'use "repeat" or "drop"'
        )


def _check_world_size(ranks: Ranks, world_size: int) -> None:
    if (own := find_place(ranks).world_size) == world_size:
        return
    text = (
        f"the loader is split among {own} ranks, but the framework expects {world_size} that "
        "read different data; pass ranks=sl.Ranks(rank, world_size) with those"
    )
    if ranks._automatic:
        raise ConfigError(text)
    # Each rank may have been given its own files.
    warnings.warn(f"{text}, unless the data is split already", RuntimeWarning, stacklevel=2)


def require_names(package: Any, owner: Any, names: Iterable[str]) -> None:
    """Refuse a version of a framework that lacks the private names that an adapter uses."""
    if missing := [name for name in names if not hasattr(owner, name)]:
        raise ConfigError(
            f"{package.__name__} {package.__version__} lacks {', '.join(missing)}, which "
            "shardloader's adapter needs; upgrade shardloader, or install a version of "
            f"{package.__name__} that is listed in its docs/frameworks.md"
        )
