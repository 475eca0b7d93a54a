"""The `Trainer` of transformers, with loaders for datasets."""

import itertools
import json
import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import transformers
from accelerate.utils import broadcast_object_list, gather_object

from shardloader.errors import CheckpointError, ConfigError
from shardloader.huggingface.accelerator import (
    announced,
    check_ranks,
    check_version,
    gather_rows,
    place,
)
from shardloader.huggingface.inputs import ModelInputs
from shardloader.integrations.loader_view import (
    LoaderView,
    Origin,
    Step,
    require_names,
    without_filling,
)
from shardloader.loader.dataset_loader import DatasetLoader
from shardloader.plan.position import Position

_STATE_FILE = "shardloader_state.json"
# The methods of transformers that TrainerMixin needs, and that are private or recent.
_PRIVATE = """
    _get_dataloader _inner_training_loop _init_training_state _run_epoch _save_checkpoint
    _get_output_dir _set_signature_columns_if_needed _get_num_items_in_batch get_resumed_dataloader
    _get_collator_with_removed_columns
"""

if TYPE_CHECKING:
    from transformers import Trainer as _Base
else:
    _Base = object


class _Batches:
    """What the trainer iterates over: one epoch from `start`, as the model takes it."""

    step: Step

    def __init__(self, trainer: Any, loader: DatasetLoader) -> None:
        self.loader, self.origin, self.start, self.rows = loader, Origin(), Position(), 0
        self._accelerator, self._unchecked = trainer.accelerator, trainer._check_packing
        self._inputs = ModelInputs(trainer, LoaderView(loader).batch_spec)
        self._latest: dict[str, Any] = {}

    def __len__(self) -> int:
        return self.length_from(self.start)

    def length_from(self, start: Position) -> int:
        return LoaderView(self.loader).length_from(start, self.origin, place(self._accelerator)[1])

    def done_at(self, position: Position) -> int:
        view = LoaderView(self.loader)
        return view.batches_done(position, self.origin, place(self._accelerator)[1])

    def __iter__(self) -> Iterator[dict[str, Any]]:
        steps = map(without_filling, LoaderView(self.loader).steps(self.start))
        self.rows = 0
        for self.step in announced(self._accelerator, steps):  # noqa: B020
            self.rows += 0 if self.step.repeated else self.step.rows
            self._latest = self._inputs(self.step.batch)
            if self._unchecked:
                self._inputs.check_packing(self.step.batch, self._latest)
                self._unchecked = False
            yield dict(self._latest)  # the trainer may take the labels out

    def weight(self) -> int:
        """How much the latest batch's loss counts in an evaluation."""
        return self._inputs.weight(self._latest, self.step.rows)


class TrainerMixin(_Base):  # type: ignore[misc]
    """Lets a subclass of `transformers.Trainer` take loaders, as `Trainer` does. It goes first.

    Args:
        *args: The arguments of the trainer that it is mixed into.
        allow_changes: As for `Trainer`.
        check_packing: As for `Trainer`.
        **options: The keyword arguments of that trainer.

    Raises:
        ConfigError: It comes after the trainer among a class's bases, or this version of
            transformers lacks something that it needs.

    Example:
        >>> import transformers
        >>> from shardloader.huggingface import TrainerMixin
        >>> class Seq2SeqTrainer(TrainerMixin, transformers.Seq2SeqTrainer): ...
    """

    _batches: _Batches | None = None  # those for training, if they come from a loader
    _evaluating = False  # on a loader
    _checkpoint: str | None = None
    _resumed: Position | None = None
    _before_update: tuple[int, Position] | None = None
    #: The loader of the previous `train`, where that left it, and where it began.
    _previous: tuple[DatasetLoader, Position, Origin] | None = None

    def __init__(
        self, *args: Any, allow_changes: bool = False, check_packing: bool = True, **options: Any
    ) -> None:
        self._allow_changes, self._check_packing = allow_changes, check_packing
        require_names(transformers, transformers.Trainer, _PRIVATE.split())
        super().__init__(*args, **options)
        given = any(own is self.data_collator for own in (*args, *options.values()))
        #: The collator that the base class has made up, whose work a loader does itself.
        self._default_collator = self.data_collator if not given and self._only_pads() else None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        order = cls.__mro__
        if transformers.Trainer in order[: order.index(TrainerMixin)]:
            raise ConfigError(f"TrainerMixin must come first among the bases of {cls.__name__}")

    def _get_dataloader(self, dataset: Any, *args: Any, **options: Any) -> Any:
        if not isinstance(dataset, DatasetLoader):
            return super()._get_dataloader(dataset, *args, **options)
        check_version(self.accelerator)
        check_ranks(self.accelerator, dataset)
        rank, world_size = place(self.accelerator)
        if options.get("is_training"):
            LoaderView(dataset).set_up_for_training(world_size)
            name = "gradient_accumulation_steps"
            LoaderView(dataset).check_accumulation(world_size, name, getattr(self.args, name))
        else:
            dataset = LoaderView(dataset).for_evaluation(rank, world_size, "split")
        return _Batches(self, self._with_collator(dataset, bool(options.get("is_training"))))

    def _only_pads(self) -> bool:
        stacks = self.data_collator is transformers.default_data_collator
        kinds = transformers.DataCollatorWithPadding, transformers.DefaultDataCollator
        return stacks or type(self.data_collator) in kinds

    def _with_collator(self, loader: DatasetLoader, training: bool) -> DatasetLoader:
        """The loader, or a copy whose `collate_fn` is the `data_collator`."""
        view, collator = LoaderView(loader), self.data_collator
        spec = view.batch_spec
        if collator is self._default_collator or (spec and spec.collate_fn):
            return loader
        obstacle = view.against_collate_fn()
        if self._only_pads():
            padded = spec and any(own._needs_ragged for own in spec.fields.values())
            if obstacle or padded or not isinstance(collator, transformers.DataCollatorWithPadding):
                return loader
        if obstacle:
            raise ConfigError(
                f"data_collator cannot be applied to a loader with {obstacle}. To do without it, "
                "set trainer.data_collator = transformers.default_data_collator; another dataset "
                "can have it as sl.load(dataset, ..., collate_fn=collator)"
            )
        function = self._get_collator_with_removed_columns(collator)
        return view.collated_by(function, collator, self.args.dataloader_num_workers, training)

    def num_examples(self, dataloader: Any) -> int:
        if isinstance(dataloader, _Batches):
            with suppress(KeyError):  # the full form does not count its rows
                return int(dataloader.loader.state_dict()["data"]["rows"])
        return int(super().num_examples(dataloader))

    # Training

    def _inner_training_loop(self, batch_size: int | None = None, **options: Any) -> Any:
        self._checkpoint = options.get("resume_from_checkpoint")
        self._batches = self._resumed = self._before_update = None
        try:
            return super()._inner_training_loop(batch_size, **options)
        finally:
            if (batches := self._batches) is not None:
                self._previous = batches.loader, LoaderView(batches.loader).position, batches.origin

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        """Count every epoch's updates, where the base class multiplies the first's."""
        values = super().set_initial_training_values(args, dataloader)
        if not isinstance(dataloader, _Batches):
            return values
        self._batches = dataloader
        origin, self._resumed, total = self._read_checkpoint(dataloader.loader)
        resumed = None if args.ignore_data_skip else self._resumed
        dataloader.origin, dataloader.start = origin, (start := resumed or origin.start(0))
        if not transformers.trainer_utils.has_length(dataloader):
            return values
        if (view := LoaderView(dataloader.loader)).total_steps is not None:
            if args.max_steps > (steps := view.steps_left(origin)):
                raise ConfigError(
                    f"max_steps is {args.max_steps:,}, but train_dataset has {steps:,} of its "
                    f"total={view.total_steps:,} steps left; leave max_steps out, or raise "
                    "the total"
                )
            return 1, *values[1:-1], steps if args.max_steps < 0 else args.max_steps
        group = args.gradient_accumulation_steps
        total -= dataloader.done_at(start) // group
        for epoch in itertools.count(origin.epoch(start)):
            share = min(args.num_train_epochs - epoch, 1) if args.max_steps < 0 else 1
            if share <= 0 or 0 <= args.max_steps <= total:
                break
            if not (length := dataloader.length_from(self._start_of(epoch))):
                raise ConfigError(f"epoch {epoch} of train_dataset has no batches")
            total += math.ceil(share * math.ceil(length / group))
        return epoch, *values[1:-1], total if args.max_steps < 0 else args.max_steps

    def _read_checkpoint(self, loader: DatasetLoader) -> tuple[Origin, Position | None, int]:
        """Where training began, where it goes on if it is resumed, and the updates before that."""
        folder, view = Path(self._checkpoint or ""), LoaderView(loader)
        if not self._checkpoint or not (folder / "trainer_state.json").exists():
            # Another `train` starts over, as for each trial of a search.
            if (before := self._previous) and before[:2] == (loader, view.position):
                view.move_to(before[2].position)
            return view.origin(lambda position: broadcast_object_list([position])[0]), None, 0
        if not (folder / _STATE_FILE).exists():
            if self.args.ignore_data_skip:
                return Origin(), None, 0
            raise CheckpointError(
                f"{folder} has no {_STATE_FILE}, so it was not trained from a loader; set "
                "ignore_data_skip=True to go on from the start of an epoch"
            )
        saved = json.loads((folder / _STATE_FILE).read_text())
        if self.args.ignore_data_skip:
            shift = Origin.restored(saved.get("origin"), Position()).shift
            return Origin(Position(shift), shift), Position(saved["loader"]["epoch"]), 0
        resumed = view.position_of(saved["loader"], self._allow_changes)
        return Origin.restored(saved.get("origin"), resumed), resumed, saved["global_step"]

    def _init_training_state(self, *args: Any, **options: Any) -> Any:
        found = super()._init_training_state(*args, **options)
        if (batches := self._batches) is None or self._resumed is None:
            return found
        return batches.origin.epoch(self._resumed), batches.done_at(self._resumed)

    def _start_of(self, epoch: int) -> Position:
        assert self._batches is not None
        origin, resumed = self._batches.origin, self._resumed
        return resumed if resumed and origin.epoch(resumed) == epoch else origin.start(epoch)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if self._batches is not None:
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def _run_epoch(self, **options: Any) -> Any:
        if (batches := self._batches) is not None:
            batches.start, batches.rows = self._start_of(options["epoch"]), 0
            with suppress(TypeError):  # it has no length
                updates = math.ceil(len(batches) / self.args.gradient_accumulation_steps)
                options.update(steps_in_epoch=len(batches), num_update_steps_per_epoch=updates)
        return super()._run_epoch(**options)

    def get_batch_samples(self, epoch_iterator: Any, *args: Any, **options: Any) -> Any:
        if (batches := self._batches) is not None:
            position = LoaderView(batches.loader).position if batches.rows else batches.start
            self._before_update = self.state.global_step, position
        return super().get_batch_samples(epoch_iterator, *args, **options)

    def _save_checkpoint(self, model: Any, trial: Any, **options: Any) -> None:
        if self._batches is not None and self.args.should_save:
            step = self.state.global_step
            # A signal can ask for a checkpoint between fetching batches and updating with them.
            fetched_at, position = self._before_update or (None, None)
            state = LoaderView(self._batches.loader).state_at(
                position if fetched_at == step else None
            )
            # It is written first, since the folder is then pushed and rotated.
            folder = Path(self._get_output_dir(trial), f"checkpoint-{step}")
            folder.mkdir(parents=True, exist_ok=True)
            saved = {"global_step": step, "loader": state, "origin": self._batches.origin.saved()}
            (folder / _STATE_FILE).write_text(json.dumps(saved))
        super()._save_checkpoint(model, trial, **options)

    # Evaluation

    def _get_num_items_in_batch(self, *args: Any, **options: Any) -> Any:
        """Without a count, a model gives its own mean. The base class's is too high for some."""
        if self._evaluating and self.compute_loss_func is None:
            return None
        return super()._get_num_items_in_batch(*args, **options)

    def evaluation_loop(self, dataloader: Any, *args: Any, **options: Any) -> Any:
        if not isinstance(dataloader, _Batches):
            return super().evaluation_loop(dataloader, *args, **options)
        predict, loss_is_next, total, count = self.prediction_step, False, 0.0, 0

        def prediction_step(*args: Any, **options: Any) -> Any:
            nonlocal loss_is_next
            result = predict(*args, **options)
            loss_is_next = result[0] is not None
            return result

        def gather(data: Any) -> Any:
            nonlocal loss_is_next, total, count
            if loss_is_next:  # repeated eval_batch_size times, whatever the batch's rows
                step, loss, weight = dataloader.step, data.mean(), dataloader.weight()
                if weight and not step.repeated:  # the loss of a batch with no label is NaN
                    total, count = total + float(loss) * weight, count + weight
                data, loss_is_next = loss.repeat(step.rows if weight else 0), False
            return gather_rows(self.accelerator, dataloader.step, data)

        # A batch's loss must be its own, and not divided by the tokens of all ranks.
        averaged, gatherer = self.args.average_tokens_across_devices, self.gather_function
        self.args.average_tokens_across_devices, self._evaluating = False, True
        patched = "prediction_step" in self.__dict__
        self.__dict__.update(prediction_step=prediction_step, gather_function=gather)
        try:
            output = super().evaluation_loop(dataloader, *args, **options)
        finally:
            self.args.average_tokens_across_devices, self._evaluating = averaged, False
            self.__dict__.update(prediction_step=predict, gather_function=gatherer)
            if not patched:
                del self.prediction_step
        rows, total, count = map(
            sum, zip(*gather_object([(dataloader.rows, total, count)]), strict=True)
        )
        prefix = options.get("metric_key_prefix", args[3] if len(args) > 3 else "eval")
        if count:
            output.metrics[f"{prefix}_loss"] = total / count
        alike = self.accelerator.num_processes // place(self.accelerator)[1]
        return output._replace(num_samples=rows // alike)


class Trainer(TrainerMixin, transformers.Trainer):  # type: ignore[misc]
    """`transformers.Trainer`, whose datasets may also be loaders.

    A loader makes its own batches, so the batch sizes in `args` do not apply to it, and a
    `data_collator` serves as its `collate_fn`. Training starts where the loader stands, every epoch
    is trained whole, `resume_from_checkpoint` goes on at the next batch, and evaluation counts each
    row once, with the loss weighted by the labels that count.

    Args:
        *args: The arguments of `transformers.Trainer`.
        allow_changes: Whether a resume accepts what the loader's `load_state_dict` does with this
            flag, such as a changed mix.
        check_packing: Whether to test, before the first packed batch, that the model keeps the
            documents of a line apart.
        **options: The keyword arguments of `transformers.Trainer`. `train_dataset` and
            `eval_dataset` may be loaders.

    Raises:
        ConfigError: If `gradient_accumulation_steps` does not match the loader's `steps`, the
            model does not keep packed documents apart, or `data_collator` cannot be applied.
        CheckpointError: If the checkpoint to resume from is not of this loader.

    Example:
        >>> from transformers import TrainingArguments
        >>> from shardloader.huggingface import Trainer
        >>> fields = {"input_ids": sl.Field("ids", mask="attention_mask"), "labels": "label"}
        >>> train = sl.load("train", sl.Buckets(32), fields=fields, shuffle=True)
        >>> result = Trainer(model, TrainingArguments("out"), train_dataset=train).train()
    """
