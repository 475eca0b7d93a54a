"""Recipes as batch samplers of any dataset."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from shardloader.columns.column import Column, Ints, as_column
from shardloader.errors import ConfigError
from shardloader.plan.recipes.batches import Batches

#: The field that says which tokens count in a loss. It is as long as the tokens.
LOSS_MASK = "loss_mask"


class PlannedBatches:
    """Batches as lists of rows."""

    def __init__(self, batches: Batches, rows: int) -> None:
        self.batches = batches
        self.dropped = rows - int(batches.sizes.sum())

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[list[int]]:
        flat = self.batches.run(0, len(self))
        return (flat.rows[a:b].tolist() for a, b in pairwise(flat.bounds.tolist()))


def choose_by(by: str | Sequence[str] | None, ragged: Sequence[str]) -> tuple[str, ...]:
    """The fields whose lengths count. `by=None` is a loss mask only if nothing else is ragged."""
    known = ", ".join(map(repr, ragged))
    if not ragged:
        raise ConfigError(
            "this recipe groups rows by length, but no field is ragged; batch by a number of rows"
        )
    if by is None:
        ragged = [name for name in ragged if name != LOSS_MASK] or ragged
        if len(ragged) > 1:
            raise ConfigError(f"several fields are ragged ({known}); say which count, with by=...")
        return tuple(ragged)
    names = (by,) if isinstance(by, str) else tuple(dict.fromkeys(by))
    for name in names:
        if name not in ragged:
            raise ConfigError(f"by={name!r} is not a ragged field; those are {known}")
    return names


def dataset_lengths(dataset: Any, by: str | Sequence[str] | None) -> tuple[Ints, tuple[str, ...]]:
    """The table of lengths. Fields without names are called "0", "1" and so on."""
    if len(dataset) == 0:
        return np.empty((0, 1 if by is None or isinstance(by, str) else len(by)), np.int64), ()
    columns = _columns(dataset)
    names = choose_by(by, [name for name, c in columns.items() if c.type.kind == "ragged"])
    return np.stack([columns[name].lengths() for name in names], axis=1), names


def dataset_groups(dataset: Any, group: object) -> Ints:
    """A table with the number of each row's group."""
    from shardloader.plan.groups import GroupNumbers

    if not isinstance(group, str):
        raise ConfigError("only sl.load can run a function as group; name a field")
    if len(dataset) == 0:
        return np.empty((0, 1), np.int64)
    if group not in (columns := _columns(dataset)):
        raise ConfigError(f"group={group!r} is no field; those are {', '.join(map(repr, columns))}")
    return GroupNumbers().of(np.fromiter(columns[group], object))[:, None]


def _columns(dataset: Any) -> dict[str, Column]:
    columns, names = getattr(dataset, "columns", None), getattr(dataset, "names", None)
    if not isinstance(columns, tuple):
        rows = [dataset[row] for row in range(len(dataset))]
        if isinstance(rows[0], Mapping):
            return {str(key): as_column([row[key] for row in rows]) for key in rows[0]}
        fields = zip(*rows, strict=True) if isinstance(rows[0], tuple) else [rows]
        columns, names = tuple(map(as_column, fields)), getattr(rows[0], "_fields", None)
    return dict(zip(names or map(str, range(len(columns))), columns, strict=True))
