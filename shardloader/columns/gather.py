"""Makes a run of batches from columns, with all their arrays in one call of the kernel."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardloader.columns import twin
from shardloader.columns.allocator import (
    UNPOOLED,
    Allocator,
    Completion,
    Pool,
    RunWriter,
    TextLists,
    Widening,
)
from shardloader.columns.classes import Classes
from shardloader.columns.column import (
    Column,
    DenseColumn,
    FieldType,
    Ints,
    RaggedColumn,
    TextColumn,
    chain,
    offsets_of,
)
from shardloader.columns.dtypes import pad_value
from shardloader.columns.fetched import fetch, is_fetched
from shardloader.columns.kernel import NATIVE, kernel
from shardloader.columns.layout import (
    BYTES,
    IGNORED,
    ROWS,
    STAT_COLUMNS,
    TABLE_COLUMNS,
    Arrangement,
    InputSpec,
    Kind,
    OutputSpec,
    Selection,
    Spec,
    type_number,
)
from shardloader.errors import DataError

#: Given each batch's row numbers, it gives each batch's value.
Lister = Callable[[list[Ints]], list[Any]]
_OBJECT_BYTES = 64  # of a short string, with its place in a list
_INT64 = np.dtype(np.int64)
_ONE_SPAN = np.zeros(1, np.int64)


@dataclass(frozen=True)
class FieldSpec:
    """One column's part of a batch: its values under `key`, and then its `companions`.

    `layout.InputSpec` explains the settings of ragged rows. Text and objects become lists,
    unless the text has `classes`."""

    key: Hashable
    column: Column
    name: str = "data"  # in errors
    dtype: Any = None
    pad: Any = 0
    arrangement: Arrangement = Arrangement.PADDED
    round_to: int = 1
    room: int = -1
    fixed: bool = False
    companions: Mapping[str, Kind] = field(default_factory=dict)
    lister: Lister | None = None
    cut: bool = False
    like: Hashable = None  # the key of the take in which each row must be as long
    classes: Classes | None = None
    wide: bool = False  # whether masks, segments and positions are int64, and not int32
    trim: Hashable = None  # the key of the `padding_mask` by which its rows are trimmed
    # These three give no arrays themselves. Only one take of a batch may have them.
    padding_mask: "FieldSpec | None" = None
    labels: "FieldSpec | None" = None  # the values of its labels, if they are not its own
    loss_masks: tuple["FieldSpec", ...] = ()  # they say which of its labels count
    as_ragged: bool = False  # whether dense rows are read as ragged ones, all of one length

    @property
    def type(self) -> FieldType:
        stored = self.column.type
        if self.as_ragged and stored.kind == "dense":
            return FieldType("ragged", stored.dtype, stored.shape[1:])
        return stored


class Gathered(NamedTuple):
    batches: Any  # as the allocator gives them, or a list
    batch_stats: Ints
    versions: list[int] | None  # as they were after the rows had been read


class Gather:
    """Set up once for a window's columns, and called for each run, from any number of threads.

    A batch is a dict, or what `finish` makes of that. Of the arrays' values, `finish` may read only
    offsets, since the others may be a framework's. `index` is the key of the rows' numbers in the
    source, with the `span_starts` and `span_shifts` of `layout.Spec`, which also explains
    `full_size`, `paths` and `segments`."""

    def __init__(
        self,
        takes: Sequence[FieldSpec],
        full_size: int = 0,
        index: tuple[str, Ints, Ints] | None = None,
        paths: tuple[bytes, ...] = (),
        finish: Callable[[Any], Any] | None = None,
        segments: int = 0,
    ) -> None:
        read = [take for take in takes if not _is_listed(take)]
        hidden = [own for t in read for own in (t.padding_mask, t.labels, *t.loss_masks) if own]
        read += hidden
        numbers = {take.key: number for number, take in enumerate(read)}
        inputs = [_input(take, numbers) for take in read]
        outputs: list[OutputSpec] = []
        self._names = [take.name for take in read]
        self._listers: dict[Hashable, Lister] = {}
        self._listed_row_bytes = 0  # on average
        self._finish, native = finish, NATIVE
        for take in takes:
            if _is_listed(take):
                self._listers[take.key] = take.lister or _lister_of(take)
                nbytes = sum(segment.nbytes for segment in take.column.segments)
                self._listed_row_bytes += nbytes // max(len(take.column), 1) + _OBJECT_BYTES
                outputs.append(OutputSpec(take.key, Kind.NOTHING))
                continue
            values, *companions = _outputs(take, numbers)
            outputs += [values, *companions]
            if values.dtype != take.column.type.dtype:
                native &= min(inputs[values.input].type, values.type) >= 0
        native &= all(inputs[numbers[take.key]].type >= 0 for take in hidden)
        key, starts, shifts = index or ("", _ONE_SPAN, _ONE_SPAN)
        outputs += [OutputSpec(key, Kind.INDEX)] if index else []
        spec = Spec(tuple(inputs), tuple(outputs), full_size, starts, shifts, paths, segments)
        compiled = _Compiled(spec, kernel.spec(*spec) if native else None)
        self._specs: dict[Widening, _Compiled] = {(): compiled}
        self._needs_numpy = not all(map(_is_text, filter(_is_listed, takes))) or (
            finish is not None and any(output.kind == Kind.OFFSETS for output in outputs)
        )
        if self._listers:
            rows = spec._replace(inputs=(), outputs=(OutputSpec(0, Kind.ROW_NUMBERS),))
            self._rows = _Compiled(rows, kernel.spec(*rows) if NATIVE else None)

    def __call__(
        self, selection: Selection, allocator: Allocator = UNPOOLED, stat: bool = False
    ) -> Gathered:
        """With `stat`, the versions of the files are read too, if the kernel makes the run."""
        lists = {}
        if self._listers:
            numbers = self._make(_KernelRun(self._rows, selection, Completion()), UNPOOLED)
            rows = [batch[0] for batch in numbers]
            lists = {key: lister(rows) for key, lister in self._listers.items()}
        complete = Completion(lists, self._finish, self._needs_numpy)
        run = _KernelRun(self._widened(allocator.widening), selection, complete, stat)
        made = self._make(run, allocator)
        if lists:
            run.batch_stats[:, BYTES] += run.batch_stats[:, ROWS] * self._listed_row_bytes
        return Gathered(
            made, run.batch_stats, None if run.versions is None else run.versions.tolist()
        )

    def _make(self, run: "_KernelRun", allocator: Allocator) -> Any:
        if run.native is not None:
            with suppress(ArithmeticError):
                return allocator.make(run)
        # After the kernel's error, this raises one that names the cause.
        batches = twin.batches(run.spec, run.selection, run.batch_stats, self._names)
        if run.native is not None:
            raise DataError("the rows changed while they were read")
        return run.complete(batches)

    def _widened(self, widening: Widening) -> "_Compiled":
        """The spec in which the kernel widens those dtypes as it copies."""
        if widening not in self._specs:
            spec, native = self._specs[()]
            outputs = tuple(_widened(output, spec, dict(widening)) for output in spec.outputs)
            if native is not None and outputs != spec.outputs:
                spec = spec._replace(outputs=outputs)
                native = kernel.spec(*spec)
            self._specs[widening] = _Compiled(spec, native)
        return self._specs[widening]


class _Compiled(NamedTuple):
    spec: Spec
    native: object  # the kernel's form of it, or None if the twin has to do the work


class _KernelRun(RunWriter):
    """The kernel may stop early: `batch_stats` has a line for each batch that it made."""

    def __init__(
        self, compiled: _Compiled, selection: Selection, complete: Completion, stat: bool = False
    ) -> None:
        self.spec, self.native = compiled
        self.outputs, self.selection, self.complete = self.spec.outputs, selection, complete
        self.batch_stats = np.empty((len(selection.sizes), STAT_COLUMNS), np.int64)
        self.versions = np.empty(len(self.spec.paths), np.int64) if stat and self.native else None

    def in_pool(self, pool: Pool) -> Any:
        batches = self._gather(self.versions, None, pool.handle)
        self.batch_stats = self.batch_stats[: len(batches)]
        return batches

    def measure(self) -> Ints:
        table = np.zeros((len(self.batch_stats), len(self.outputs), TABLE_COLUMNS), np.int64)
        count = self._gather(None, table, None)
        self.batch_stats = self.batch_stats[:count]
        self.selection = self.selection.part(0, count, self.selection.repeated)
        return table[:count]

    def fill(self, table: Ints, buffers: tuple[NDArray[Any], ...]) -> None:
        self._gather(self.versions, table, buffers)

    def _gather(self, versions: Ints | None, table: Ints | None, memory: object) -> Any:
        return kernel.gather(self.native, self.selection, self.batch_stats, versions, table, memory)


def _widened(output: OutputSpec, spec: Spec, wider: Mapping[Any, np.dtype[Any]]) -> OutputSpec:
    """A field that is cast stays as it is, so that the cast still refuses what it would lose."""
    as_stored = output.kind == Kind.VALUES and output.type == spec.inputs[output.input].type
    if not (as_stored and output.dtype in wider):
        return output
    dtype, old = wider[output.dtype], (output.pad * output.dtype.itemsize)[: output.dtype.itemsize]
    pad = _pattern(np.frombuffer(old, output.dtype).astype(dtype).tobytes())
    return output._replace(dtype=dtype, type=type_number(dtype), pad=pad)


def _pattern(pad: bytes) -> bytes:
    """The kernel is quickest with a pad of one byte."""
    return pad if len(set(pad)) > 1 else pad[:1] or b"\0"


def _is_text(take: FieldSpec) -> bool:
    return not (take.lister or take.classes) and take.column.type.kind in ("text", "binary")


def _is_listed(take: FieldSpec) -> bool:
    if take.classes is not None:
        return is_fetched(take.column)  # the kernel can look up only text that is in memory
    return bool(take.lister) or take.column.type.dtype is None


def _input(take: FieldSpec, numbers: Mapping[Hashable, int]) -> InputSpec:
    """`numbers` has the place of each take's input. Text is read as ragged bytes."""
    stored = take.type
    dtype = np.dtype(np.uint8) if stored.dtype is None else stored.dtype
    buffers = (segment.buffers() for segment in take.column.segments)
    return InputSpec(
        tuple((values, offsets[0] if offsets else None) for values, *offsets in buffers),
        stored.kind != "dense",
        math.prod(stored.shape) * dtype.itemsize,
        type_number(dtype),
        take.arrangement,
        take.round_to,
        take.room,
        take.fixed,
        take.cut,
        -1 if take.like is None else numbers[take.like],
        take.classes,
        -1 if take.trim is None else numbers[take.trim],
    )


def _outputs(take: FieldSpec, numbers: Mapping[Hashable, int]) -> Iterator[OutputSpec]:
    """Its values, and then its companions."""
    number, stored = numbers[take.key], take.type

    def padded(key: Hashable, kind: Kind, dtype: np.dtype[Any], value: Any) -> OutputSpec:
        pad = _pattern(pad_value(value, dtype, take.name).tobytes())
        return OutputSpec(key, kind, number, dtype, stored.shape, type_number(dtype), pad)

    kind, dtype = (Kind.VALUES, stored.dtype) if take.classes is None else (Kind.CLASSES, _INT64)
    yield padded(take.key, kind, np.dtype(dtype if take.dtype is None else take.dtype), take.pad)
    for key, kind in take.companions.items():
        if kind == Kind.LABELS:
            mask = numbers[take.loss_masks[0].key] if take.loss_masks else -1
            source = numbers[(take.labels or take).key]
            yield padded(key, kind, _INT64, IGNORED)._replace(input=source, mask=mask)
        else:
            wide = take.wide or kind in (Kind.LENGTHS, Kind.OFFSETS)
            yield OutputSpec(key, kind, number, _INT64 if wide else np.dtype(np.int32))


class Compact:
    """Copies some rows of a column of arrays into a new column. Ragged filler is empty."""

    def __init__(self, column: Column) -> None:
        companions = {"lengths": Kind.LENGTHS} if column.type.kind == "ragged" else {}
        take = FieldSpec("values", column, arrangement=Arrangement.FLAT, companions=companions)
        self._gather = Gather([replace(take, cut=True)])

    def __call__(self, rows: Ints, cuts: Ints | None = None) -> Column:
        selection = Selection(rows, _ONE_SPAN, np.array([len(rows)]), cuts=cuts)
        (batch,) = self._gather(selection).batches
        if "lengths" not in batch:
            return DenseColumn(batch["values"])
        return RaggedColumn(batch["values"], offsets_of(batch["lengths"]))


def _lister_of(take: FieldSpec) -> Lister:
    if (classes := take.classes) is None:
        return _lister(take.column)

    def codes(rows: Ints) -> NDArray[Any]:
        array = np.full(rows.shape, take.pad, _INT64 if take.dtype is None else take.dtype)
        texts = fetch(take.column, rows[rows >= 0].tolist())
        array[rows >= 0] = [classes.code(text, take.name) for text in texts]
        return array

    return lambda batches: list(map(codes, batches))


def _lister(column: Column) -> Lister:
    """Filler is empty text, or None among objects."""
    kind = column.type.kind
    row_by_row = kind == "object" or is_fetched(column)
    if not row_by_row:
        compact = Compact(chain([RaggedColumn(*part.buffers()) for part in column.segments]))  # type: ignore[arg-type]

    def lists(batches: list[Ints]) -> Any:
        rows = np.concatenate(batches, axis=None)
        ends = offsets_of([batch.size for batch in batches]).tolist()
        if row_by_row:
            items = fetch(column, rows.tolist())
            own: Any = [items[a:b] for a, b in pairwise(ends)]
        else:
            utf8, offsets = compact(rows).buffers()
            own = TextLists(TextColumn(utf8, offsets, kind == "binary"), ends)
        if batches[0].ndim == 1:
            return own
        return [_in_lines(each, *batch.shape) for each, batch in zip(own, batches, strict=True)]

    return lists


def _in_lines(items: list[Any], lines: int, width: int) -> list[Any]:
    return [items[line * width : (line + 1) * width] for line in range(lines)]


def round_up(lengths: Ints, multiple: int) -> Ints:
    return lengths if multiple == 1 else -(-lengths // multiple) * multiple
