"""The settings that both kinds of loader have."""

from dataclasses import dataclass
from typing import Literal

from shardloader.arguments import is_finite, whole_number
from shardloader.errors import ConfigError
from shardloader.memory.host import available_cores, local_ranks
from shardloader.ordering import resolve_seed
from shardloader.outputs.output import Converter
from shardloader.plan.ranks import Ranks
from shardloader.plan.recipes.base import one_of
from shardloader.plan.steps.settings import Steps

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
    def fitted_workers(self) -> tuple[int, int]:
        """A loader may have been made before the launch of the ranks that share its cores."""
        if not (self.auto_workers and local_ranks() > 1):
            return self.workers
        (dataset, batch), cores = self.workers, available_cores()
        return min(dataset, cores), min(batch, cores)

    @property
    def executor(self) -> Literal["inline", "threads", "processes"]:
        return "inline" if not any(self.workers) else "threads" if self.threads else "processes"
