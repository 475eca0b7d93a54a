"""One batch at a time: the path of decoders, of users' functions, and of finding a bad row."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardloader.collate.assembly import Outgrown
from shardloader.collate.decoders.batch import BatchDecoder, Decoded
from shardloader.collate.decoders.on_device import defer
from shardloader.collate.parts import Context
from shardloader.collate.transforming import Row, RowReader, columns_of, form_after, renamings
from shardloader.columns import UNPOOLED, Column, Gather, Ints, Pool
from shardloader.columns.layout import CUT_ITEMS, CUT_ROWS
from shardloader.errors import DataError
from shardloader.execution import mark, section
from shardloader.plan.recipes import Batches
from shardloader.sources.problems import Problem, skippable, summary_of

Mask = NDArray[np.bool_]
Made = tuple[Any, Ints] | None


class BatchMaker:
    #: The `_source` of each of the window's rows, if batches have it.
    sources: Ints | None = None
    pool: Pool = UNPOOLED

    def __init__(
        self,
        context: Context,
        columns: Mapping[str, Column],
        gather: Gather,
        locate: Callable[[Ints], str],
        cut: Ints | None,
        decoder: BatchDecoder | None = None,
    ) -> None:
        self._context, self._gather, self._locate, self._cut = context, gather, locate, cut
        self._renamed: dict[str, str] | None = None  # as this batch's first row shows it
        self._types = {name: column.type for name, column in columns.items()}
        self._reader = RowReader(context.form, columns) if context.transform else None
        self._decoder = decoder
        if decoder:
            self._types |= {name: each._type for name, each in decoder.decoders.items()}

    def __call__(
        self,
        batch: Batches,
        index: Ints | None,
        number: int,
        problems: list[Problem],
        seed: int = 0,
    ) -> Made:
        """The batch and its tally, or None if all its rows were skipped. `index` has the rows'
        numbers in the source, and is None for a batch that is repeated. `seed` is for decoders."""
        context, keep = self._context, np.ones(len(batch.rows), bool)
        rows, pool = None, None if context.transform or context.batch_transform else self.pool
        decoded = self._decoder(batch.rows, number, seed, pool) if self._decoder else None
        self._seed, self._decoding_cut = seed, decoded.cut if decoded else np.zeros_like(batch.rows)
        if decoded and batch.cuts is None and context.form.recipe.too_long != "truncate":
            self._check_planned(batch, decoded)
        for place, fault in sorted(decoded.errors.items()) if decoded else ():
            self._fail(fault, batch.rows[place : place + 1], problems)
            keep[place] = False
        if context.transform and keep.any():
            with section(context.transform):
                rows = self._transformed(batch, decoded, number, keep, problems)
        assemble = partial(self._assemble, batch, index, decoded, rows)
        try:
            made = assemble(keep)
        except DataError:
            made = self._without_culprits(assemble, batch, keep, problems)
        if made is not None and (self._cut is not None or self._decoding_cut.any()):
            cut = (self._decoding_cut + (0 if self._cut is None else self._cut[batch.rows]))[keep]
            made[1][[CUT_ROWS, CUT_ITEMS]] = np.count_nonzero(cut), cut.sum()
        if made is None or context.batch_transform is None:
            return made
        try:
            with section(context.batch_transform):
                return context.batch_transform(made[0]), made[1]
        except Exception as error:
            self._fail(error, batch.rows[keep], problems, "batch_transform")
            return None

    def _check_planned(self, batch: Batches, decoded: Decoded) -> None:
        """A sound that is longer than it was planned for would be cut to its room in silence."""
        form = self._context.form
        for name in decoded.columns.keys() & form.by.keys():
            if (room := form.recipe._room(batch, form.by[name])) is not None:
                for place in np.flatnonzero(decoded.columns[name].lengths() > room[0]).tolist():
                    decoded.errors[place] = DataError(
                        f"field {name!r}: the sound is longer than when its header was read; "
                        "make the loader again"
                    )

    def _transformed(
        self,
        batch: Batches,
        decoded: Decoded | None,
        number: int,
        keep: Mask,
        problems: list[Problem],
    ) -> list[Row]:
        form, transform = self._context.form, self._context.transform
        assert transform and self._reader
        fields = max(form.by.values(), default=-1) + 1
        limit = form.recipe._limit(fields) if batch.widths is None else batch.widths[0]
        room = {} if limit is None else {name: limit[place] for name, place in form.by.items()}
        stored = self._reader(batch.rows, room, decoded.columns if decoded else {}, batch.cuts)
        rows: list[Row] = []
        self._renamed = None
        for place, row in enumerate(batch.rows.tolist()):
            if not keep[place]:
                rows.append({})
                continue
            mark(number, row)
            try:
                given = stored(place)
                result = transform(dict(given) if self._renamed is None else given)
                if not isinstance(result, (dict, Mapping)):
                    raise TypeError(f"a transform must return a dict, not {type(result).__name__}")
                if self._renamed is None:
                    self._renamed = renamings(given, result)
            except Exception as error:
                self._fail(error, batch.rows[place : place + 1], problems, "transform")
                keep[place], result = False, {}
            rows.append(dict(result))
        mark(number)
        return rows

    def _assemble(
        self,
        batch: Batches,
        index: Ints | None,
        decoded: Decoded | None,
        rows: list[Row] | None,
        keep: Mask,
    ) -> Made:
        if not keep.any():
            return None
        if not keep.all():
            batch, index = batch.keeping(keep), None if index is None else index[keep]
        form, gather, columns = self._context.form, self._gather, None
        if rows is not None:
            columns = columns_of(list(compress(rows, keep.tolist())), self._types)
            form = form_after(form, columns, self._types, self._renamed or {})
            form.check_room(columns, batch)
            batch = batch.already_cut()
        elif decoded and self._decoder:
            columns = self._decoder.columns(decoded, batch.rows, np.flatnonzero(keep))
        stored = batch.rows
        if columns is not None:
            places = np.arange(len(batch.rows))
            spans = places, places if index is None else index - places
            sources = None if self.sources is None else self.sources[batch.rows]
            gather = form.gather(columns, spans, one_batch=True, sources=sources)
            batch = replace(batch, rows=places)
        pool = self.pool if decoded else UNPOOLED  # fresh pages cost more than padding a sound
        (made,), (tally,), _ = gather(form.select(batch, repeated=index is None), pool)
        defer(made, tally, self._context.decoders, columns or {}, stored, self._locate)
        return made, tally

    def _without_culprits(
        self, assemble: Callable[[Mask], Made], batch: Batches, keep: Mask, problems: list[Problem]
    ) -> Made:
        """Alone, each row shows whether it is at fault. If none is, they are together."""
        for place in np.flatnonzero(keep):
            try:
                assemble(np.arange(len(keep)) == place)
            except DataError as error:
                self._fail(error, batch.rows[place : place + 1], problems)
                keep[place] = False
        while True:
            try:
                return assemble(keep)
            except DataError as error:
                places = np.flatnonzero(keep)
                places = places[~error.fit] if isinstance(error, Outgrown) else places
                self._fail(error, batch.rows[places], problems)
                keep[places] = False

    def _fail(self, error: Exception, rows: Ints, problems: list[Problem], stage: str = "") -> None:
        """Say where the error arose; then raise it, or count its rows as skipped."""
        if stage:
            error.add_note(f"in {stage}, on {self._locate(rows)}")
        else:
            error.args, error.__suppress_context__ = (f"{self._locate(rows)}: {error}",), True
        if not skippable(error, self._context.skip):
            raise error
        problems.append(Problem(summary_of(error), len(rows)))
