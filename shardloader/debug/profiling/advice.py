"""What to change, worked out from a report's figures."""

import math
from collections.abc import Iterator, Sequence

from shardloader.debug.profiling.causes import Cause, TierStats
from shardloader.debug.profiling.report import NOTICEABLE, Report, Stage
from shardloader.debug.profiling.setups import WorkerPool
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
# TierStats that needs a core for so much of its time gains little from more workers than cores.
_COMPUTES = 0.75
# Each process costs memory and start-up, so work that waits gets this many, or a doubling.
_WAITING_WORKERS = 8
_MUCH_QUEUING = 0.4
_QUICK_BATCH = 1e-3
_FULL = ", since every core has a worker"


def advise(report: Report, loaders: Sequence[TierMeter], cores: int) -> list[str]:
    """The first sentence is about the bottleneck."""
    if (bottleneck := report.bottleneck) is None:
        cause = "Iterate over the profile, in place of what it wraps"
        return [f"Nothing was recorded. {cause if report.live else 'The pass is empty'}."]
    adviser = _Adviser(report, loaders, cores)
    ranked = sorted(report.stages, key=lambda stage: -stage.delay_seconds)
    costly = [s for s in ranked if s is bottleneck or report.cost(s) >= 2 * NOTICEABLE][:3]
    advice = [adviser.on_loop()] if bottleneck is report.loop else []
    advice += filter(None, map(adviser.on_stage, costly))
    return [*advice, *adviser.other_findings()]


class _Adviser:
    def __init__(self, report: Report, loaders: Sequence[TierMeter], cores: int) -> None:
        self._report, self._cores = report, cores
        self._nodes = {node.name: node for node in report.graph.nodes}
        self._loaders = {loader.name: loader for loader in loaders}
        self._told_fewer: set[str] = set()
        self._told: set[tuple[str, str]] = set()

    def on_loop(self) -> str:
        report = self._report
        waiting = report.share(report.waiting_seconds)
        verdict = "speed" if waiting >= NOTICEABLE else "no setting would help, so speed"
        return (
            f"The training loop takes {report.cost(report.loop):.0%} of the time, and faster "
            f"loading would save {waiting:.0%} at most; {verdict} up the training step."
        )

    def on_stage(self, stage: Stage) -> str | None:
        """None if an earlier sentence has said it all."""
        node = self._nodes[stage.name]
        if loader := self._loaders.get(stage.name.partition("/")[0]):
            return self._on_tier(stage, loader)
        if stage.workers:
            return self._on_workers(stage, node.pipe)
        return f"`{_doing(stage, node.pipe)}` {self._takes(stage)}; {self._move(stage, node.pipe)}"

    def other_findings(self) -> Iterator[str]:
        report = self._report
        for loader in self._loaders.values():
            if loader.name not in self._told_fewer and (fewer := self._fewer(loader)):
                yield f"{_capital(fewer)}."
        slowest = report.slowest
        crowded = slowest.queued >= _MUCH_QUEUING and report.cost(slowest) >= 2 * NOTICEABLE
        if crowded and slowest.workers <= self._cores:
            yield (
                f"{slowest.name} spends {slowest.queued:.0%} of its time waiting for a core, which "
                "other programs or the training loop's threads are using."
            )
        if report.padding_share >= _MUCH_PADDING:
            remedy = max(self._loaders.values(), key=lambda m: m.padding_share).setup.less_padding()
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
        each = report.steady_seconds / report.steps
        if self._loaders and not report.live and each < _QUICK_BATCH:
            yield (
                f"A batch comes every {duration(each)} on average, so a training step that takes "
                "longer needs no change. Profile it with `live=True` to be sure."
            )

    def _on_tier(self, stage: Stage, loader: TierMeter) -> str | None:
        work, setup = loader.work(stage), loader.setup
        cause = setup.cause(work)
        # What is left over for the loader itself is mostly a side effect of the bottleneck.
        left_over = not work.tier and stage is not self._report.slowest
        if left_over or (loader.name, cause.doing) in self._told:
            return None
        self._told.add((loader.name, cause.doing))
        pool = next((pool for pool in setup.pools if work.tier in pool.tiers), None)
        finding = f"{cause.doing} {self._takes(stage)}."
        if pool and pool.workers:
            workers = counted(pool.workers, f"{pool.name} {'thread' if pool.threads else 'worker'}")
            finding = (
                f"{cause.doing} holds the loop up {self._report.cost(stage):.0%} of the time, "
                f"with {workers} {stage.busy:.0%} busy{_mostly(stage)}."
            )
        settings = [cause.setting, pool and self._resizing(stage, loader, pool, work, cause)]
        first, *others = [*filter(None, [*settings, cause.remedy])]
        if not any(settings):
            full = stage.workers >= self._cores and cause.most_workers != 0 and not work.waits
            first = f"no setting would help{_FULL * full}; {first}"
        sentences = [finding, f"{_capital(first)}.", *(f"Or {other}." for other in others)]
        return " ".join(filter(None, [*sentences, cause.note]))

    def _resizing(
        self, stage: Stage, loader: TierMeter, pool: WorkerPool, work: TierStats, cause: Cause
    ) -> str | None:
        """How to change a pool's workers, if that would help."""
        if pool.name in self._too_many(loader):
            self._told_fewer.add(loader.name)
            return self._fewer(loader)
        if pool.workers and stage.busy < _BUSY and (steadier := loader.setup.steadier(work.tier)):
            return steadier
        count = self._workers_needed(stage, self._workers_for_cores(pool.workers, stage.computing))
        count = count if cause.most_workers is None else min(count, cause.most_workers)
        # A number of workers means processes, which are slower than as many threads.
        if count <= pool.workers or (pool.threads and count < 2 * pool.workers):
            return None
        return f"add workers: `{loader.setup.with_workers({pool.name: count}, work.waits)}`"

    def _workers_for_cores(self, workers: int, computing: float | None) -> int:
        """As many workers as keep every core at work, given how much of their time is blocked."""
        share = 1.0 if computing is None else computing
        if share >= _COMPUTES:
            return self._cores + int(max(workers - self._cores, 0) * (1 - share))
        filling = max(self._cores / max(share, 0.01), self._cores + workers * (1 - share))
        return min(round(filling), max(self._cores, 2 * workers, _WAITING_WORKERS))

    def _too_many(self, loader: TierMeter) -> dict[str, int]:
        """The pools that have far more workers than can run, and how many would do."""
        pools = [pool for pool in loader.setup.pools if not pool.threads]
        fitting = [
            self._workers_for_cores(p.workers, loader.usage.shares(*p.tiers)[0]) for p in pools
        ]
        return {p.name: n for p, n in zip(pools, fitting, strict=True) if p.workers >= 2 * n}

    def _fewer(self, loader: TierMeter) -> str | None:
        if not (counts := self._too_many(loader)):
            return None
        workers = sum(pool.workers for pool in loader.setup.pools)
        return self._use_fewer(workers, loader.setup.with_workers(counts))

    def _use_fewer(self, workers: int, setting: str) -> str:
        return (
            f"use fewer workers, `{setting}`: {workers} are too many for "
            f"{counted(self._cores, 'core')}, and only cost start-up time and memory"
        )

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
        name = "preloaders" if isinstance(pipe, Chunks) else "workers"
        if not threads and stage.computing is not None:
            finding += _mostly(stage)
            fitting = self._workers_for_cores(stage.workers, stage.computing)
            if fitting > stage.workers:
                return f"{finding}; add workers: `{name}={self._workers_needed(stage, fitting)}`."
            if stage.workers >= 2 * fitting:
                return f"{finding}; {self._use_fewer(stage.workers, f'{name}={fitting}')}."
            return f"{finding}. No setting would help{_FULL}; make it cheaper."
        more = f"{name}={self._workers_needed(stage)}"
        if threads:
            caveat = " If it runs Python code, which holds the GIL, use `threads=False`."
        else:
            caveat = self._caveat(stage, "make it cheaper")
        return f"{finding}; add {kind}: `{more}`.{caveat}"

    def _move(self, stage: Stage, pipe: Pipe) -> str:
        """How to take a stage's work out of the loop's way."""
        report, count = self._report, self._workers_needed(stage)
        caveat = self._caveat(stage, "make it cheaper")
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
        share = self._report.cost(stage)
        return f"takes {share:.0%} of the time{each}, in the loop's own process{_mostly(stage)}"

    def _workers_needed(self, stage: Stage, most: int | None = None) -> int:
        """Workers to keep up with the loop, up to `most`: by default the cores, or a doubling."""
        needed = math.ceil(stage.own_seconds / max(self._report.loop.own_seconds, 1e-9))
        most = most or max(self._cores, 2 * stage.workers, 2)
        return min(max(needed, stage.workers + 1), most)

    def _caveat(self, stage: Stage, remedy: str) -> str:
        if self._workers_needed(stage) <= self._cores:
            return f" Or {remedy}."
        return (
            f" With {counted(self._cores, 'core')}, that helps only if it waits, as on a disk or "
            f"a network; if it computes, {remedy}."
        )


def _mostly(stage: Stage) -> str:
    if stage.computing is None:
        return ""
    return f", mostly {'computing' if stage.computing >= 0.5 else 'waiting'}"


def _capital(phrase: str) -> str:
    return phrase[0].upper() + phrase[1:]


def _doing(stage: Stage, pipe: Pipe) -> str:
    return function_name(pipe.fn) if isinstance(pipe, Mapper | indexed.Mapper) else str(stage)
