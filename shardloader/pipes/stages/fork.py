"""Stages with several readers: fork and demux, and their children."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from shardloader.arguments import MOST_PARTS, whole_number
from shardloader.errors import DataError
from shardloader.outputs.trees import map_leaves
from shardloader.pipes import cursor
from shardloader.pipes.errors import Raised, deliver
from shardloader.pipes.kinds import IterPipe
from shardloader.pipes.pipe import function, function_name
from shardloader.pipes.stages.shared_pass import PassTable, SharedPass
from shardloader.pipes.stages.transform import OneToOne, Transform, TransformCursor

_IMMUTABLE = (int, float, complex, str, bytes, type(None), np.number, np.bool_)


class Hub(Transform):
    """The stage that the children of a fork or demux read. A `SharedPass` has one cursor on it."""

    settings = ("n",)
    splittable = False
    keeps_elements = True

    def __init__(self, source: IterPipe[Any], n: int, buffer_size: int | None) -> None:
        self.source, self.n = source, whole_number(n, "the number of children", most=MOST_PARTS)
        if buffer_size is not None:
            buffer_size = whole_number(buffer_size, "buffer_size, unless it is None,")
        self.buffer_size = buffer_size

    def children(self) -> tuple[IterPipe[Any], ...]:
        return tuple(Child(self, index) for index in range(self.n))

    def route(self, item: Any, asker: int) -> tuple[Iterable[int], Any]:
        """The children that get what this stage's cursor gave, and what they get."""
        raise NotImplementedError

    def hand_out(self, item: Any) -> Any:
        return item


class Fork(Hub, OneToOne):
    def __init__(self, source: IterPipe[Any], n: int, buffer_size: int | None, copy: bool) -> None:
        super().__init__(source, n, buffer_size)
        self.copy = copy

    def extra_repr(self) -> str:
        return f"{self.n}, buffer_size={self.buffer_size}" + ", copy=True" * bool(self.copy)

    def route(self, item: Any, asker: int) -> tuple[Iterable[int], Any]:
        return range(self.n), item

    def hand_out(self, item: Any) -> Any:
        # No child gets the original, so none can change what waits for another.
        if isinstance(item, _IMMUTABLE):
            return item
        return _copied(item, "element") if self.copy else map_leaves(_guarded, item, "element")

    class Cursor(TransformCursor):
        def next(self) -> Any:
            return next(self.source)


def _guarded(leaf: Any, name: str) -> Any:
    if isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
        view = leaf.view()
        view.flags.writeable = False
        return view
    return leaf if isinstance(leaf, _IMMUTABLE) else _copied(leaf, name)


def _copied(value: Any, name: str) -> Any:
    try:
        return copy.deepcopy(value)
    except TypeError as error:
        raise DataError(
            f"{name} cannot be copied for each child of a fork ({error}); "
            "fork plain data, and make such objects after the fork"
        ) from None


class Demux(Hub):
    def __init__(
        self, source: IterPipe[Any], n: int, classify: Callable[[Any], Any], buffer_size: int | None
    ) -> None:
        super().__init__(source, n, buffer_size)
        self.classify = function(classify, "demux's classify")

    def extra_repr(self) -> str:
        return f"{self.n}, {function_name(self.classify)}, buffer_size={self.buffer_size}"

    def route(self, item: Any, asker: int) -> tuple[Iterable[int], Any]:
        if type(item) is Raised:  # nobody knows whose it would have been
            return [asker], item
        index, element = item
        return [] if index is None else [index], element

    class Cursor(TransformCursor):
        def next(self) -> Any:
            item = next(self.source)
            index = self.pipe.classify(item)
            if index is None:
                return None, item
            if not (isinstance(index, int | np.integer | np.bool_) and 0 <= index < self.pipe.n):
                raise DataError(
                    f"classify must give None or an integer from 0 to {self.pipe.n - 1}, "
                    f"not {index!r:.80}"
                )
            return int(index), item


class Child(OneToOne):
    settings = ("index",)
    splittable = False
    keeps_elements = True
    source: Hub

    def __init__(self, hub: Hub, index: int) -> None:
        self.source, self.index = hub, index

    def extra_repr(self) -> str:
        return str(self.index)

    @property
    def _hub(self) -> Hub:
        return self.source

    def _is_awaited(self) -> bool:
        """Whether a sibling has begun a pass that this child has yet to read."""
        table: PassTable | None = self.source._cache.get("passes")
        return table is not None and table.awaits(self.index)

    class Cursor(cursor.Cursor[Any]):
        pipe: "Child"

        def start(self) -> None:
            self._read_from(self._pass_table().join(self.pipe, self.epoch, self._scope))

        def next(self) -> Any:
            return self.pipe.source.hand_out(deliver(self.shared.take(self.pipe.index)))

        def get_state(self) -> dict[str, Any]:
            return self.shared.home(self.pipe.index).snapshot()

        def set_state(self, state: dict[str, Any]) -> None:
            self.shared.leave(self.pipe.index)
            self._read_from(self._pass_table().rejoin(self.pipe, state, self._scope))

        def _pass_table(self) -> PassTable:
            hub, probe = self.pipe.source, self._scope.probe
            if probe is not None:
                return probe.setdefault(id(hub), PassTable())  # type: ignore[no-any-return]
            return hub._cache.setdefault("passes", PassTable())  # type: ignore[no-any-return]

        def _read_from(self, shared: SharedPass) -> None:
            self.shared, index = shared, self.pipe.index
            self.on_close(lambda: shared.leave(index))

        def _upstream(self) -> Sequence[cursor.Cursor[Any]]:
            return [self.shared.home(self.pipe.index).hub]
