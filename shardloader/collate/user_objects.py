"""The user's own datasets, functions and arrays, which may change from loop to loop.

Workers have copies of them, so each process tells its datasets the epoch, and the trainer's looks
for other changes before each loop.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any

from shardloader.columns.dtypes import as_array
from shardloader.errors import ConfigError
from shardloader.execution import epochs
from shardloader.execution.changes import Snapshot, checksum_of
from shardloader.execution.generators import call_seeded, generators_kept, holding
from shardloader.execution.held import HeldGenerators, held_by
from shardloader.ordering import derive_seed, kept_apart

# Threads read arrays in place, so a change that is missed touches only the batches that are made
# ahead. For them the smallest arrays are compared in full up to this size, and the rest sampled.
_WHOLE_BYTES = 16 << 20


class UserObjects:
    """Those of a context, the arrays that its source reads, and the weights that chose its rows.
    `ahead` says whether batches are made before they are asked for, and `copied` whether by worker
    processes."""

    def __init__(
        self, context: Any, arrays: list[Any], weights: list[Any], *, ahead: bool, copied: bool
    ) -> None:
        self._weights = [(own, _checksum_of_weights(own)) for own in weights]
        self._context, self._ahead, self._copied = context, ahead, copied
        self._arrays = sorted(arrays, key=lambda array: array.nbytes)
        self._told: list[Any] = []  # the datasets that `begin_epoch` has told an epoch
        for dataset in _with_set_epoch(_datasets_of(context)):
            epochs.note_first_epoch(dataset)
        self._snapshot, self._checksums = self._look()

    def changed(self) -> bool:
        """Whether the workers' copies, or what they have made ahead, are out of date since the
        last call that said so."""
        if any(_checksum_of_weights(own) != before for own, before in self._weights):
            raise ConfigError(
                "the weights of sl.Weighted have changed, and a loader plans all epochs from the "
                "same; make a new loader and call its set_epoch, or give sl.Weighted a copy"
            )
        snapshot, checksums = self._look()
        if not snapshot.differs_from(self._snapshot) and checksums == self._checksums:
            return False
        self._snapshot, self._checksums = snapshot, checksums
        return True

    @property
    def unpicklable(self) -> str | None:
        """What kept the objects from being pickled when they were last found changed."""
        return next((".".join(path) for path in self._snapshot.unpicklable), None)

    def begin_epoch(self, context: Any, seed: int, epoch: int) -> None:
        """In the trainer's process, where the user may have set an epoch too."""
        self._told = list(_with_set_epoch(_datasets_of(context)))
        for dataset in self._told:
            generators_of(context).forget()  # the user's own call may have made new generators
            if (chosen := epochs.users_epoch(dataset)) not in (None, epoch):
                raise ConfigError(
                    f"the {type(dataset).__name__} was set to epoch {chosen}, but this loop reads "
                    f"epoch {epoch}, which the loader tells the dataset and its copies in the "
                    f"workers; call loader.set_epoch({chosen})"
                )
        if self._told:
            tell_datasets(context, seed, epoch)
            self._snapshot, self._checksums = self._look()  # the workers call `set_epoch` too

    def _look(self) -> tuple[Snapshot, list[str]]:
        context, arrays = self._context, self._arrays
        if context.datasets:
            context.datasets.check_lengths()
        totals = accumulate(array.nbytes for array in arrays)
        whole = [self._copied or total <= _WHOLE_BYTES for total in totals]
        roots = _roots_of(context) if self._ahead else {}
        return Snapshot(roots, self._told, self._copied), list(map(checksum_of, arrays, whole))


def generators_of(context: Any) -> HeldGenerators:
    """The random generators that the datasets and functions of `load` hold."""
    return held_by(context, **_roots_of(context))


def tell_datasets(context: Any, seed: int, epoch: int) -> None:
    """What `set_epoch` draws is the same in every worker and on every rank."""
    for dataset in _with_set_epoch(_datasets_of(context)):
        if not epochs.was_told(dataset, epoch):
            rows, own = len(dataset), derive_seed(seed, epoch, "set_epoch")
            (held := generators_of(context)).forget()  # `set_epoch` may make new generators
            with holding(held), generators_kept():
                call_seeded(kept_apart(own), epochs.tell_epoch, dataset, epoch)
            held.forget()
            if len(dataset) != rows:
                raise ConfigError(
                    f"set_epoch({epoch}) has changed the length of the {type(dataset).__name__} "
                    f"from {rows:,} to {len(dataset):,}, and a loader plans all epochs from one "
                    "length; choose the rows in another method, and make a loader for each epoch"
                )


def _checksum_of_weights(weights: Any) -> str:
    return checksum_of(as_array(weights).astype(float, copy=False), whole=True)


def _datasets_of(context: Any) -> Sequence[Any]:
    return context.datasets.datasets if context.datasets else ()


def _roots_of(context: Any) -> dict[str, Any]:
    """Their names here decide the seeds of the generators that they hold."""
    roots = {f"dataset {number}": own for number, own in enumerate(_datasets_of(context))}
    functions = {"transform": context.transform, "batch_transform": context.batch_transform}
    return {**roots, **functions, "collate_fn": context.batch_spec.collate_fn}


def _with_set_epoch(datasets: Iterable[Any]) -> Iterator[Any]:
    for dataset in datasets:
        if callable(getattr(type(dataset), "set_epoch", None)):
            yield dataset
        else:
            yield from _with_set_epoch(epochs.wrapped_datasets(dataset))
