"""A place in the stream, and its saved form."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardloader.errors import CheckpointError

VERSION = 1
_KEYS = {"version", "data", "settings", "epoch", "splits", "window", "check"}
_FILES = "names and sizes"
#: Stands for a setting that a loader had not worked out yet, when it was asked for its state.
UNKNOWN = "not known yet"


@dataclass(frozen=True)
class Position:
    """`splits` has the (world size, steps delivered) of each stretch of this epoch. Which batches
    are left follows from them, so a position stays small on a thousand ranks."""

    epoch: int = 0
    splits: tuple[tuple[int, int], ...] = ()
    # The next (window, batch), where windows are planned as they come and so cannot be counted.
    window: tuple[int, int] | None = None

    def under(self, world_size: int) -> tuple[tuple[tuple[int, int], ...], int]:
        """The splits that are over for this world size, and the steps of the one that goes on."""
        if self.splits and self.splits[-1][0] == world_size:
            return self.splits[:-1], self.splits[-1][1]
        return self.splits, 0

    def advanced(self, world_size: int, steps: int, window: tuple[int, int] | None) -> "Position":
        history, done = self.under(world_size)
        splits = (*history, (world_size, done + steps)) if steps else self.splits
        return Position(self.epoch, splits, window) if splits else self


@dataclass(frozen=True)
class Fingerprint:
    """What decides the stream, as plain JSON values. `data` is empty until it has been scanned."""

    data: dict[str, Any]
    settings: dict[str, Any]


def digest(value: Any) -> str:
    text = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def checksums(of_shards: list[str | None]) -> dict[str, str]:
    """The part of a fingerprint's data that tells the content, as far as manifests give it."""
    known = [checksum for checksum in of_shards if checksum]
    return {"checksums": f"{len(known)} {digest(known)}"} if known else {}


def save(position: Position, fingerprint: Fingerprint) -> dict[str, Any]:
    data = dict(fingerprint.data)
    # torch.distributed.checkpoint could not load an older state into one with a further key.
    if sums := data.pop("checksums", None):
        data[_FILES] += f" {sums}"
    state = {
        "version": VERSION,
        "data": data,
        "settings": dict(fingerprint.settings),
        "epoch": position.epoch,
        "splits": [list(split) for split in position.splits],
        "window": position.window and list(position.window),
    }
    return {**state, "check": digest(state)}


def restore(state: Any, fingerprint: Fingerprint, allow_changes: bool = False) -> Position:
    _check_whole(state)
    data = dict(state["data"])
    if _FILES in data:
        data[_FILES], _, data["checksums"] = data[_FILES].partition(" ")
    for part, saved in (("data", data), ("settings", state["settings"])):
        own = getattr(fingerprint, part)
        differences = [
            f"{name}: {saved.get(name)!r} in the checkpoint, {own.get(name)!r} here"
            for name in {**own, **saved}
            if saved and name != "checksums" and saved.get(name) not in (own.get(name), UNKNOWN)
        ]
        if differences:
            raise CheckpointError(
                f"the checkpoint is from other {part} ({'; '.join(differences)}); "
                "make the loader as it was, or start afresh with set_epoch"
            )
    # A manifest may have been written or removed since, so both must cover as many shards.
    then, now = (each.get("checksums", "").split() for each in (data, fingerprint.data))
    if then[:1] == now[:1] and then != now and not allow_changes:
        raise CheckpointError(
            "the checkpoint is from other data (the shards have the same names and sizes, but "
            "other checksums in their manifests); to go on from that position all the same, pass "
            "allow_changes=True to the loader's load_state_dict"
        )
    splits = tuple((world_size, steps) for world_size, steps in state["splits"])
    return Position(state["epoch"], splits, state["window"] and tuple(state["window"]))


def _check_whole(state: Any) -> None:
    version = state.get("version") if isinstance(state, Mapping) else None
    if type(version) is not int or version < 1:
        raise CheckpointError(
            f"this is not a loader's checkpoint, or is damaged: it has no version ({state!r:.80})"
        )
    if version > VERSION:
        raise CheckpointError(
            f"the checkpoint has format version {version}, newer than this shardloader's "
            f"{VERSION}; upgrade shardloader"
        )
    if missing := _KEYS - state.keys():
        raise CheckpointError(f"the checkpoint is damaged: it lacks {', '.join(sorted(missing))}")
    try:
        whole = digest({key: state[key] for key in _KEYS - {"check"}}) == state["check"]
    except (TypeError, ValueError):
        whole = False
    if not whole:
        raise CheckpointError("the checkpoint is damaged: its content does not match its checksum")
