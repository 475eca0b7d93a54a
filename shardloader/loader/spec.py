"""The settings that both kinds of loader have, and what the stream asks of them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

from shardloader.arguments import copy_with, is_finite, whole_number
from shardloader.errors import ConfigError
from shardloader.memory.host import available_cores, local_ranks
from shardloader.ordering import resolve_seed
from shardloader.outputs.output import Converter
from shardloader.plan.position import UNKNOWN, Fingerprint, Position, Rules
from shardloader.plan.ranks import RankInfo, Ranks
from shardloader.plan.recipes.base import one_of
from shardloader.plan.schedule import LoaderSchedule
from shardloader.plan.steps.settings import Steps

if TYPE_CHECKING:
    from shardloader.collate.user_objects import UserObjects

OnError = Literal["raise", "skip"]


@dataclass(frozen=True, kw_only=True)
class Options:
    """`workers` is (dataset workers, batch workers), which are processes unless `threads` is set.
    Without `batch_prefetch`, each batch worker is kept two runs ahead."""

    seed: int
    ranks: Ranks
    converter: Converter
    on_error: OnError
    timeout: float | None
    workers: tuple[int, int]
    dataset_prefetch: int
    batch_prefetch: int | None
    memory_budget: int | None
    threads: bool = False
    #: Whether `load` chose the numbers of workers from the cores that it saw.
    auto_workers: bool = False
    steps: Steps | None = None

    def __post_init__(self) -> None:
        if self.seed is None:
            raise ConfigError("seed must be an integer: all ranks and restarts need the same one")
        object.__setattr__(self, "seed", resolve_seed(self.seed))
        one_of(self.on_error, "on_error", ("raise", "skip"))
        timeout = self.timeout
        if timeout is not None and not (is_finite(timeout) and timeout > 0):
            raise ConfigError(f"timeout must be a number of seconds above 0, or None: {timeout!r}")
        whole_number(self.dataset_prefetch, "dataset_prefetch", 0)
        if self.batch_prefetch is not None:
            whole_number(self.batch_prefetch, "batch_prefetch", 0)
        if self.memory_budget is not None:
            whole_number(self.memory_budget, "memory_budget")
        if self.steps is not None:
            self._check_steps(self.steps)

    def _check_steps(self, steps: object) -> None:
        if not isinstance(steps, Steps):
            raise ConfigError(f"steps must be sl.Steps(batches_per_step, ...), not {steps!r:.80}")
        if self.ranks.tail == "uneven":
            raise ConfigError(
                'with steps every rank has its part of each one, so tail="uneven" cannot work; '
                'use "repeat" or "drop"'
            )
        steps._slots(0, self.ranks.world_size or 1)

    @property
    def total_steps(self) -> int | None:
        """Set if the loader is one stream of steps, and has no epochs."""
        return self.steps.total if self.steps else None

    @property
    def fitted_workers(self) -> tuple[int, int]:
        """A loader may have been made before the launch of the ranks that share its cores."""
        if not (self.auto_workers and local_ranks() > 1):
            return self.workers
        (dataset, batch), cores = self.workers, available_cores()
        return min(dataset, cores), min(batch, cores)

    @property
    def executor(self) -> Literal["inline", "threads", "processes"]:
        return "inline" if not any(self.workers) else "threads" if self.threads else "processes"


class LoaderSpec(ABC):
    """A loader's settings, and what it has learned of its files. It holds no thread or process."""

    options: Options
    schedule: LoaderSchedule
    #: What every worker is given, once.
    context: Any
    #: Whether the order may differ from epoch to epoch.
    shuffle: bool
    #: The part of the data that the loader's own arguments choose, and the number of parts.
    division = 0, 1

    @property
    def calls_user(self) -> bool:
        """Whether making a batch may call a function of the user's."""
        return bool(self.context.calls_user)

    @property
    @abstractmethod
    def seeds_inline(self) -> bool:
        """Whether it sets the global generators on the thread that asks for a batch."""

    @abstractmethod
    def fingerprint(self) -> Fingerprint:
        """As far as it is known. It needs no worker or lock, so it is safe at any moment."""

    def rules(self) -> Rules | None:
        """None until they are known."""
        return Rules(apart=bool(self.context.apart))

    def saved_order(self) -> bool | str:
        """The `rules`, as states hold them."""
        return rules.saved if (rules := self.rules()) else UNKNOWN

    def in_order(self, saved: object) -> "LoaderSpec":
        """A spec that follows the rules which a state has saved, or this one if it saved none."""
        return self.following(rules) if (rules := Rules.of(saved)) else self

    def following(self, rules: Rules) -> "LoaderSpec":
        if rules.apart == self.context.apart:
            return self
        return copy_with(self, context=replace(self.context, apart=rules.apart))

    def unread(self) -> list[str] | None:
        """The skipped shards whose row lengths could not be read. That changes which batches the
        other rows form, so a lone rank saves the list. None if no skip can have that effect."""
        return None

    def check_unread(
        self, then: list[str] | None, position: Position, rank: RankInfo, reader: Any
    ) -> None:
        """Refuse a position whose batches were planned with other lengths than can be read now."""
        return

    def on_ranks(self, ranks: Ranks) -> "LoaderSpec":
        if ranks is self.options.ranks:
            return self
        return copy_with(self, options=replace(self.options, ranks=ranks))

    def at(self, position: Position) -> "LoaderSpec":
        """The spec to go on with from a position. A run that began with another recipe gets a copy,
        which cuts its pieces for that one."""
        return self

    def with_tail(self, saved: object) -> "LoaderSpec":
        """These settings with the tail of a checkpoint, if they can have it."""
        return self.on_ranks(self.options.ranks._resumed(saved))

    def user_objects(self) -> "UserObjects | None":
        """A watch over what the user may change between loops, if there is anything."""
        return None

    def left_out(self) -> dict[str, Any]:
        """The counts in `LoaderStats` of what the source holds and makes no row of."""
        return {}

    def source_rows(self) -> dict[str, int]:
        """The rows of each source of a named mix, as far as they are known."""
        return {}

    @abstractmethod
    def tiers(self) -> list[tuple[str, str]]:
        """The name and a description of each step, for graphs."""
