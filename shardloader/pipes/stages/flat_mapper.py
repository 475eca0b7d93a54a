"""Stages that make many elements of one: flat_map and unbatch."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from shardloader.errors import DataError
from shardloader.pipes import cursor
from shardloader.pipes.kinds import IterPipe
from shardloader.pipes.nested import maker, parts
from shardloader.pipes.pipe import function, function_name
from shardloader.pipes.readable import Readable
from shardloader.pipes.stages.field_lists import (
    EITHER,
    FIELDS,
    ROWS,
    check_rows,
    fields_in_tuples,
    lists_of,
)
from shardloader.pipes.stages.sources.iterable import SLICEABLE, in_fixed_order
from shardloader.pipes.stages.sources.replay import skip
from shardloader.pipes.stages.transform import Transform, TransformCursor


class FlatMapper(Transform):
    def __init__(self, source: IterPipe[Any], fn: Callable[[Any], Iterable[Any]]) -> None:
        self.source, self.fn = source, function(fn, "flat_map's fn")

    def extra_repr(self) -> str:
        return function_name(self.fn)

    class Cursor(TransformCursor):
        def start(self) -> None:
            super().start()
            self.item: Any = None
            self._enter(())

        def _enter(self, group: Any) -> None:
            del self._opened[1:]
            group = in_fixed_order(group)
            self.inner: Iterator[Any] = (
                self.open(group) if isinstance(group, Readable) else iter(group)
            )
            self.group, self.taken = group, 0
            self.failed: list[int] = []

        def next(self) -> Any:
            while True:
                self.taken += 1  # first, since an error takes up a place too
                for element in self.inner:
                    return element
                try:
                    self.item = next(self.source)
                    self._enter(self.pipe.fn(self.item))
                except BaseException:
                    self._enter(())
                    raise

        def _failed(self, error: Exception) -> None:
            if self.taken:  # otherwise it came from the input, or from the call of `fn`
                self.failed.append(self.taken - 1)
            super()._failed(error)

        def get_state(self) -> dict[str, Any]:
            if isinstance(self.inner, cursor.Cursor):
                return {"source": self.source, "inner": self.inner}
            if isinstance(self.group, SLICEABLE):
                return {"source": self.source, "rest": self.group[self.taken :]}
            # A generator cannot be saved, but it can be made again.
            place = {"item": self.item, "taken": self.taken, "failed": self.failed}
            return {"source": self.source, **place}

        def set_state(self, state: dict[str, Any]) -> None:
            if "inner" in state:
                self.inner = state["inner"]
            elif "rest" in state:
                self._enter(state["rest"])
            else:
                self.item = state["item"]
                self._enter(self.pipe.fn(self.item))
                self.taken, self.failed = state["taken"], state["failed"]
                self.inner = skip(self.inner, self.taken, self.failed, self.pipe)


class Unbatcher(FlatMapper):
    def __init__(self, source: IterPipe[Any]) -> None:
        self.source = source

    def fn(self, batch: Any) -> list[Any]:
        if (lists := lists_of(self.source)) == FIELDS:
            batch = fields_in_tuples(batch)
        elif lists != ROWS and type(batch) is list:
            check_rows(batch, lists == EITHER)
        return rows_of(batch)

    def extra_repr(self) -> str:
        return ""


def as_dict(batch: Any) -> Any:
    """A table or any mapping as a dict of its columns. Iterating it would give no rows."""
    if isinstance(batch, Mapping):
        return batch if isinstance(batch, dict) else dict(batch)
    if hasattr(batch, "to_pydict"):
        return batch.to_pydict()
    if hasattr(batch, "columns") and hasattr(batch, "shape"):
        return {name: batch[name].to_numpy() for name in batch.columns}
    return batch


def rows_of(batch: Any) -> list[Any]:
    batch = batch if type(batch) in (dict, list) else as_dict(batch)
    if isinstance(batch, dict | tuple):
        fields = [rows_of(part) for part in parts(batch)]
        if len({len(rows) for rows in fields}) > 1:
            keys = batch if isinstance(batch, dict) else itertools.count()
            sizes = {key: len(rows) for key, rows in zip(keys, fields, strict=False)}
            raise DataError(f"the fields of a batch must have equal numbers of rows, not {sizes}")
        return list(map(maker(batch), zip(*fields, strict=True)))
    if not isinstance(batch, list) and not len(getattr(batch, "shape", ())):
        raise DataError(
            f"a batch is a list, an array, or dicts and tuples of those, not {batch!r:.80}"
        )
    return list(batch)
