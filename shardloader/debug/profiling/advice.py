"""What to change, worked out from a report's figures."""

import math
from collections.abc import Iterator, Sequence

from shardloader.debug.profiling.probe import Pool, Setup
from shardloader.debug.profiling.report import NOTICEABLE, Report, Stage
from shardloader.debug.profiling.text import duration
from shardloader.debug.profiling.tiers import TierMeter
from shardloader.pipes.pipe import Pipe, function_name
from shardloader.pipes.stages.mapper import Mapper
from shardloader.pipes.stages.sources import indexed
from shardloader.pipes.stages.sources.chunked import Chunks
from shardloader.wording import counted

_BUSY = 0.6  # workers that are idle for longer are not what is lacking
_MUCH_PADDING = _MUCH_STARTUP = 0.3
# Sending an element to a process and back costs about this long.
_WORTH_SENDING = 5e-5


def advise(report: Report, loaders: Sequence[TierMeter], cores: int) -> list[str]:
    """The first sentence is about the bottleneck."""
    if (bottleneck := report.bottleneck) is None:
        cause = "Iterate over the profile, in place of what it wraps"
        return [f"Nothing was recorded. {cause if report.live else 'The pass is empty'}."]
    adviser = _Adviser(report, loaders, cores)
    ranked = sorted(report.stages, key=lambda stage: -stage.delay_seconds)
    costly = [s for s in ranked if s is bottleneck or report.cost(s) >= 2 * NOTICEABLE][:3]
    advice = [adviser.on_loop()] if bottleneck is report.loop else []
    return [*advice, *map(adviser.on_stage, costly), *adviser.asides()]


class _Adviser:
    def __init__(self, report: Report, loaders: Sequence[TierMeter], cores: int) -> None:
        self._report, self._cores = report, cores
        self._nodes = {node.name: node for node in report.graph.nodes}
        self._setups = {loader.name: loader.setup for loader in loaders}

    def on_loop(self) -> str:
        report = self._report
        waiting = report.share(report.waiting_seconds)
        return (
            f"The training loop takes {report.cost(report.loop):.0%} of the time, so faster "
            f"loading would save {waiting:.0%} at most; speed up the training step."
        )

    def on_stage(self, stage: Stage) -> str:
        node = self._nodes[stage.name]
        loader, _, tier = stage.name.partition("/")
        if setup := self._setups.get(loader):
            pools = [pool for pool in setup.pools if tier in pool.tiers]
            if pools:
                return self._on_tier(stage, setup, pools[0], tier)
            doing = "Converting and pinning" if tier else "Handing over batches"
            return f"{doing} {self._takes(stage)}; {setup.lighter(tier)}."
        if stage.workers:
            return self._on_workers(stage, node.pipe)
        return f"`{_doing(stage, node.pipe)}` {self._takes(stage)}; {self._move(stage, node.pipe)}"

    def asides(self) -> Iterator[str]:
        report = self._report
        if report.padding_share >= _MUCH_PADDING:
            remedy = next(iter(self._setups.values())).less_padding()
            yield f"{report.padding_share:.0%} of the padded fields is padding; {remedy}."
        if report.restarts:
            yield (
                f"Workers died {counted(report.restarts, 'time')} and their tasks were run again; "
                "look for a crash or a lack of memory."
            )
        if report.startup_seconds >= _MUCH_STARTUP * report.seconds:
            yield (
                f"Starting up took {duration(report.startup_seconds)} of "
                f"{duration(report.seconds)} and is left out of the shares; a longer run would "
                "give surer figures."
            )

    def _on_tier(self, stage: Stage, setup: Setup, pool: Pool, tier: str) -> str:
        function = max(stage.functions, key=stage.functions.__getitem__, default=None)
        inside = stage.functions[function] if function else 0.0
        if not function or inside < stage.own_seconds / 2:
            function, inside = tier, stage.own_seconds
        if pool.workers:
            busy = stage.busy * inside / stage.own_seconds if stage.own_seconds else 0.0
            kind = "threads" if pool.threads else "workers"
            finding = f"{pool.name.capitalize()} {kind} are {busy:.0%} busy in `{function}`"
            if stage.busy < _BUSY:
                waits = f"yet the loop waits {self._report.cost(stage):.0%} of the time for them"
                return f"{finding}, {waits}; {setup.steadier(tier)}."
            if pool.threads:  # a number of workers would mean processes, which are slower
                return f"{finding}; {setup.lighter(tier)}."
        else:
            finding = f"`{function}` {self._takes(stage)}"
        more = setup.with_workers(pool.name, self._enough(stage))
        return f"{finding}; add workers: `{more}`.{self._otherwise(stage, setup.lighter(tier))}"

    def _on_workers(self, stage: Stage, pipe: Pipe) -> str:
        threads = getattr(getattr(pipe, "how", None), "in_threads", False)
        kind = "threads" if threads else "workers"
        finding = f"The {kind} of {stage.name} are {stage.busy:.0%} busy in `{_doing(stage, pipe)}`"
        if stage.busy < _BUSY:
            finding += (
                f", yet the stage holds the loop up {self._report.cost(stage):.0%} of the time"
            )
            if isinstance(pipe, Chunks):
                return f"{finding}; raise `cache_size`, so that more chunks are read at once."
            return (
                f"{finding}; passing elements costs more than the work, so batch them first "
                "or use `workers=0`."
            )
        more = f"{'preloaders' if isinstance(pipe, Chunks) else 'workers'}={self._enough(stage)}"
        if threads:
            caveat = " If it runs Python code, which holds the GIL, use `threads=False`."
        else:
            caveat = self._otherwise(stage, "make it cheaper")
        return f"{finding}; add {kind}: `{more}`.{caveat}"

    def _move(self, stage: Stage, pipe: Pipe) -> str:
        """How to take a stage's work out of the loop's way."""
        report, count = self._report, self._enough(stage)
        caveat = self._otherwise(stage, "make it cheaper")
        if isinstance(pipe, Chunks):
            return f"add workers: `preloaders={count}`.{caveat}"
        if isinstance(pipe, Mapper | indexed.Mapper):
            if stage.own_seconds < _WORTH_SENDING * stage.items:
                return "that is too little for a worker, so batch first and map whole batches."
            stream = "" if isinstance(pipe, Mapper) else ".to_iter()"
            call = f"{stream}.map({function_name(pipe.fn)}, workers={count})"
            return f"add workers: `{call}`.{caveat}"
        remedy = "move its work into a `.map(fn, workers=...)`"
        if not pipe.inputs():
            remedy = "let it give only paths or keys, and read them in a `.map(read, workers=...)`"
        if stage.name not in report.concurrent and report.cost(report.loop) >= NOTICEABLE:
            return f"add `.prefetch()` after it, so that it runs beside the loop, or {remedy}."
        return f"{remedy}."

    def _takes(self, stage: Stage) -> str:
        each = f", {duration(stage.own_seconds / stage.items)} an item" if stage.items else ""
        return f"takes {self._report.cost(stage):.0%} of the time{each}, in the loop's own process"

    def _enough(self, stage: Stage) -> int:
        """Workers to keep up with the loop: as many as there are cores, or else twice as many."""
        needed = stage.own_seconds / max(self._report.loop.own_seconds, 1e-9)
        most = max(self._cores, 2 * stage.workers, 2)
        return max(min(math.ceil(needed), most), stage.workers + 1)

    def _otherwise(self, stage: Stage, remedy: str) -> str:
        if self._enough(stage) <= self._cores:
            return f" Or {remedy}."
        return (
            f" With {counted(self._cores, 'core')}, that helps only if it waits, as on a disk or "
            f"a network; if it computes, {remedy}."
        )


def _doing(stage: Stage, pipe: Pipe) -> str:
    return function_name(pipe.fn) if isinstance(pipe, Mapper | indexed.Mapper) else str(stage)
