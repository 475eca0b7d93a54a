"""Tells the tokens of a finished batch from its padding, for a `CausalLM` that the user calls."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardloader.columns.dtypes import as_flags
from shardloader.columns.layout import hole_in_mask
from shardloader.errors import ConfigError, DataError

Flags = NDArray[np.bool_]
ATTENTION_MASK = "attention_mask"
#: While a batch transform runs, this gives each `Field` by which the loader padded its batch. The
#: arrays alone do not show the side of the padding, or which of them is a mask.
PADDED_BY: ContextVar[Callable[[], Mapping[str, Any]]] = ContextVar("padded_by", default=dict)


def has_layout(batch: Mapping[str, Any], name: str) -> bool:
    return any(f"{name}_{end}" in batch for end in ("segment", "length", "offsets"))


def padding_setting(name: str, setting: str) -> Any:
    return getattr(PADDED_BY.get()().get(name), setting, None)


def mask_of(batch: Mapping[str, Any], name: str) -> str | None:
    """The key of the array that marks a field's padding in place of its lengths."""
    keys = padding_setting(name, "mask"), ATTENTION_MASK
    return next((key for key in keys if key in batch and not has_layout(batch, key)), None)


def check_alike(batch: Mapping[str, Any], name: str, tokens: str) -> None:
    if batch[name].shape != batch[tokens].shape:
        raise ConfigError(
            f"field {name!r} has the shape {batch[name].shape}, and {tokens!r} has "
            f"{batch[tokens].shape}; give the recipe by=({tokens!r}, {name!r}) to align them"
        )
    if has_layout(batch, name) and not np.array_equal(
        layout_of(batch, name)[1], layout_of(batch, tokens)[1]
    ):
        raise DataError(f"field {name!r} is not as long as {tokens!r} in every row")


def unpadded(
    real: Flags, positions: NDArray[Any], mask: NDArray[Any], name: str
) -> tuple[Flags, NDArray[Any]]:
    """The layout of the tokens that have a 1 in a stored attention mask."""
    flags, old = as_flags(mask[real], name), positions[real]
    before: NDArray[Any] = np.cumsum(flags) - flags
    unpadded, new = np.zeros_like(real), np.zeros_like(positions)
    unpadded[real], new[real] = flags, (before - before[np.arange(len(old)) - old]) * flags
    if (flags[1:] & ~flags[:-1] & (new[real][1:] > 0)).any():
        raise hole_in_mask(name)
    return unpadded, new


def layout_of(batch: Mapping[str, Any], name: str) -> tuple[Flags, NDArray[Any]]:
    """Which places of a field hold tokens, and the position of each in its document."""
    ids = batch[name]
    if f"{name}_segment" in batch:
        return batch[f"{name}_segment"] > 0, batch[f"{name}_position"]
    if (offsets := batch.get(f"{name}_offsets")) is not None:
        starts = np.repeat(offsets[:-1], np.diff(offsets))
        return np.ones(len(ids), bool), np.arange(len(ids)) - starts
    if ids.ndim != 2:
        raise ConfigError(f"field {name!r} is not packed into lines; name it in the recipe's by")
    if mask := mask_of(batch, name):
        real = batch[mask] != 0
    elif f"{name}_length" in batch:
        real = np.arange(ids.shape[1]) < batch[f"{name}_length"][:, None]
        real = real[:, ::-1] if padding_setting(name, "pad_side") == "left" else real
        if len(np.unique(ids[~real])) > 1:
            raise ConfigError(
                f'field {name!r} is not padded on the right; give it mask="attention_mask", '
                "or pass the CausalLM itself as batch_transform"
            )
    else:
        # A repeated row has no `_index` either, but filler is nothing but padding.
        marks = {key: batch[key] for key in ("_index", "_valid") if key in batch}
        marks = {key: own for key, own in marks.items() if len(own) == len(ids)}
        stored = (marks.get("_index", 0) >= 0) | (ids != ids[:, :1]).any(axis=1)
        real = np.ones(ids.shape, bool) & marks.get("_valid", stored)[:, None]
    return real, (real.cumsum(axis=1) - 1) * real
