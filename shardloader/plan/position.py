"""A place in the stream, and its saved form."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from shardloader.errors import CheckpointError

#: The format versions of a loader without `steps` and of one with them.
VERSION, STEPS_VERSION = 1, 2
_KEYS = {"version", "data", "settings", "epoch", "splits", "window"}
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
    # With steps, the shares that a mix had before it was changed, as a `History` of plain tuples.
    history: tuple[Any, ...] = ()

    def under(self, world_size: int) -> tuple[tuple[tuple[int, int], ...], int]:
        """The splits that are over for this world size, and the steps of the one that goes on."""
        if self.splits and self.splits[-1][0] == world_size:
            return self.splits[:-1], self.splits[-1][1]
        return self.splits, 0

    def advanced(self, world_size: int, steps: int, window: tuple[int, int] | None) -> "Position":
        history, done = self.under(world_size)
        splits = (*history, (world_size, done + steps)) if steps else self.splits
        return Position(self.epoch, splits, window, self.history) if splits else self


class SourceIdentity(NamedTuple):
    """Digests of a source. `checksums` begins with the number of shards that have one."""

    name: str
    rows: int
    files: str
    checksums: str


@dataclass(frozen=True)
class Fingerprint:
    """What decides the stream, as plain JSON values. `data` is empty until it has been scanned."""

    data: dict[str, Any]
    settings: dict[str, Any]
    #: With steps, each source of the data on its own.
    sources: Sequence[SourceIdentity] = ()

    def with_unread(self, notes: list[str] | None) -> "Fingerprint":
        """With `LoaderSpec.unread`, which follows the fields of `by`."""
        if notes is None or "by" not in self.settings:
            return self
        names = [name for name in self.settings["by"] if isinstance(name, str)]
        return replace(self, settings=self.settings | {"by": [*names, notes]})


class Rules(NamedTuple):
    """What decides a run's stream, though no argument chooses it. A resumed run keeps its own.

    A state cannot gain a key, or `torch.distributed.checkpoint` would not load older ones. So the
    rules are saved as words in the setting `shuffle`. Releases up to 0.2.0 saved only True or
    False, so the defaults here are their rules."""

    shuffled: bool = False
    #: Each source's order, as in `plan/windows.py`. If there are none, all are "grouped".
    orders: tuple[str, ...] = ()
    #: A mix carries fractions of rows from epoch to epoch.
    carry: bool = False
    #: The pieces are smaller, since the run began as a mix with a total of steps.
    fine: bool = False
    #: The blocks of open HDF5 and Zarr arrays follow their chunks.
    chunks: bool = False
    #: `CausalLM` keeps the fields that the user has named.
    fields: bool = False
    #: The user's functions get seeds that are `kept_apart`.
    apart: bool = False

    @classmethod
    def of(cls, saved: object) -> "Rules | None":
        """None if the saved value does not tell."""
        if saved is None or saved == UNKNOWN:
            return None
        if not isinstance(saved, str):
            return cls(bool(saved))
        words, marks = saved.split(), cls._fields[2:]
        orders = tuple(word for word in words if word not in (*marks, "shuffled", "unshuffled"))
        return cls("unshuffled" not in words, orders, *(mark in words for mark in marks))

    @property
    def saved(self) -> bool | str:
        marks = [mark for mark in self._fields[2:] if getattr(self, mark)]
        if not (self.orders or marks):
            return self.shuffled
        return " ".join([*(self.orders or ["shuffled" if self.shuffled else "unshuffled"]), *marks])


def digest(value: Any) -> str:
    text = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def checksums(of_shards: list[str | None], contents: Sequence[int | None] = ()) -> dict[str, str]:
    """The part of a fingerprint's data that tells the content, as far as manifests give it.
    `contents` are the checksums of data in memory, which earlier releases did not save."""
    known = [checksum for checksum in of_shards if checksum]
    words = [str(len(known)), digest(known), *([digest(contents)] if any(contents) else [])]
    return {"checksums": " ".join(words)} if known else {}


def checksums_differ(then: str, now: str) -> bool:
    """A manifest may have been written or removed since, so both must cover as many shards."""
    pairs = list(zip(then.split(), now.split(), strict=False))
    return bool(pairs) and pairs[0][0] == pairs[0][1] and any(a != b for a, b in pairs)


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
    check_whole(state, VERSION, _KEYS)
    data = dict(state["data"])
    if _FILES in data:
        data[_FILES], _, data["checksums"] = data[_FILES].partition(" ")
    check_same("data", data, fingerprint.data)
    if saved_unread(state) == []:  # the service notes none
        fingerprint = fingerprint.with_unread([])
    check_same("settings", state["settings"], fingerprint.settings)
    then, now = (each.get("checksums", "") for each in (data, fingerprint.data))
    if checksums_differ(then, now) and not allow_changes:
        raise CheckpointError(
            "the checkpoint is from other data (it has the same names and sizes, but other "
            "checksums, of its values in memory or in its manifests); to go on from that position "
            "all the same, pass allow_changes=True to the loader's load_state_dict"
        )
    splits = tuple((world_size, steps) for world_size, steps in state["splits"])
    return Position(state["epoch"], splits, state["window"] and tuple(state["window"]))


def saved_order(state: Any) -> Any:
    """What `order_in` finds in a state."""
    return order_in({name: _setting(state, name) for name in ("shuffle", "dataset")})


def order_in(settings: Mapping[str, Any]) -> Any:
    """A loader's saved `Rules`, or None. The full form has no `shuffle`, so its only rule ends the
    setting `dataset`."""
    if isinstance(dataset := settings.get("dataset"), str):
        return Rules(apart=dataset.endswith(" apart")).saved
    return settings.get("shuffle")


def with_order(settings: Mapping[str, Any], saved: Any) -> dict[str, Any]:
    if "dataset" not in settings:
        return {**settings, "shuffle": saved}
    mark = " apart" if (Rules.of(saved) or Rules()).apart else ""
    return {**settings, "dataset": settings["dataset"].removesuffix(" apart") + mark}


def saved_tail(state: Any) -> Any:
    return _setting(state, "tail")


def shuffles(saved: Any) -> bool:
    """Whether saved `Rules` may be those of a shuffled loader."""
    return saved == UNKNOWN or (Rules.of(saved) or Rules()).shuffled


def saved_unread(state: Any) -> list[str] | None:
    """What `Fingerprint.with_unread` has put into a state."""
    by = _setting(state, "by")
    return by[-1] if by and isinstance(by, list) and isinstance(by[-1], list) else None


def _setting(state: Any, name: str) -> Any:
    """The state has not been checked yet."""
    settings = state.get("settings") if isinstance(state, Mapping) else None
    return settings.get(name) if isinstance(settings, Mapping) else None


def check_same(part: str, saved: Mapping[str, Any], own: Mapping[str, Any]) -> None:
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


def check_whole(state: Any, expected: int, keys: set[str]) -> None:
    version = state.get("version") if isinstance(state, Mapping) else None
    if type(version) is not int or version < 1:
        raise CheckpointError(
            f"this is not a loader's checkpoint, or is damaged: it has no version ({state!r:.80})"
        )
    newest = STEPS_VERSION if "step" in state else VERSION
    if version > newest:
        raise CheckpointError(
            f"the checkpoint has format version {version}, newer than this shardloader's "
            f"{newest}; upgrade shardloader"
        )
    if version != expected:
        had, has = ("with", "none") if version == STEPS_VERSION else ("without", "them")
        raise CheckpointError(
            f"the checkpoint is from a loader {had} steps=, and this one has {has}; their batches "
            "come in different orders, so make the loader as it was"
        )
    if missing := {*keys, "check"} - state.keys():
        raise CheckpointError(f"the checkpoint is damaged: it lacks {', '.join(sorted(missing))}")
    try:
        whole = digest({key: state[key] for key in keys}) == state["check"]
    except (TypeError, ValueError):
        whole = False
    if not whole:
        raise CheckpointError("the checkpoint is damaged: its content does not match its checksum")
