"""`LoaderView`: all that the adapters for training frameworks use of a loader's inside."""

import copy
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

from shardloader.collate.spec import BatchSpec
from shardloader.columns.layout import ROWS
from shardloader.errors import ConfigError
from shardloader.loader.bind import against_collate_fn
from shardloader.loader.dataset_loader import DatasetLoader
from shardloader.outputs.output import Converter
from shardloader.outputs.trees import map_leaves
from shardloader.plan.position import Position
from shardloader.plan.ranks import Ranks, Tail, find_rank
from shardloader.plan.recipes.concat import Concat
from shardloader.plan.recipes.lines import Lines
from shardloader.plan.schedule import EpochSchedule
from shardloader.plan.steps.stages import at_step, check_one_size, step_of


class Step(NamedTuple):
    """A batch of tensors. `size` is above `rows` if `last="pad"` has filled it with empty rows."""

    batch: Any
    rows: int
    size: int
    repeated: bool
    last: bool
    #: With `last="pad"`, the fields that have no place for each row.
    flat: frozenset[str] = frozenset()
    #: Whether a user's code made the batch, so that its keys need not be those of the fields.
    remade: bool = False


class Origin(NamedTuple):
    """Where a loader stood when a trainer began. The trainer counts epochs and batches from there,
    so its epoch 0 is the loader's epoch `shift`."""

    position: Position = Position()
    shift: int = 0

    def start(self, epoch: int) -> Position:
        """Where the trainer's epoch begins."""
        epoch += self.shift
        return self.position if epoch == self.position.epoch else Position(epoch)

    def epoch(self, position: Position) -> int:
        """The trainer's epoch at a position of the loader."""
        return position.epoch - self.shift

    def saved(self) -> list[Any]:
        return [self.shift, self.position.epoch, *map(list, self.position.splits)]

    @classmethod
    def restored(cls, saved: list[Any] | None, resumed: Position) -> "Origin":
        """Checkpoints up to release 0.2.0 have none. Only the counts of its position are saved,
        which is enough unless training is `resumed` right there."""
        shift, epoch, *splits = saved or (0, 0)
        position = Position(epoch, tuple(map(tuple, splits)), history=resumed.history)
        same = (resumed.epoch, resumed.splits) == (epoch, position.splits)
        return cls(resumed if same else position, shift)


_START = Origin()


class LoaderView:
    """It holds no state of its own, so one may be made for each question."""

    def __init__(self, loader: DatasetLoader) -> None:
        self._loader, self._cursor = loader, loader._cursor
        options = self._cursor.spec.options
        self.ranks, self._steps = options.ranks, options.steps
        #: The full form has none.
        self.batch_spec: BatchSpec | None = getattr(self._cursor.spec.context, "batch_spec", None)
        self.has_steps = options.steps is not None
        #: The steps of a loader that is one stream, and has no epochs.
        self.total_steps = options.total_steps

    @property
    def position(self) -> Position:
        return self._cursor.progress().position

    def batches(self) -> tuple[int, int]:
        """The batches of the first epoch over all ranks, and the number of ranks."""
        rank, total = self._cursor.total(0)
        return total, rank.world_size

    def repeats(self) -> bool:
        """Whether any rank repeats a batch in the first epoch."""
        schedule = self._cursor.spec.schedule
        assert isinstance(schedule, EpochSchedule)
        return self._cursor.stream.ask(partial(schedule.repeats, Position()), 0)

    def steps(self, start: Position | None = None, device: Any = None) -> Iterator[Step]:
        """The batches of a loop over the loader, or those from `start` to the end of its epoch.
        They go to `device` unless the loader has its own."""
        stream = self._cursor.stream
        converter = self._cursor.spec.options.converter
        if converter.output in ("numpy", "torch") and converter.device is None:
            converter = _to_torch(converter.pin_memory, device)
        batches = self._loader._iterate(converter, start)
        if self._steps:
            check_one_size(self.position, self._steps)
        form = self.batch_spec
        recipe, fields = (form.recipe, form.fields) if form and not form.collate_fn else (None, {})
        # A batch of `Concat` may lie within one document, so its lines count as its rows.
        lines = recipe.rows if isinstance(recipe, Concat) else 0
        full_size = recipe._full_size() if recipe and not isinstance(recipe, Lines) else 0
        flat = frozenset(name for name, field in fields.items() if field.flat and full_size)
        remade = bool(flat) and self._cursor.spec.context.batch_transform is not None
        for batch in batches:
            run = stream.current.run
            rows = lines or int(run.batch_stats[stream.current.taken - 1, ROWS])
            more = len(stream.current.ready)  # which is far quicker to ask than the epoch
            last = not more and (self._loader.epoch != stream.epoch or stream.finished)
            size, repeated = full_size or rows, run.repeated
            filled = flat and recipe and (size > rows or recipe.last == "pad")
            yield Step(batch, rows, size, repeated, last, flat if filled else frozenset(), remade)

    def origin(self, broadcast: Callable[[Any], Any], epoch: int = 0) -> Origin:
        """For a trainer that is in this `epoch` already. The first rank's position counts, since
        only that rank may have looked at the data, or loaded a state."""
        position = self._step_start(self.next_start())
        if find_rank(self.ranks).world_size > 1:
            position = broadcast(position)
        return Origin(position, max(position.epoch - epoch, 0))

    def next_start(self) -> Position:
        """Go to where the next loop over the loader would begin."""
        try:
            return self._cursor.begin()
        except ConfigError:  # Ranks may not agree after a loop that was left early, but will here.
            return Position(self.position.epoch + 1)

    def length_from(self, start: Position, origin: Origin = _START, world_size: int = 1) -> int:
        """This rank's steps in the trainer's epoch that has `start`, those before it included."""
        if self._steps and self.total_steps:  # steps of an earlier size count as if of this one
            length = self.total_steps * len(self._steps._slots(0, world_size))
        else:
            length = self._loader._ask(lambda: self._cursor.length(start))
        return length - self._before(origin.start(origin.epoch(start)), world_size)

    def steps_left(self, origin: Origin) -> int:
        """Of a loader with a total of steps."""
        assert self._steps and self.total_steps
        if (left := self.total_steps - step_of(origin.position, self._steps)[0]) <= 0:
            raise ConfigError(
                f"the training loader has delivered all of its total={self.total_steps:,} steps; "
                "call seek(0) on it to train on them again"
            )
        return left

    def state_at(self, position: Position | None) -> dict[str, Any]:
        """The state at an earlier position, or with None at the present one. With steps it is at
        the start of one, since no framework saves the gradients of half a step."""
        if self.has_steps:
            position = self._step_start(position or self.position)
        return self._loader._ask(lambda: self._cursor.state_dict(position))

    def _step_start(self, position: Position) -> Position:
        settings = self._steps
        return at_step(position, settings, step_of(position, settings)[0]) if settings else position

    def batches_done(self, position: Position, origin: Origin, world_size: int) -> int:
        """This rank's batches before a position in the trainer's epoch. Steps that another world
        size took count as if this one had."""
        start = origin.start(origin.epoch(position))
        return self._before(position, world_size) - self._before(start, world_size)

    def _before(self, position: Position, world_size: int) -> int:
        if (settings := self._steps) is None:
            return sum(count for _, count in position.splits)
        step, within = step_of(position, settings)
        return step * len(settings._slots(0, world_size)) + within

    def position_of(self, state: Any, allow_changes: bool = False) -> Position:
        """Load a state, and say where it is."""
        self._loader.load_state_dict(state, allow_changes=allow_changes)
        return self.position

    def move_to(self, position: Position) -> None:
        self._cursor.move_to(position)

    def for_evaluation(self, rank: int, world_size: int, tail: Tail) -> DatasetLoader:
        """A copy with this tail, so that the loader itself may be in the middle of training. Ranks
        that are left to be found are the framework's."""
        if self.has_steps:
            raise ConfigError(
                "a loader with steps= is for training: it repeats or drops batches to fill its "
                "steps; evaluate on one without"
            )
        ranks = self.ranks
        if ranks._automatic:
            ranks = Ranks(rank, world_size)
        else:
            _check_world_size(ranks, world_size)
        return self._loader._copy_for(ranks._with(tail=tail, _may_repeat=True))

    def against_collate_fn(self) -> str | None:
        """The setting, if any, that keeps a framework's collator from the rows, and a remedy."""
        if (batch := self.batch_spec) is None:
            return "a batchify_fn; make the collator that function, and leave data_collator out"
        context = self._cursor.spec.context
        if context.batch_transform:
            return "a batch_transform; give it to sl.load as collate_fn, which runs before that"
        if any(getattr(decoder, "on_device", False) for decoder in context.decoders.values()):
            return "on_device=True, whose rows have no pixels; leave that out"
        return against_collate_fn(batch.recipe, batch.causal)

    def collated_by(
        self, function: Any, collator: Any, workers: int, training: bool
    ) -> DatasetLoader:
        """A copy with this `collate_fn`, which is made of `collator`. It is closed with the loader.
        For training it starts where the loader stands. Threads cannot run a user's function, so
        `workers` processes take their place."""
        loader = self._loader
        loader._check_open()
        copies: dict[Any, DatasetLoader] = loader._copies
        key = id(collator), training  # the copy keeps the collator alive
        if key in copies and not training:
            return copies[key]
        spec = copy.copy(self._cursor.spec)
        batch = replace(spec.context.batch_spec, collate_fn=function)
        spec.context = replace(spec.context, batch_spec=batch)
        if spec.options.threads:
            spec.options = replace(spec.options, threads=False, workers=(min(workers, 1), workers))
        if key in copies:
            copies[key].close()
        twin = copies[key] = loader._of(spec)
        if training:
            twin._cursor.move_to(self.next_start())
        return twin

    def set_up_for_training(self, world_size: int) -> None:
        """Where no batch can be divided, training repeats some, as it does under a shuffle."""
        ranks = self.ranks
        if ranks.tail == "split" and world_size > 1 and not ranks._may_repeat:
            self._cursor.use(self._cursor.spec.on_ranks(ranks._with(_may_repeat=True)))
        _check_world_size(ranks, world_size)
        if ranks.tail == "uneven" and world_size > 1:
            raise ConfigError(
                'with tail="uneven" some ranks would wait for a training step that others never '
                'take; use "split", "repeat" or "drop"'
            )

    def check_accumulation(self, world_size: int, name: str, value: int) -> None:
        """The framework's setting of this `name` must make an update of each of the loader's
        steps."""
        if (settings := self._steps) is None:
            return
        check_one_size(self.position, settings)
        if value != (needed := len(settings._slots(0, world_size))):
            raise ConfigError(
                f"a step of {needed * world_size} batches gives each of {world_size} ranks "
                f"{needed}, but {name} is {value}; set it to {needed}, or use "
                f"sl.Steps({value * world_size})"
            )


@cache
def _to_torch(pin_memory: bool, device: Any) -> Converter:
    """The same one for each loop, so that what is prefetched for the next epoch is kept."""
    return Converter("torch", pin_memory, device)


def without_filling(step: Step) -> Step:
    """The step without the empty rows of `last="pad"`."""
    if step.flat and step.remade:
        raise ConfigError(
            'the empty rows of last="pad" cannot be removed from what is made of the flat field '
            f'{min(step.flat)!r}; use last="keep", since a flat field has no fixed shape anyway'
        )

    def cut(value: Any, name: str = "") -> Any:
        if name in step.flat or name in ("cu_seq_lens_q", "cu_seq_lens_k"):
            return value
        if name.endswith("_offsets") and name.removesuffix("_offsets") in step.flat:
            return value[: step.rows + 1]
        if type(value) is dict:
            return {key: cut(part, str(key)) for key, part in value.items()}
        shape = getattr(value, "shape", None)
        if shape is None and type(value) is list and len(value) == step.size:
            return value[: step.rows]
        if shape is None and isinstance(value, list | tuple):
            return map_leaves(cut, value)
        return value[: step.rows] if shape and shape[0] == step.size else value

    batch = step.batch if step.rows == step.size else cut(step.batch)
    return step._replace(batch=batch, size=step.rows, flat=frozenset())


def _check_world_size(ranks: Ranks, world_size: int) -> None:
    if (own := find_rank(ranks).world_size) == world_size:
        return
    text = (
        f"the loader is split among {own} ranks, but the framework expects {world_size} that "
        "read different data; pass ranks=sl.Ranks(rank, world_size) with those"
    )
    if ranks._automatic:
        raise ConfigError(text)
    # Each rank may have been given its own files.
    warnings.warn(f"{text}, unless the data is split already", RuntimeWarning, stacklevel=2)


def require_names(package: Any, owner: Any, names: Iterable[str]) -> None:
    """Refuse a version of a framework that lacks the private names that an adapter uses."""
    if missing := [name for name in names if not hasattr(owner, name)]:
        raise ConfigError(
            f"{package.__name__} {package.__version__} lacks {', '.join(missing)}, which "
            "shardloader's adapter needs; upgrade shardloader, or install a version of "
            f"{package.__name__} that is listed in its docs/frameworks.md"
        )
