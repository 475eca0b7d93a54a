"""Calls `set_epoch` on a loader's datasets, in whichever process is about to read them."""

from collections.abc import Iterable, Iterator
from typing import Any

from shardloader.errors import ConfigError
from shardloader.execution import epochs
from shardloader.execution.generators import call_seeded, generators_kept, holding
from shardloader.execution.held import HeldGenerators
from shardloader.ordering import derive_seed, kept_apart


def with_set_epoch(datasets: Iterable[Any]) -> Iterator[Any]:
    """Those that have the method, also inside torch's `Subset` and `ConcatDataset`."""
    for dataset in datasets:
        own = getattr(dataset, "__dict__", {})
        if callable(getattr(type(dataset), "set_epoch", None)):
            yield dataset
        elif "dataset" in own:
            yield from with_set_epoch([own["dataset"]])
        elif isinstance(own.get("datasets"), list | tuple):
            yield from with_set_epoch(own["datasets"])


def note_datasets(datasets: Iterable[Any]) -> None:
    """From now on, `begin_epoch` notices if the user gives one of them an epoch."""
    for dataset in with_set_epoch(datasets):
        epochs.note_first_epoch(dataset)


def begin_epoch(datasets: Iterable[Any], held: HeldGenerators, seed: int, epoch: int) -> bool:
    """In the trainer's process, where the user may have set an epoch too. Returns whether any
    dataset takes an epoch."""
    for dataset in (takers := list(with_set_epoch(datasets))):
        held.forget()  # the user's own call may have made new generators
        if (chosen := epochs.users_epoch(dataset)) not in (None, epoch):
            raise ConfigError(
                f"the {type(dataset).__name__} was set to epoch {chosen}, but this loop reads "
                f"epoch {epoch}, which the loader tells the dataset and its copies in the workers; "
                f"call loader.set_epoch({chosen})"
            )
    tell_datasets(datasets, held, seed, epoch)
    return bool(takers)


def tell_datasets(datasets: Iterable[Any], held: HeldGenerators, seed: int, epoch: int) -> None:
    """What `set_epoch` draws is the same in every worker and on every rank."""
    for dataset in with_set_epoch(datasets):
        if not epochs.was_told(dataset, epoch):
            rows, own = len(dataset), derive_seed(seed, epoch, "set_epoch")
            held.forget()  # `set_epoch` may make new generators
            with holding(held), generators_kept():
                call_seeded(kept_apart(own), epochs.tell_epoch, dataset, epoch)
            held.forget()
            if len(dataset) != rows:
                raise ConfigError(
                    f"set_epoch({epoch}) has changed the length of the {type(dataset).__name__} "
                    f"from {rows:,} to {len(dataset):,}, and a loader plans all epochs from one "
                    "length; choose the rows in another method, and make a loader for each epoch"
                )
