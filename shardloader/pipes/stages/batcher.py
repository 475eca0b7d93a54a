"""Stages that make one element of many: batch and bucket."""

from collections.abc import Callable, Mapping, Sequence, Sized
from typing import Any, ClassVar

from shardloader.arguments import whole_number
from shardloader.batchify.structures import default_batchify
from shardloader.errors import ConfigError
from shardloader.ordering import permutation
from shardloader.pipes.errors import stray_stop
from shardloader.pipes.kinds import Batchify, IterPipe
from shardloader.pipes.nested import like
from shardloader.pipes.pipe import function, function_name, known_length
from shardloader.pipes.stages.transform import Transform, TransformCursor

BATCHES_A_BUFFER = 100  # enough that neighbours in sorted order are of nearly equal length


def stack(rows: list[Any]) -> Any:
    """The default batch, with tuples left as tuples: `unbatch` takes a list for a list of rows."""
    return _with_tuples(default_batchify(rows), rows[0])


def _with_tuples(batch: Any, row: Any) -> Any:
    if isinstance(row, tuple) and isinstance(batch, list | tuple):
        return like(row, map(_with_tuples, batch, row))
    if isinstance(row, dict) and isinstance(batch, dict):
        return {key: _with_tuples(part, row[key]) for key, part in batch.items()}
    return batch


class Batching:
    """What the batching stages of both kinds share."""

    settings: ClassVar[tuple[str, ...]] = ("size", "drop_last")

    def __init__(
        self, source: Any, size: int, batchify_fn: Batchify | None, drop_last: bool
    ) -> None:
        self.source = source
        self._set_batching(size, batchify_fn, drop_last)

    def _set_batching(self, size: int, batchify_fn: Batchify | None, drop_last: bool) -> None:
        self.size = whole_number(size, "a batch's size")
        self.batchify_fn = function(stack if batchify_fn is None else batchify_fn, "batchify_fn")
        self.drop_last = bool(drop_last)

    def batches_in(self, rows: int) -> int:
        return rows // self.size if self.drop_last else -(-rows // self.size)

    def make_batch(self, rows: list[Any]) -> Any:
        try:
            return self.batchify_fn(rows)
        except StopIteration as stop:
            raise stray_stop(stop) from stop

    def extra_repr(self) -> str:
        words = [str(self.size)]
        if self.batchify_fn is not stack:
            words.append(function_name(self.batchify_fn))
        return ", ".join(words + ["drop_last=True"] * self.drop_last)


class Batcher(Batching, Transform):
    def __len__(self) -> int:
        return self.batches_in(len(self.source))

    def split(self, count: int, epoch: int = 0, multiple: int = 1) -> Sequence[IterPipe[Any]]:
        pieces: Sequence[Any] = super().split(count, epoch, multiple * self.size)
        lengths = (known_length(piece.source) for piece in pieces[:-1])
        whole = all(length is not None and length % self.size == 0 for length in lengths)
        # Otherwise each split would drop rows of its own.
        return pieces if whole or not self.drop_last else [self]

    class Cursor(TransformCursor):
        def start(self) -> None:
            super().start()
            self.rows: list[Any] = []  # kept here, so that an error upstream loses none

        def next(self) -> Any:
            rows, size = self.rows, self.pipe.size
            for row in self.source:
                rows.append(row)
                if len(rows) == size:
                    break
            self.rows = []
            if not self.pipe.batches_in(len(rows)):
                raise StopIteration
            return self.pipe.make_batch(rows)


class Bucketer(Batcher):
    settings = ("size", "drop_last", "buffer_size", "seed")
    _shuffles = True

    def __init__(
        self,
        source: IterPipe[Any],
        size: int,
        length_fn: Callable[[Any], Any],
        batchify_fn: Batchify | None,
        drop_last: bool,
        buffer_size: int | None,
        seed: int | None,
    ) -> None:
        super().__init__(source, size, batchify_fn, drop_last)
        self.length_fn = function(length_fn, "bucket's length_fn")
        self.seed = self._resolve_seed(seed)
        if buffer_size is None:
            buffer_size = BATCHES_A_BUFFER * self.size
        if whole_number(buffer_size, "bucket's buffer_size") < self.size:
            raise ConfigError(f"buffer_size ({buffer_size}) must hold a batch of {self.size}")
        # Whole batches only, so that just one batch a pass is short.
        self.buffer_size = int(buffer_size - buffer_size % self.size)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, by {function_name(self.length_fn)}"

    class Cursor(TransformCursor):
        transient = ("level",)

        def start(self) -> None:
            super().start()
            self.pool: list[tuple[Any, Any]] = []
            self.batches: list[list[Any]] = []
            self.held = 0
            self.level = self.gauge("bucket", self.pipe.buffer_size)

        def next(self) -> Any:
            if not self.batches:
                self._fill()
            if not self.batches:
                raise StopIteration
            rows = self.batches.pop()
            self.held -= len(rows)
            self.level.set(self.held)
            return self.pipe.make_batch(rows)

        def _fill(self) -> None:
            pipe = self.pipe
            for row in self.source:
                self.pool.append((pipe.length_fn(row), row))
                if len(self.pool) == pipe.buffer_size:
                    break
            pool, self.pool = self.pool, []
            if pool and pipe.length_fn is len:
                _check_lengths(pool, first=self.source.delivered == len(pool))
            # Drop before sorting, or the longest rows would always be the ones to go.
            del pool[pipe.batches_in(len(pool)) * pipe.size :]
            rows = [row for _, row in sorted(pool, key=lambda entry: entry[0])]
            seed = self.seed_for("bucket", pipe.seed, self.source.delivered)
            starts = (permutation(seed, pipe.batches_in(len(rows))) * pipe.size).tolist()
            self.batches = [rows[start : start + pipe.size] for start in starts]
            self.held = len(rows)
            self.level.set(self.held)


def _check_lengths(pool: list[tuple[int, Any]], first: bool) -> None:
    """Refuse rows whose `len` counts their fields. A tuple or a list may also hold tokens, so it
    is refused only if all of the `first` pool are equally long, and a field of theirs is not."""
    size, row = pool[0]
    names = list(row) if isinstance(row, Mapping) else []
    fields = isinstance(row, tuple) or (isinstance(row, list) and len(set(map(type, row))) > 1)
    if first and fields and all(n == size and type(other) is type(row) for n, other in pool):
        for place, field in enumerate(zip(*(other for _, other in pool), strict=True)):
            sized = (
                part for part in field if isinstance(part, Sized) and getattr(part, "ndim", True)
            )
            names += [place] * (len(set(map(len, sized))) > 1)
    if names:
        raise ConfigError(
            f"the len() of a {type(row).__name__} counts its fields, so bucket needs a length_fn "
            f"such as lambda row: len(row[name]), with a name among {names!r:.200}"
        )
