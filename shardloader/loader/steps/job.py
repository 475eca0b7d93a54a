"""The job of a loader with steps, and what its checkpoints say of it."""

import copy
from dataclasses import dataclass
from typing import Any, ClassVar

from shardloader.collate.parts import Context
from shardloader.loader.engine.job import Planner
from shardloader.loader.engine.options import Options
from shardloader.loader.engine.workers import Workers
from shardloader.loader.shards.planner import ShardJob, data_fingerprint
from shardloader.loader.steps.mixes import MixJob
from shardloader.loader.steps.planner import StepPlanner
from shardloader.loader.steps.schedule import StepSchedule
from shardloader.plan.position import Position, digest
from shardloader.plan.steps import checkpoint
from shardloader.plan.steps.checkpoint import RunIdentity, SourceIdentity
from shardloader.sources.corpus import Corpus


def shard_job(options: Options, context: Context, corpus: Corpus, *settings: Any) -> ShardJob:
    """The kind of job that these need. The `settings` are those of `ShardJob`."""
    mix, kind = corpus.mix, ShardJob
    if options.steps:
        kind = StepJob
    elif mix and (mix.names or mix.schedules or mix.unit != "rows"):
        kind = MixJob
    return kind(options, context, corpus, *settings)


@dataclass(eq=False)
class StepJob(MixJob):
    schedule_type: ClassVar[Any] = StepSchedule

    def __post_init__(self) -> None:
        super().__post_init__()
        assert self.options.steps
        self._steps = self.options.steps
        self._sources: list[SourceIdentity] = []

    def planner(self, workers: Workers) -> Planner:
        return StepPlanner(self, workers)

    def tiers(self) -> list[tuple[str, str]]:
        (name, text), *others = super().tiers()
        return [(name, f"{text}, {self._steps}"), *others]

    def is_over(self, position: Position) -> bool:
        total = self._steps.total
        return total is not None and checkpoint.step_of(position, self._steps)[0] >= total

    def save(self, position: Position) -> dict[str, Any]:
        return checkpoint.save(position, self._identity())

    def restore(self, state: Any, allow_changes: bool) -> Position:
        return checkpoint.restore(state, self._identity(), allow_changes)

    def _identity(self) -> RunIdentity:
        steps, known = self._steps, self.fingerprint()
        if known.data and not self._sources:
            self._sources = list(map(self._source_identity, range(len(self.names))))
        unused = ("weights", "rows", "tail") if steps.total else ("weights",)
        measures = self.in_tokens or (steps.balance and self.shuffle and self.lengths_vary)
        settings = {name: value for name, value in known.settings.items() if name not in unused}
        settings |= {
            "unit": self.unit,
            "tokens": self.measured if measures else None,
            "batches_per_step": steps.batches_per_step,
            "lanes": steps.lanes,
            "balance": steps.balance,
            "has a total": steps.total is not None,
        }
        settings.setdefault("rows", None)  # a source may later become the first of a mix
        return RunIdentity(steps, settings, self._sources, self.schedules)

    def _source_identity(self, number: int) -> SourceIdentity:
        """From the fingerprint that the source would have alone."""
        corpus, own = self.corpus, self.corpus.sources[number]
        alone = copy.copy(corpus)
        alone.shards, alone.sources = corpus.shards[own.start : own.stop], [range(len(own))]
        alone.choices = [choice] if (choice := corpus.choice(number)) else []
        if corpus.sized_by:
            alone.sizes = corpus.sizes[sum(corpus.rows[: own.start]) :][: sum(alone.rows)]
        data = data_fingerprint(alone)
        checksums = str(data.pop("checksums", ""))
        return SourceIdentity(self.names[number], corpus.pass_rows(number), digest(data), checksums)
