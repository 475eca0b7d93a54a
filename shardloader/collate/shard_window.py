"""A window of `load`: planned by a dataset worker, and made into batches by the batch workers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardloader.collate.assembly import Assembler
from shardloader.collate.one_batch import BatchMaker
from shardloader.collate.parts import Context, Span, blank
from shardloader.collate.runs import FileWatch, Run, Stretch, Window, some_rows
from shardloader.columns import Column, Ints, chain, offsets_of
from shardloader.errors import DataError
from shardloader.execution import Keep, empty
from shardloader.memory import FileStamp
from shardloader.plan.recipes import Batches, Order, Recipe
from shardloader.sources.problems import Problem


def plan_window(
    context: Context,
    spans: list[Span],
    expected: Mapping[int, Ints],
    recipe: Recipe,
    order: Order,
    seed: int,
) -> Keep["ShardWindow"]:
    """The summary is the number of batches, and the problems. A span that is lost keeps its place
    in the plan, with the lengths of its `expected` histogram, so that steps stay as counted."""
    lengths = np.empty((sum(span.rows for span in spans), len(context.by)), np.int64)
    checked: set[FileStamp] = set()
    start = 0
    for number, span in enumerate(spans):
        own = lengths[start : start + span.rows]
        start += span.rows
        try:
            for file in set(span.part().files) - checked:
                file.check()
                checked.add(file)
            for place, name in enumerate(context.by):
                own[:, place] = span.column(name).lengths()
        except DataError as error:
            if not context.skip:
                raise
            spans[number] = span._replace(bundle=None, problem=str(error))
            if context.by:
                own[:] = np.repeat(expected[number][:, :-1], expected[number][:, -1], axis=0)
    problems = []
    over = recipe._exceeds(lengths) if context.skip and recipe.too_long == "error" else None
    window = ShardWindow(spans, recipe._cut(lengths, order), seed)
    if over is not None and (rows := np.flatnonzero(over)).size:
        problems.append(Problem(f"{window.locate(rows)}: too long for {recipe!r}", len(rows)))
    return Keep(window, (len(window.batches), tuple(problems)))


@dataclass
class _Open:
    """What one process makes of a window's spans. `lost` has the error of each that it lacks."""

    columns: dict[str, Column]
    assembler: Assembler
    watch: FileWatch
    lost: dict[int, str]


class ShardWindow(Window):
    def __init__(self, spans: list[Span], batches: Batches, seed: int) -> None:
        self.spans, self.batches, self.seed = spans, batches, seed
        self._starts = offsets_of([span.rows for span in spans])
        self._shifts = np.array([span.source_row for span in spans], np.int64) - self._starts[:-1]
        self._open: _Open | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardWindow, (self.spans, self.batches, self.seed)

    def describe(self, batch: int, row: int = -1) -> str:
        return self.locate(self.batches.run(batch, batch + 1).rows if row < 0 else np.array([row]))

    def locate(self, rows: Ints) -> str:
        by_path: dict[str, list[int]] = {}
        for row, number in zip(rows.tolist(), self._span_of(rows).tolist(), strict=True):
            span = self.spans[number]
            by_path.setdefault(span.path, []).append(span.first + row - int(self._starts[number]))
        shown = [f"{path}, {some_rows(sorted(own))}" for path, own in list(by_path.items())[:4]]
        return "; ".join(shown) + ("; and more shards" if len(by_path) > 4 else "")

    def make(self, context: Context, first: int, last: int, repeat: int | None) -> Run:
        opened = self._opened(context)
        if not (context.transform or context.batch_transform or opened.lost):
            try:
                batches = self.batches.run(first, last)
                index = self._index(context, batches.rows, repeat)
                made, tally = opened.assembler(batches, index, empty)
                return Run([Stretch(made, tally)], on_kernel=True, nbytes=made.nbytes)
            except DataError:
                pass  # batch by batch, the error comes at its place and names its row
        maker = BatchMaker(context, opened.columns, opened.assembler, self.locate)

        def make(number: int, problems: list[Problem]) -> tuple[Any, Ints] | None:
            batch = self._without_lost(self.batches.run(number, number + 1), opened, problems)
            return maker(batch, self._index(context, batch.rows, repeat), number, problems)

        run = self.one_by_one(make, range(first, last), repeat)
        run.on_kernel = context.transform is None
        return run

    def _span_of(self, rows: Ints) -> Ints:
        return self._starts.searchsorted(rows, "right") - 1

    def _index(self, context: Context, rows: Ints, repeat: int | None) -> Ints | None:
        if not context.form.index:
            return None
        return (
            rows + self._shifts[self._span_of(rows)] if repeat is None else np.full(len(rows), -1)
        )

    def _opened(self, context: Context) -> _Open:
        opened = self._open = self._open or self._open_spans(context)
        for path, error in opened.watch.changed().items():
            if not context.skip:
                raise error
            for number, span in enumerate(self.spans):
                if number not in opened.lost and path in {f.path for f in span.part().mapped}:
                    opened.lost[number] = str(error)
        return opened

    def _open_spans(self, context: Context) -> _Open:
        tables, lost = [], {}
        mapped: set[FileStamp] = set()
        for number, span in enumerate(self.spans):
            try:
                for file in span.part().mapped - mapped:
                    file.check()  # slicing reads the offsets
                tables.append({name: span.column(name) for name in context.schema})
                mapped |= span.part().mapped
            except DataError as error:
                if not context.skip:
                    raise
                lost[number] = str(error)
                tables.append({name: blank(t, span.rows) for name, t in context.schema.items()})
        stored = {name: chain([table[name] for table in tables]) for name in context.schema}
        columns = {name: stored[str(f.stored_name)] for name, f in context.form.fields.items()}
        return _Open(columns, Assembler(context.form, columns), FileWatch(mapped), lost)

    def _without_lost(self, batch: Batches, opened: _Open, problems: list[Problem]) -> Batches:
        if not opened.lost:
            return batch
        spans = self._span_of(batch.rows)
        for number in sorted(opened.lost.keys() & spans.tolist()):
            rows = int((spans == number).sum())
            problems.append(Problem(opened.lost[number], rows, self.spans[number].path))
        return batch.keeping(~np.isin(spans, list(opened.lost)))
