"""Which epoch follows a loop that was left early, and telling a dataset its epoch."""

import weakref
from collections.abc import Sequence
from contextlib import suppress
from itertools import product
from typing import Any

from shardloader.errors import ConfigError
from shardloader.samplers.foreign import samplers_in

_MOST_LOOKS = 10  # in a row; so many are a training loop that calls iter() for each batch
#: Where a dataset with `set_epoch` usually keeps it.
EPOCH_ATTRIBUTES = "epoch", "_epoch"
_WRAPPED = "batch_sampler", "sampler", "dataset"


def moves_on(looks: int, ranks: int, advice: str) -> bool:
    """Whether the next epoch follows a shuffled loop that was left early.

    If that loop took only one batch it was a look, and `looks` counts those in a row up to it.
    Otherwise `looks` is 0."""
    if ranks == 1:
        return looks != 1
    if 0 < looks < _MOST_LOOKS:
        return False
    cause = f"the last {looks} loops took one batch each" if looks else "a loop was left early"
    raise ConfigError(
        f"{cause}, and this rank cannot know whether the others did the same, so they might not "
        f"agree on the next epoch; {advice}"
    )


def division_of(data: Any) -> tuple[int, int]:
    """The part that a sampler of ours or of torch gives, and the number of parts."""
    pairs = ("part_index", "num_parts"), ("rank", "num_replicas")
    for sampler, names in product(samplers_in(data), pairs):
        index, count = (getattr(sampler, name, None) for name in names)
        if isinstance(index, int) and isinstance(count, int):
            return index, count
    return 0, 1


def knows_of_parts(data: Any) -> bool:
    """Whether the user has told its sampler how the data is divided, if only into one part."""
    return any(hasattr(s, "num_parts") or hasattr(s, "num_replicas") for s in samplers_in(data))


#: By the id of a dataset: the epoch that it was last told, and what it then showed as its own.
_told: dict[int, tuple[int | None, int | None]] = {}


def wrapped_datasets(dataset: Any) -> Sequence[Any]:
    """Those inside torch's `Subset` and `ConcatDataset`, and inside wrappers like them."""
    own = getattr(dataset, "__dict__", {})
    if "dataset" in own:
        return [own["dataset"]]
    return own["datasets"] if isinstance(own.get("datasets"), list | tuple) else ()


def tell_epoch(dataset: Any, epoch: int) -> None:
    dataset.set_epoch(epoch)
    _note(dataset, epoch)


def epoch_taker(data: Any) -> Any:
    """What has `set_epoch`: `data`, or the sampler or dataset of a batch sampler or `DataLoader`.
    shardloader's samplers are asked for an epoch's order instead."""
    if isinstance(data, type) or hasattr(data, "for_epoch"):
        return None
    if callable(getattr(data, "set_epoch", None)):
        return data
    own = getattr(data, "__dict__", {})
    found = (epoch_taker(own[name]) for name in _WRAPPED if name in own)
    return next((taker for taker in found if taker is not None), None)


def tell_pass(taker: Any, number: int, memory: dict[str, Any], epoch: int | None = None) -> int:
    """Tell a pipe's data the epoch of a pass, which a state may give, and return that. An epoch
    that the user has given the data stands, and later passes count from it."""
    if epoch is None and (epoch := users_epoch(taker)) is not None:
        _note(taker, epoch)
    else:
        epoch = max(number + memory.get("shift", 0), 0) if epoch is None else epoch
        tell_epoch(taker, epoch)
    memory["shift"] = epoch - number
    return epoch


def note_first_epoch(dataset: Any) -> None:
    """Record that the epoch which a new dataset begins with is not one that the user chose."""
    if id(dataset) not in _told:
        _note(dataset, None)


def _note(dataset: Any, told: int | None) -> None:
    with suppress(TypeError):  # it allows no weak reference
        if id(dataset) not in _told:
            weakref.finalize(dataset, _told.pop, id(dataset), None)
        _told[id(dataset)] = told, shown_epoch(dataset)


def was_told(dataset: Any, epoch: int) -> bool:
    return _told.get(id(dataset)) == (epoch, shown_epoch(dataset))


def users_epoch(dataset: Any) -> int | None:
    """The epoch that the user has given the dataset since it was last told one, if that shows."""
    shown = shown_epoch(dataset)
    if id(dataset) in _told:
        return None if shown == _told[id(dataset)][1] else shown
    return shown if shown and hasattr(dataset, "__weakref__") else None


def shown_epoch(dataset: Any) -> int | None:
    epoch = getattr(dataset, "epoch", getattr(dataset, "_epoch", None))
    return epoch if isinstance(epoch, int) and epoch >= 0 else None
