"""Collects the batches that Python makes, one by one, into the runs that a task returns."""

from collections.abc import Callable, Iterable
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardloader.collate.runs import Run
from shardloader.columns.allocator import LARGE_BYTES, Bytes, Completion, PackedBatches, values_as
from shardloader.columns.column import Ints
from shardloader.columns.layout import CASTABLE, STAT_COLUMNS, TABLE_COLUMNS, Kind, OutputSpec
from shardloader.execution.failures import Failure
from shardloader.execution.task import current_task, freeze
from shardloader.sources.problems import Problem

_CONSTANTS = {bool, int, float, str, type(None)}
_TABLE_AXES = 3
_NO_ARRAY = 1, 0, 0, 0, 0, 0, 0

#: A batch's type and keys, and then for each value None, or an array's dtype, its number of axes
#: and those of its sizes that a table has no column for.
Form = list[Any]


class Results:
    """The `runs` of a task of `count` batches.

    A worker process sends each batch as it is when it is added, since the user's code may change
    it later. Batches of one form travel in the kernel's buffers, and any others are pickled."""

    def __init__(self, count: int, on_kernel: bool) -> None:
        self.runs: list[Run] = []
        self._left, self._on_kernel = count, on_kernel
        self._empty = current_task().empty
        self._packed: _Packed | None = None
        self._batches: list[Any] = []
        self._stats: list[Ints] = []
        self._problems: list[tuple[int, Problem]] = []

    def add(self, batch: Any, batch_stats: Ints, problems: list[Problem]) -> None:
        if not (self._empty and self._pack(batch, self._empty)):
            self._batches.append(freeze(batch))
        self._stats.append(batch_stats)
        self._left -= 1
        if problems:
            self._problems += [(len(self._stats), problem) for problem in problems]

    def skip(self, problems: list[Problem]) -> None:
        """In place of a batch that has lost all of its rows."""
        self.end_run()
        self._problems = [(0, problem) for problem in problems]
        self.end_run(gap=1)

    def end_run(self, gap: int = 0, failure: Failure | None = None) -> None:
        if self._stats or gap or failure:
            batches = self._packed.finished() if self._packed else self._batches
            stats = np.array(self._stats, np.int64).reshape(-1, STAT_COLUMNS)
            problems = tuple(self._problems)
            self.runs.append(Run(batches, stats, gap, problems, failure, self._on_kernel))
        self._packed, self._batches, self._stats, self._problems = None, [], [], []

    def _pack(self, batch: Any, empty: Callable[[int], Bytes]) -> bool:
        form, values = _taken_apart(batch)
        if form is None or (self._packed and form != self._packed.form):
            self._empty = None  # runs would be short if the form went on changing
            self.end_run()
            return False
        if not (self._packed and self._packed.add(values)):
            self.end_run()
            self._packed = _Packed(form, values, self._left, empty)
        return True


class _Packed:
    """Copies of batches, laid out as by a `Packer`. It has room for `count` like the `first`."""

    def __init__(
        self, form: Form, first: Iterable[Any], count: int, empty: Callable[[int], Bytes]
    ) -> None:
        self.form, self._empty = form, empty
        sizes = [value.nbytes for value in first if type(value) is np.ndarray]
        small = sum(size + 8 for size in sizes if size < LARGE_BYTES)
        self._buffers, self._used = [empty(small * (count + count // 8))], 0
        self._table: list[tuple[int, ...]] = []
        self._lists: list[Any] = []
        self.add(first)

    def add(self, values: Iterable[Any]) -> bool:
        """Returns whether there was room."""
        shared, used = self._buffers[0], self._used
        lines, lists, large = list[tuple[int, ...]](), [], list[Bytes]()
        for value in values:
            if type(value) is not np.ndarray:
                lists.append(value.copy() if type(value) is list else value)
                lines.append(_NO_ARRAY)
                continue
            shape, nbytes = value.shape, value.nbytes
            if nbytes >= LARGE_BYTES:
                number, offset = len(self._buffers) + len(large), 0
                large.append(self._buffer_with(value))
            else:
                number, offset = 0, used
                if (used := used + nbytes + -nbytes % 8) > len(shared):
                    return False
                np.ndarray(shape, value.dtype, shared, offset)[...] = value
            sizes = (*shape, 0, 0)[:_TABLE_AXES]
            lines.append((min(len(shape), _TABLE_AXES), *sizes, nbytes, number, offset))
        self._used = used
        self._table += lines
        self._lists += lists
        self._buffers += large
        return True

    def _buffer_with(self, array: NDArray[Any]) -> Bytes:
        if array.flags.c_contiguous and current_task().is_placed(array):  # by `batch_memory`
            return array.reshape(-1).view(np.uint8)
        buffer = self._empty(array.nbytes)
        np.ndarray(array.shape, array.dtype, buffer)[...] = array
        return buffer

    def finished(self) -> PackedBatches:
        kind, keys, *forms = self.form
        outputs = tuple(
            OutputSpec(key, Kind.VALUES, 0, form[0], form[2])
            if form
            else OutputSpec(key, Kind.NOTHING)
            for key, form in zip(keys, forms, strict=True)
        )
        listed = [output.key for output in outputs if output.kind == Kind.NOTHING]
        lists = {key: self._lists[place :: len(listed)] for place, key in enumerate(listed)}
        finish: Any = {dict: None, np.ndarray: itemgetter(0)}.get(kind, partial(values_as, kind))
        table = np.array(self._table, np.int64).reshape(-1, len(outputs), TABLE_COLUMNS)
        shared, *large = self._buffers
        if 2 * self._used < len(shared):  # a part is copied, and the rest is freed
            shared = shared[: self._used]
        return PackedBatches(outputs, table, (shared, *large), Completion(lists, finish))


def _taken_apart(batch: Any) -> tuple[Form | None, Iterable[Any]]:
    """A batch's form and values. It has a form if it is an array of numbers, or a dict, tuple or
    list of such arrays, of constants and of lists of text."""
    kind, keys = type(batch), tuple[Any, ...]()
    values = batch.values() if kind is dict else (batch,) if kind is np.ndarray else batch
    if kind in (dict, tuple, list, np.ndarray):
        keys = tuple(batch if kind is dict else range(len(values)))
    form: Form = [kind, keys]
    for value in values if keys else ():
        if (own := type(value)) is np.ndarray and value.ndim and value.dtype in CASTABLE:
            form.append((value.dtype, value.ndim, value.shape[_TABLE_AXES:]))
        elif own in _CONSTANTS or (own is list and {str}.issuperset(map(type, value))):
            form.append(None)
        else:
            return None, ()
    return form if any(form[2:]) else None, values
