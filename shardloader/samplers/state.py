"""A sampler's saved state."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from shardloader.errors import CheckpointError

VERSION = 1


def summarise(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings as small JSON, with a digest in place of each array."""
    return {k: _digest(v) if isinstance(v, np.ndarray) else v for k, v in settings.items()}


def _digest(array: Any) -> str:
    return hashlib.sha256(np.ascontiguousarray(array, "<i8").data).hexdigest()[:16]


def check_state(state: Any, own: Mapping[str, Any], length: int) -> None:
    """Refuse a state that does not belong to the sampler whose state is `own`."""
    name = own["sampler"]
    if not isinstance(state, Mapping) or type(state.get("version")) is not int:
        raise CheckpointError(f"this is not a sampler's state; pass what {name}.state_dict() gave")
    if state["version"] > VERSION:
        raise CheckpointError(
            f"the state has version {state['version']}, and this shardloader reads up to "
            f"{VERSION}; upgrade shardloader"
        )
    damaged = [key for key, value in own.items() if type(state.get(key)) is not type(value)]
    if damaged:
        raise CheckpointError(f"the state is damaged: {damaged} missing or of the wrong type")
    if state["sampler"] != name:
        raise CheckpointError(f"the state is a {state['sampler']}'s, and this is a {name}")
    differences = [
        f"{key} was {state['settings'].get(key)!r} and is {value!r}"
        for key, value in own["settings"].items()
        if state["settings"].get(key) != value
    ]
    if differences:
        raise CheckpointError(
            f"the state is from another {name}: {'; '.join(differences)}; "
            "build the sampler as it was built then"
        )
    if state["epoch"] < 0 or not 0 <= state["position"] <= length:
        raise CheckpointError(
            f"the state is at item {state['position']} of epoch {state['epoch']}, "
            f"which a {name} of {length} items does not have"
        )
