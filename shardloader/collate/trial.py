"""The first rows of each source, on which every worker tries a transform, so that all decide
alike which of its new fields follow the tokens."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from shardloader.collate.followers import shapes_rows
from shardloader.collate.parts import Context, Part, Span, Wanted, read_parts
from shardloader.collate.spans import SpanTable
from shardloader.errors import DataError
from shardloader.execution.task import SharedValue
from shardloader.sources.corpus import Corpus
from shardloader.sources.shard import Shard

_ROWS = 64


class TrialRows:
    """The first rows of each source, on which a transform is tried. They are read at first use, or
    when they are sent to a worker, which is not given the shards."""

    def __init__(self, unread: list[tuple[Context, Shard]], parts: list[Part]) -> None:
        self._unread, self._parts = unread, parts
        #: Set in each worker when it first needs it.
        self.probe: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return TrialRows, ([], self._read())

    def table(self) -> SpanTable | None:
        bundle: SharedValue[list[Part]] = SharedValue(0, partial(list, parts := self._read()))
        sizes = [len(next(iter(part.columns.values()))) for part in parts]
        spans = [Span("", rows, 0, 0, bundle, place, 0) for place, rows in enumerate(sizes)]
        return SpanTable(spans) if spans else None

    def _read(self) -> list[Part]:
        while self._unread:
            context, shard = self._unread[0]
            assert shard.info
            rows = min(shard.info.blocks[0] or shard.info.rows, _ROWS)
            wanted = Wanted(shard, [], np.array([[0, rows]]), [0, rows], None)
            with suppress(DataError):  # it is reported when its window is read
                (part,) = read_parts(context, [wanted], False).value
                self._parts.append(Part(part.columns, [], set(), []))
            del self._unread[0]
        return self._parts


def with_trial_rows(context: Context, corpus: Corpus) -> Context:
    spec = context.batch_spec
    sources = (corpus.shards[source.start : source.stop] for source in corpus.sources)
    firsts = (next((s for s in shards if s.info and s.info.rows), None) for shards in sources)
    unread = [
        (replace(context, skip=True), shard) for shard in firsts if shard and shapes_rows(spec)
    ]
    return replace(context, batch_spec=replace(spec, trial=TrialRows(unread, [])))
