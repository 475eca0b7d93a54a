"""Tells a list of stacked fields from a list of rows, by the stage that made it.

The default batches of torch's `DataLoader` and of the full form hold the fields of tuple rows in a
list. Nothing in `[inputs, labels]` itself shows that it is not two rows.
"""

from typing import Any

from shardloader.errors import ConfigError
from shardloader.pipes.nested import like, parts
from shardloader.pipes.pipe import STAGES, Pipe, function_name

FIELDS, ROWS = frozenset({"fields"}), frozenset({"rows"})
EITHER = FIELDS | ROWS


def lists_of(pipe: Any) -> frozenset[str]:
    """What the lists in a pipe's elements hold. It is empty if no stage tells."""
    if "lists" not in pipe._cache:
        pipe._cache["lists"] = _made_by(pipe)
    return pipe._cache["lists"]  # type: ignore[no-any-return]


def _made_by(pipe: Any) -> frozenset[str]:
    context = getattr(getattr(getattr(pipe, "loader", pipe), "spec", None), "context", None)
    if hasattr(context, "batch_sampler_fn") and context and context.batchify_fn is None:
        # Only a sampler that is no recipe can give each step a list of batches, one a device.
        return FIELDS if hasattr(context.batch_sampler_fn, "_check_as_sampler") else EITHER
    collate = getattr(getattr(pipe, "data", None), "__dict__", {}).get("collate_fn")
    if fn := getattr(pipe, "batchify_fn", collate):
        known = {"default_collate": FIELDS, "default_convert": EITHER, "list": ROWS}
        return known.get(function_name(fn), frozenset())
    found = frozenset[str]().union(*map(lists_of, pipe.inputs()))
    if _runs_users_code(pipe):
        return EITHER if found >= FIELDS else frozenset()
    return found


def _runs_users_code(pipe: Pipe) -> bool:
    own = STAGES.get(pipe._stage_name()) is type(pipe)
    return not own or (hasattr(pipe, "fn") and not getattr(pipe, "keeps_elements", False))


def fields_in_tuples(batch: Any) -> Any:
    """A default batch, with its fields in tuples and its rows of text in lists."""
    if isinstance(batch, dict):
        return like(batch, map(fields_in_tuples, parts(batch)))
    if not isinstance(batch, list | tuple):
        return batch
    if not all(isinstance(part, list | tuple | dict) or _shape(part) for part in batch):
        return list(batch)
    return like(batch if isinstance(batch, tuple) else (), map(fields_in_tuples, batch))


def check_rows(batch: list[Any], suspected: bool) -> None:
    """Refuse a list that may hold fields. Unless that is `suspected`, its ends must be unlike."""
    if len(batch) < 2:
        return
    if not suspected and getattr(batch[0], "ndim", 0) == getattr(batch[-1], "ndim", 0):
        return
    sizes = {len(part) if isinstance(part, list | tuple) else _rows(part) for part in batch}
    dimensions = {len(_shape(part)) for part in batch} - {0}
    if len(sizes) == 1 and len(dimensions) > (not suspected):
        raise ConfigError(
            f"unbatch cannot tell whether this list holds {len(batch)} rows, or {len(batch)} "
            "fields such as inputs and labels; for fields write .map(tuple).unbatch(), and for "
            "rows write .flat_map(list) in its place"
        )


def _shape(value: Any) -> tuple[int, ...]:
    return tuple(getattr(value, "shape", ()))


def _rows(value: Any) -> int | None:
    return next(iter(_shape(value)), None)
