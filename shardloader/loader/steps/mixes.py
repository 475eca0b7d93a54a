"""A mix with names or with shares in tokens: its sources are measured one by one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from shardloader.collate.step_window import Request, measure_window
from shardloader.columns import Ints
from shardloader.errors import ConfigError
from shardloader.execution import Future
from shardloader.loader.engine.job import Opened, Planner
from shardloader.loader.engine.workers import Workers
from shardloader.loader.shards.length_scan import LengthScan
from shardloader.loader.shards.planner import ShardJob, ShardPlanner
from shardloader.ordering import derive_seed
from shardloader.plan.position import Fingerprint
from shardloader.plan.recipes import Order
from shardloader.plan.recipes.sampling import LOSS_MASK
from shardloader.plan.steps.chain import Division, Histogram, Spans
from shardloader.plan.windows import Layout, quotas


@dataclass(eq=False)
class MixJob(ShardJob):
    def __post_init__(self) -> None:
        super().__post_init__()
        mix, steps = self.corpus.mix, self.options.steps
        #: Of each source that has been needed, on its own.
        self.scans: dict[int, LengthScan] = {}
        self.unit, self.named = (mix.unit, bool(mix.names)) if mix else ("rows", False)
        self.names = (mix and mix.names) or tuple(map(str, range(len(self.corpus.sources))))
        weights = [weight for _, weight in mix.sources] if mix else [1.0]
        self.schedules = (mix and mix.schedules) or tuple(((0, weight),) for weight in weights)
        if mix and mix.schedules and not (steps and steps.total):
            raise ConfigError(
                "a schedule of weights needs one stream of numbered steps; pass "
                "steps=sl.Steps(batches_per_step, total=...) to sl.load"
            )
        if self.unit == "tokens" and not (self.context.form.recipe._by_length or self.measured):
            raise ConfigError(
                'unit="tokens" cannot tell which field has them: with a number of rows a batch, '
                "the stored field `tokens` counts, or else the only ragged one; choose that one "
                "with fields=[...], or use sl.Buckets(size, by=...)"
            )

    @cached_property
    def measured(self) -> str | None:
        """The stored field of tokens, for a recipe that goes by no length."""
        if self.context.form.recipe._by_length:
            return None
        types = self.context.column_types
        ragged = [name for name, stored in types.items() if stored.kind == "ragged"]
        if "tokens" in ragged or ("tokens" in types and types["tokens"].shape):
            return "tokens"
        ragged = [name for name in ragged if name != LOSS_MASK]
        return ragged[0] if len(ragged) == 1 else None

    @property
    def lengths_vary(self) -> bool:
        if self.measured is None:
            return self.context.form.recipe._by_length
        return self.context.schema[self.measured].kind == "ragged"

    @property
    def in_tokens(self) -> bool:
        """Rows of one length have the same shares in either unit."""
        return self.unit == "tokens" and self.lengths_vary

    def fingerprint(self) -> Fingerprint:
        known = super().fingerprint()
        unit = {"unit": self.unit, "tokens": self.measured} if self.unit == "tokens" else {}
        return replace(known, settings=known.settings | unit)

    def source_rows(self) -> dict[str, int]:
        if not self.named:
            return {}
        return {name: self.corpus.pass_rows(number) for number, name in enumerate(self.names)}

    def planner(self, workers: Workers) -> Planner:
        return MixPlanner(self, workers)


class ScannedSource:
    """The `SourceLengths` of one source."""

    def __init__(self, name: str, scan: LengthScan, workers: Workers) -> None:
        self.name, self.scan, self._workers = name, scan, workers
        self.pieces, self.window, self.resampled = scan.pieces, scan.window, scan.redraws

    @property
    def possible(self) -> Histogram:
        return self.scan.possible

    @cached_property
    def histograms(self) -> Sequence[Histogram]:
        found = self.scan.span_histograms(
            self._whole(np.arange(len(self.pieces)), 0), self._workers
        )
        return [(lengths.reshape(-1, len(self.scan.by)), counts) for lengths, counts in found]

    def lengths(self, piece: int, turn: int) -> Ints:
        return self.scan.lengths(self._whole(np.array([piece]), turn), self._workers)

    def _whole(self, pieces: Ints, turn: int) -> Layout:
        rows = self.pieces.start[pieces], self.pieces.stop[pieces]
        return layout_of(Spans(pieces, *rows, np.full(len(pieces), turn)))


def layout_of(spans: Spans) -> Layout:
    piece, start, stop, turn = spans
    return Layout(piece, start, stop, np.zeros_like(piece), np.array([0, len(piece)]), turn)


class MixPlanner(ShardPlanner):
    _job: MixJob

    def source(self, number: int) -> ScannedSource:
        job, context = self._job, self._job.context
        with self._scanning:
            if number not in job.scans:
                by = (job.measured,) if job.measured and job.in_tokens else context.by
                settings = context.form.recipe, by, job.window
                job.scans[number] = LengthScan.take(job.corpus, *settings, self._workers, number)
        return ScannedSource(job.names[number], job.scans[number], self._workers)

    def open(self, epoch: int, window: int) -> Future[Opened]:
        if not self._job.named:
            return super().open(epoch, window)
        read = self.request(epoch, window)

        def opened() -> Opened:
            request, name, nbytes = read()
            request = request._replace(measured=self._job.measured, sources=len(self._job.names))
            shared = self._workers.submit(measure_window, request, True, label=name).result()
            batches, problems, _, by_source = shared.summary
            return Opened(shared, batches, nbytes, name, 0, problems, by_source)

        return self._workers.later(opened)

    def request(self, epoch: int, window: int) -> Callable[[], tuple[Request, str, int]]:
        """Start to read a window of an epoch. The result waits for it, its label and its bytes."""
        scan, whole = self._layout(epoch)
        layout, seed = whole.window(window), derive_seed(self._job.options.seed, epoch, window)
        read = self.load_spans(layout, scan, epoch)
        shares = np.bincount(layout.source, layout.stop - layout.start).astype(np.int64).tolist()
        order = Order(seed if self._job.shuffle else None, tuple(shares))

        def finish() -> tuple[Request, str, int]:
            spans, expected, name, nbytes = read()
            request = Request(spans, expected, scan.recipe, order, seed)
            return request, name, nbytes + 8 * sum(shares)

        return finish

    def _scanned(self) -> LengthScan:
        scan, mix = super()._scanned(), self._job.corpus.mix
        if mix and self._job.in_tokens and not self._layouts:
            weights = [w and w / self._mean_length(n) for n, (_, w) in enumerate(mix.sources)]
            scan.shares = quotas(weights, sum(scan.shares))
        return scan

    def _mean_length(self, number: int) -> float:
        division = Division(self.source(number), self._job.context.form.recipe, 1, False)
        if not division.items.any():
            raise ConfigError(
                f'source {division.source.name!r} has no tokens, so unit="tokens" cannot give it '
                "a share; set its weight to 0"
            )
        return int(division.items.sum()) / division.rows
