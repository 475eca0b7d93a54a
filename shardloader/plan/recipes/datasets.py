"""Reads any dataset as columns, so that a recipe can be its batch sampler."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from shardloader.columns.column import Column, Ints, as_column
from shardloader.columns.datasets import plain_columns
from shardloader.errors import ConfigError
from shardloader.plan.groups import GroupNumbers


def dataset_groups(dataset: Any, group: object) -> Ints:
    """A table with the number of each row's group."""
    if not isinstance(group, str):
        raise ConfigError("only sl.load can run a function as group; name a field")
    if len(dataset) == 0:
        return np.empty((0, 1), np.int64)
    if group not in (columns := dataset_columns(dataset)):
        raise ConfigError(f"group={group!r} is no field; those are {', '.join(map(repr, columns))}")
    return GroupNumbers().of(np.fromiter(columns[group], object))[:, None]


def dataset_columns(dataset: Any) -> dict[str, Column]:
    """Fields without names are called "0", "1" and so on."""
    columns, names = plain_columns(dataset), getattr(dataset, "names", None)
    if not columns:
        rows = [dataset[row] for row in range(len(dataset))]
        if isinstance(rows[0], Mapping):
            return {str(key): as_column([row[key] for row in rows]) for key in rows[0]}
        fields = zip(*rows, strict=True) if isinstance(rows[0], tuple) else [rows]
        columns, names = tuple(map(as_column, fields)), getattr(rows[0], "_fields", None)
    return dict(zip(names or map(str, range(len(columns))), columns, strict=True))
