"""Loaders in Lightning: whole epochs, exact evaluation, and resuming at the next batch."""

import math
from collections.abc import Iterator
from typing import Any

import lightning
from lightning.pytorch.strategies import DDPStrategy

from shardloader.errors import ConfigError
from shardloader.integrations.loader_view import LoaderView, Origin, require_names, without_filling
from shardloader.loader.dataset_loader import DatasetLoader
from shardloader.plan.position import Position

__all__ = ["DataModule"]


class DataModule(lightning.LightningDataModule):  # type: ignore[misc]
    """Gives loaders to a Lightning `Trainer`.

    Every epoch is trained whole and validated, though epochs differ in length, and `ckpt_path`
    resumes at the next batch. Without that, training starts where the loader stands. Evaluation
    counts each row once over all ranks. NumPy batches become tensors.

    Args:
        train: The loader for `fit`.
        val: A loader, or a list or dict of them, for `fit` and `validate`.
        test: The same, for `test`.
        predict: The same, for `predict`.
        allow_changes: Whether `ckpt_path` accepts what the loader's `load_state_dict` does with
            this flag, such as a changed mix.

    Raises:
        ConfigError: On every rank, if an evaluation loader has too few rows for each rank to take
            the steps that it must, or `accumulate_grad_batches` does not match the training
            loader's `steps`.

    Example:
        >>> import lightning
        >>> from shardloader.lightning import DataModule
        >>> data = DataModule(sl.load("train", 64, shuffle=True), sl.load("val", 64))
        >>> lightning.Trainer(max_epochs=3).fit(model, data)
    """

    def __init__(
        self,
        train: DatasetLoader | None = None,
        val: Any = None,
        test: Any = None,
        predict: Any = None,
        *,
        allow_changes: bool = False,
    ) -> None:
        super().__init__()
        if train is not None and not isinstance(train, DatasetLoader):
            raise ConfigError(f"train must be one loader, from sl.load, not {train!r:.80}")
        self.train, self.val, self.test, self.predict = train, val, test, predict
        self._allow_changes = allow_changes
        self._training: _Training | None = None

    def setup(self, stage: str) -> None:
        self.__dict__.pop("val_dataloader", None)
        inherited = type(self).val_dataloader is DataModule.val_dataloader
        if stage == "fit" and self.val is None and inherited:
            self.__dict__["val_dataloader"] = None  # so that Lightning skips validation
        callbacks = self.trainer.callbacks if self.trainer else []
        callbacks[:] = [callback for callback in callbacks if not isinstance(callback, _Hooks)]
        if self.trainer and stage == "fit" and self.train is not None:
            _check_version(self.trainer)
            LoaderView(self.train).set_up_for_training(_place(self.trainer)[1])
            _fit_to_steps(self.train, self.trainer)
            self._training = _Training(self.train, self.trainer, self._allow_changes)
            callbacks.insert(0, _Hooks(self._training))
            self.trainer.reload_dataloaders_every_n_epochs = 1  # or len() is read only once

    def train_dataloader(self) -> Any:
        loader = self._given("train")
        if self.trainer is None or self.trainer.state.fn != "fit":
            return loader
        if self._training is None:
            raise ConfigError(f"{type(self).__name__}.setup must call super().setup(stage)")
        return self._training

    def val_dataloader(self) -> Any:
        return self._evaluation(self._given("val"))

    def test_dataloader(self) -> Any:
        return self._evaluation(self._given("test"))

    def predict_dataloader(self) -> Any:
        return self._evaluation(self._given("predict"))

    def state_dict(self) -> dict[str, Any]:
        if (training := self._training) is None:
            return {}
        return {"train": training.state_dict(), "origin": training.origin.saved()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._training is not None:
            self._training.saved = state_dict

    def _given(self, name: str) -> Any:
        if (loaders := getattr(self, name)) is None:
            raise ConfigError(f"the DataModule has no {name} loader; pass {name}=sl.load(...)")
        return loaders

    def _evaluation(self, loaders: Any) -> Any:
        if isinstance(loaders, dict):
            return {name: self._evaluation(loader) for name, loader in loaders.items()}
        if isinstance(loaders, list | tuple):
            return [self._evaluation(loader) for loader in loaders]
        if isinstance(loaders, DatasetLoader) and self.trainer:
            return _Evaluation(_without_repeats(LoaderView(loaders), self.trainer))
        return loaders


def _without_repeats(view: LoaderView, trainer: Any) -> DatasetLoader:
    """A model cannot be told to ignore a repeated batch. So where none can be divided, some ranks
    take a step fewer, unless the others would wait for them."""
    divided = view.for_evaluation(*_place(trainer), "split")
    if not LoaderView(divided).repeats():
        return divided
    (total, world_size), strategy = LoaderView(divided).batches(), trainer.strategy
    cause = f"an evaluation loader has {total:,} batches for {world_size} ranks"
    if total < world_size:
        raise ConfigError(f"{cause}, and too few rows to give each one; evaluate on fewer ranks")
    if isinstance(strategy, DDPStrategy) and not getattr(strategy, "zero_stage_3", False):
        return view.for_evaluation(*_place(trainer), "uneven")
    if view.ranks.tail != "drop":
        raise ConfigError(
            f"{cause}, which all need the same number for a sharded model, and they cannot be "
            'divided; use batches of more rows, or leave some out with ranks=sl.Ranks(tail="drop")'
        )
    return view.for_evaluation(*_place(trainer), "drop")


class _Evaluation:
    """Always the first epoch, so that every evaluation has the same batches."""

    def __init__(self, loader: DatasetLoader) -> None:
        self._loader = loader

    def __len__(self) -> int:
        return LoaderView(self._loader).length_from(Position())

    def __iter__(self) -> Iterator[Any]:
        for step in LoaderView(self._loader).steps(Position()):
            yield without_filling(step).batch


class _Training:
    """The epoch that the trainer is in. Lightning asks for its length and opens it at several
    moments, some before a checkpoint is restored, so neither changes where a pass begins."""

    def __init__(self, loader: DatasetLoader, trainer: Any, allow_changes: bool) -> None:
        self.loader, self.trainer, self._allow_changes = loader, trainer, allow_changes
        self.origin = LoaderView(loader).origin(trainer.strategy.broadcast, trainer.current_epoch)
        self.saved: dict[str, Any] = {}
        self.fitting = False
        self._resumed: tuple[Position, int] | None = None  # and the steps before it
        self._latest: tuple[Position, int] | None = None  # the same, before the latest batch

    def __len__(self) -> int:
        if self.fitting or self.trainer.max_epochs < 1:
            return self._length(self._start()[0])
        # This early, it is for `estimated_stepping_batches`, which multiplies it by the epochs.
        # A schedule must not run out, nor change with a resume, so this is the mean, rounded up.
        epochs, group = self.trainer.max_epochs, self.trainer.accumulate_grad_batches
        lengths = [self._length(self.origin.start(epoch)) for epoch in range(epochs)]
        updates = math.ceil(sum(math.ceil(length / group) for length in lengths) / epochs)
        return int(min(updates * group, max(lengths)))

    def __iter__(self) -> Iterator[Any]:
        _check_accumulation(self.loader, self.trainer)  # a callback may have changed it
        position, done = self._start()
        for number, step in enumerate(LoaderView(self.loader).steps(position), done):
            self._latest, position = (position, number), LoaderView(self.loader).position
            yield step.batch

    def _length(self, start: Position) -> int:
        return LoaderView(self.loader).length_from(start, self.origin, _place(self.trainer)[1])

    def _start(self) -> tuple[Position, int]:
        if self._resumed and self.origin.epoch(self._resumed[0]) == self.trainer.current_epoch:
            return self._resumed
        return self.origin.start(self.trainer.current_epoch), 0

    def state_dict(self) -> dict[str, Any]:
        """A batch that was fetched and not trained on, as when a signal comes, is still to come."""
        position, number = self._latest or (None, None)
        return LoaderView(self.loader).state_at(position if number == _done(self.trainer) else None)

    def load_state_dict(self, state: Any) -> None:
        """Lightning calls this too late, or not at all. `resume` has been called by then."""

    def resume(self, loop: dict[str, Any]) -> None:
        if state := self.saved.get("train") or _state_of_bare_loader(loop):
            view = LoaderView(self.loader)
            position = view.position_of(state, self._allow_changes)
            self.origin = origin = Origin.restored(self.saved.get("origin"), position)
            done = view.batches_done(position, origin, _place(self.trainer)[1])
            if view.has_steps:
                _recount(loop, done, view.total_steps is not None)
            self._resumed = position, _align(loop, origin.epoch(position), done > 0)
            if not self._resumed[1]:
                self._resumed = None


class _Hooks(lightning.Callback):  # type: ignore[misc]
    def __init__(self, training: _Training) -> None:
        self._training = training

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if self._in_use(trainer) and "loops" in checkpoint:
            self._training.resume(checkpoint["loops"]["fit_loop"])

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        if self._in_use(trainer):
            self._training.fitting, view = True, LoaderView(self._training.loader)
            if view.total_steps and not trainer.current_epoch:
                view.steps_left(self._training.origin)
            _forget_length(trainer)

    def _in_use(self, trainer: Any) -> bool:
        """The trainer may have gone on to other data."""
        own = getattr(trainer.datamodule, "_training", None) is self._training
        return own and trainer.state.fn == "fit"


def _place(trainer: Any) -> tuple[int, int]:
    """The rank and world size among the processes that read different data."""
    place = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
    return place["rank"], place["num_replicas"]


def _check_accumulation(loader: DatasetLoader, trainer: Any) -> None:
    if trainer.lightning_module.automatic_optimization:
        name = "accumulate_grad_batches"
        LoaderView(loader).check_accumulation(_place(trainer)[1], name, getattr(trainer, name))


def _fit_to_steps(loader: DatasetLoader, trainer: Any) -> None:
    """A stream with a total of steps is Lightning's only epoch."""
    _check_accumulation(loader, trainer)
    if LoaderView(loader).total_steps is None:
        return
    limited = isinstance(trainer.limit_train_batches, int) or trainer.limit_train_batches < 1
    if limited and (trainer.max_epochs or 1) > 1:
        raise ConfigError(
            "a loader with sl.Steps(..., total=...) is one epoch, which limit_train_batches would "
            "end early; to validate on the way, use val_check_interval"
        )
    trainer.fit_loop.max_epochs = 1 if trainer.max_epochs != 0 else 0


# All that is private to Lightning is below.


def _check_version(trainer: Any) -> None:
    loop = trainer.fit_loop
    require_names(lightning, loop, ["_last_train_dl_reload_epoch", "epoch_progress", "epoch_loop"])
    require_names(lightning, loop.epoch_loop, ["batch_progress"])


def _forget_length(trainer: Any) -> None:
    trainer.fit_loop._last_train_dl_reload_epoch = -math.inf


def _done(trainer: Any) -> int:
    return int(trainer.fit_loop.epoch_loop.batch_progress.current.processed)


def _state_of_bare_loader(loop: dict[str, Any]) -> Any:
    return next(iter(loop["state_dict"].get("combined_loader", ())), None)


def _recount(loop: dict[str, Any], done: int, one_epoch: bool) -> None:
    """With steps, `done` batches of the epoch are behind this rank, whatever world size took them.
    A stream of `one_epoch` may go on after its last batch, with a greater total."""
    batches = loop["epoch_loop.batch_progress"]
    batches["is_last_batch"] &= not (one_epoch or done)
    if done:
        shift = done - batches["current"]["processed"]
        for counts in batches["current"], batches["total"]:
            counts.update({name: count + shift for name, count in counts.items()})


def _align(loop: dict[str, Any], epoch: int, within: bool) -> int:
    """Set a checkpoint's counters to the loader's place, which is `within` an epoch or at its
    start, and return the steps done in that epoch.

    Left alone, Lightning compares the count of a finished epoch with the next one's length, and
    takes an epoch that `max_steps` interrupted for a finished one.
    """
    epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
    now = batches["current"]
    over = batches["is_last_batch"] and now["processed"] == now["ready"]
    if over:
        loop["epoch_loop.state_dict"]["_batches_that_stepped"] += now["ready"] - now["completed"]
        begun = ended = epochs["current"]["started"]
        batches["total"]["completed"] = batches["total"]["processed"]
        now.update(dict.fromkeys(now, 0))
    elif within:
        begun, ended = epoch + 1, epoch
    else:
        begun = ended = epoch
        now.update(dict.fromkeys(now, 0))
    batches["is_last_batch"] = False
    for counts in epochs.values():
        counts.update(ready=begun, started=begun, processed=ended, completed=ended)
    return int(now["processed"])
