"""A source's lengths, in the form that steps and shares of tokens ask for."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from shardloader.columns.column import Ints
from shardloader.errors import ConfigError
from shardloader.plan.steps.chain import Division, Histogram, Spans
from shardloader.plan.windows import GROUPED
from shardloader.sources.lengths import LengthScan
from shardloader.sources.shard import Tasks


class ScannedSource:
    """One source on its own, as the lanes of `plan.steps` see it."""

    def __init__(self, name: str, scan: LengthScan, workers: Tasks) -> None:
        self.name, self.scan, self._workers = name, scan, workers
        cut = scan.cut
        self.pieces, self.window, self.resampled = cut.pieces, cut.window, cut.redraws
        self.interleaved = cut.order[cut.sources[0]] != GROUPED
        self.tabulated = bool(scan.tables)

    @property
    def possible(self) -> Histogram:
        return self.scan.possible

    @cached_property
    def histograms(self) -> Sequence[Histogram]:
        places = np.arange(len(self.pieces))
        layout = Spans.whole(self.pieces, places).layout
        found = self.scan.span_histograms(layout, places, self._workers).values()
        return [(lengths.reshape(-1, len(self.scan.by)), counts) for lengths, counts in found]

    def lengths(self, spans: Spans) -> Ints:
        return self.scan.lengths(spans.layout, self._workers)

    def counted(self, spans: Spans) -> Histogram:
        found = self.scan.counted(spans.layout, np.arange(len(spans.piece)))
        return self.scan.joined(list(found))

    def mean_length(self) -> float:
        division = Division(self, self.scan.unfitted, 1, False)
        if not division.items.any():
            raise ConfigError(
                f'source {self.name!r} has no tokens, so unit="tokens" cannot give it a share; '
                "set its weight to 0"
            )
        return int(division.items.sum()) / division.rows
