"""`Recipe`, which turns a window's lengths and its `Shuffle` into `Batches`.

A table of lengths is int64[rows, fields], with one field for each in `by`. A histogram is such a
table with a count for each line; lines may repeat.
"""

import dataclasses
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from shardloader.arguments import copy_with, whole_number
from shardloader.columns.column import Ints, offsets_of
from shardloader.columns.gather import round_up
from shardloader.columns.kernel import kernel
from shardloader.columns.layout import COUNT, FIRST
from shardloader.errors import ConfigError, DataError
from shardloader.ordering import derive_seed, resolve_seed
from shardloader.plan.recipes.datasets import dataset_columns, dataset_groups

Names = str | Sequence[str] | None
By = Names | Callable[[Mapping[str, Any]], Any]
Group = str | Callable[[Mapping[str, Any]], Any] | None
Last = Literal["keep", "drop", "pad"]
TooLong = Literal["error", "truncate", "drop"]
#: The field that says which tokens count in a loss. It is as long as the tokens.
LOSS_MASK = "loss_mask"


class Sizes(NamedTuple):
    """Into how many parts each batch of a window can be divided: its rows, or with `Concat` its
    tokens, of which `line` fill a line."""

    units: Ints
    line: int = 1


@dataclass(frozen=True)
class Batches:
    """Batch b is `rows[starts[b]:starts[b] + sizes[b]]`."""

    rows: Ints
    starts: Ints
    sizes: Ints
    widths: Ints | None = None  # [batches, fields], where a recipe fixes them
    lines: Ints | None = None  # for each of `rows`, its line in a packed batch
    cuts: Ints | None = None  # for each of `rows`, the part of it there; see columns/layout.py

    @classmethod
    def consecutive(
        cls,
        rows: Ints,
        sizes: Ints,
        widths: Ints | None = None,
        lines: Ints | None = None,
        cuts: Ints | None = None,
    ) -> "Batches":
        return cls(rows, offsets_of(sizes)[:-1], sizes, widths, lines, cuts)

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def bounds(self) -> Ints:
        """Where each batch begins and ends, if they are consecutive."""
        return offsets_of(self.sizes)

    def pick(self, which: Ints | slice | NDArray[np.bool_]) -> "Batches":
        widths = None if self.widths is None else self.widths[which]
        return replace(self, starts=self.starts[which], sizes=self.sizes[which], widths=widths)

    def run(self, first: int, last: int) -> "Batches":
        """Those batches, consecutive."""
        part = self.pick(slice(first, last))
        places, starts = np.empty(part.sizes.sum(), np.int64), np.array(part.starts, np.int64)
        kernel.look_up(starts, bounds := offsets_of(part.sizes), None, places)
        lines = None if self.lines is None else self.lines[places]
        cuts = None if self.cuts is None else self.cuts[places]
        return Batches(self.rows.take(places), bounds[:-1], part.sizes, part.widths, lines, cuts)

    def divided(self, boundaries: tuple[int, ...]) -> "Batches":
        """These batches, with a new one from each of those places in their rows on."""
        if not boundaries:
            return self
        whole = self.run(0, len(self))
        # Only if a shard has changed is one outside. The window's batches are then too few.
        inside = [place for place in boundaries if place < len(whole.rows)]
        starts = np.sort(np.array([*whole.starts, *inside], np.int64))
        parts = whole.pick(whole.starts.searchsorted(starts, "right") - 1)
        sizes = np.diff(starts, append=len(whole.rows))
        lines = None if whole.lines is None else whole.lines - np.repeat(whole.lines[starts], sizes)
        return replace(parts, starts=starts, sizes=sizes, lines=lines)

    def keeping(self, keep: NDArray[np.bool_]) -> "Batches":
        """Consecutive batches without some of their rows. A batch may become empty."""
        sizes = np.diff(offsets_of(keep)[self.bounds])
        lines = None if self.lines is None else self.lines[keep]
        cuts = None if self.cuts is None else self.cuts[keep]
        return Batches.consecutive(self.rows[keep], sizes, self.widths, lines, cuts)

    def already_cut(self) -> "Batches":
        """These batches, for columns that hold only the parts of their rows."""
        cuts = None if self.cuts is None else self.cuts.copy()
        if cuts is not None:
            cuts[:, FIRST], cuts[:, COUNT] = 0, sys.maxsize
        return replace(self, cuts=cuts)


@dataclass(frozen=True)
class Shuffle:
    """Without a seed nothing is shuffled. With several `shares`, the window's rows come from that
    many sources, one after another, and are spread evenly among each other. `boundaries` divide
    its batches; see plan/division.py."""

    seed: int | None = None
    shares: tuple[int, ...] = ()
    boundaries: tuple[int, ...] = ()

    def of(self, what: str, count: int) -> Ints:
        self._deal(what, order := np.empty(count, np.int64))
        return order

    def rows(self, count: int) -> Ints:
        if len(self.shares) < 2:
            return self.of("rows", count)
        rows = np.empty(count, np.int64)
        kernel.spread(np.array(self.shares, np.int64), self.by_source(), rows)
        return rows

    def by_source(self) -> Ints:
        """The rows of one source after another, counted within each."""
        rows = np.empty(sum(self.shares), np.int64)
        for source, own in enumerate(np.split(rows, np.cumsum(self.shares)[:-1])):
            self._deal(f"source {source}", own)
        return rows

    def grouped(self, groups: Ints, kinds: int) -> tuple[Ints, Ints]:
        """The rows by rising group, and how many are in each of the groups below `kinds`."""
        out = np.empty(len(groups), np.int64)
        groups = groups if groups.itemsize == 1 else groups.astype(np.int64, copy=False)
        rows = self.rows(len(groups)) if len(self.shares) > 1 else None
        return out, self._deal("rows", out, groups, kinds, rows)

    def _deal(
        self, what: str, out: Ints, groups: Any = None, kinds: int = 1, rows: Ints | None = None
    ) -> Ints:
        """Put the rows into `out` by group, shuffled or as in `rows`. Returns the groups' sizes."""
        shuffles = self.seed is not None and rows is None
        generator = np.random.PCG64(derive_seed(self.seed or 0, what)) if shuffles else None
        kernel.deal(groups, rows, generator, counts := np.empty(kinds, np.int64), out)
        return counts


class PlannedBatches:
    """Batches as lists of rows."""

    def __init__(self, batches: Batches, rows: int) -> None:
        self.batches = batches
        self.dropped = rows - int(batches.sizes.sum())

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[list[int]]:
        flat = self.batches.run(0, len(self))
        return (flat.rows[a:b].tolist() for a, b in pairwise(flat.bounds.tolist()))


class Recipe(ABC):
    """Only the constructors and calling are public."""

    _by_length: ClassVar[bool] = True
    #: Whether batches are padded to their room, where they have one, or only to their rows.
    _fills_room: ClassVar[bool] = True
    #: Whether a row may go on in the next batch.
    _splits_rows: ClassVar[bool] = False
    #: Whether short batches are padded in spite of `last="drop"`.
    _keeps_shape = False
    #: For `Rows`. Where it is set, the table of lengths has the number of each row's group.
    group: Group = None
    round_to: int
    by: By
    last: Last
    too_long: TooLong

    def _fitted(self, lengths: Ints, counts: Ints) -> Self:
        """This recipe, with whatever it takes from the whole corpus's histogram."""
        return self

    def _limit(self, fields: int) -> Ints | None:
        """The lengths to which a row that is too long is cut."""
        return None

    def _exceeds(self, lengths: Ints) -> NDArray[np.bool_] | None:
        """Which rows are too long; None if none can be."""
        limit = self._limit(lengths.shape[1])
        return None if limit is None else np.asarray((lengths > limit).any(axis=1))

    @abstractmethod
    def _count_batches(self, lengths: Ints, counts: Ints) -> tuple[int, int]:
        """The batches that rows which fit make, and how many of the rows they hold."""

    @abstractmethod
    def _arrange(self, lengths: Ints, shuffle: Shuffle) -> Batches:
        """Those batches."""

    def _room(self, batches: Batches, field: int) -> Ints | None:
        """The greatest width that each batch may have."""
        return None

    def _full_size(self) -> int | None:
        """The rows that every batch is filled up to."""
        return getattr(self, "size", None) if self.last == "pad" or self._keeps_shape else None

    def _keeping_shape(self) -> Self:
        """With `last="drop"` all batches are full, and so must be the parts that `tail="split"`
        makes of some."""
        return copy_with(self, _keeps_shape=True)

    def _count(self, lengths: Ints, counts: Ints) -> tuple[int, int]:
        """The batches of a window with this histogram, and its rows that are dropped. Rows that
        are too long and skipped are counted as such instead."""
        fitting, kept = self._fitting(lengths)
        own = counts if kept is None else counts[kept]
        batches, rows = self._count_batches(fitting, own)
        return batches, int((own if self.too_long == "error" else counts).sum()) - rows

    def _cut(self, lengths: Ints, shuffle: Shuffle) -> Batches:
        """The batches of a window. Whoever wants an error for long rows must check first."""
        fitting, kept = self._fitting(lengths)
        if kept is None:
            return self._arrange(fitting, shuffle).divided(shuffle.boundaries)
        shares = np.diff(np.searchsorted(kept, np.cumsum([0, *shuffle.shares])))
        batches = self._arrange(fitting, Shuffle(shuffle.seed, tuple(shares.tolist())))
        return replace(batches, rows=kept[batches.rows]).divided(shuffle.boundaries)

    def _sizes(self, lengths: Ints, seed: int | None) -> Sizes:
        """Of a window's batches, which do not depend on the order of `lengths`."""
        return Sizes(self._cut(lengths, Shuffle(seed)).sizes)

    def _truncated(self, lengths: Ints) -> Ints | None:
        """How many items each row loses to `too_long="truncate"`; None if no row loses any."""
        over = self._exceeds(lengths) if self.too_long == "truncate" else None
        if over is None or not over.any():
            return None
        long, lost = lengths[over], np.zeros(len(lengths), np.int64)
        lost[over] = np.maximum(long - self._room_of_long(long), 0).sum(axis=1)
        return lost

    def _room_of_long(self, lengths: Ints) -> Any:
        """The widths of the batches that rows go to which are too long, and are truncated."""
        return self._limit(lengths.shape[1])

    def _fitting(self, lengths: Ints) -> tuple[Ints, Ints | None]:
        over = self._exceeds(lengths)
        if over is None or not over.any():
            return lengths, None
        if self.too_long == "truncate":
            cut = np.minimum(lengths, self._limit(lengths.shape[1]))  # type: ignore[arg-type]
            return (cut if lengths.shape[1] == 1 else np.where(over[:, None], cut, lengths)), None
        return lengths[~over], np.flatnonzero(~over)

    def _refuse_long(self, lengths: Ints, names: Sequence[str], first_row: int = 0) -> None:
        over = self._exceeds(lengths)
        if self.too_long == "error" and over is not None and over.any():
            row = int(over.argmax())
            sizes = " and ".join(
                f"{length:,} in field {name!r}"
                for name, length in zip(names, lengths[row].tolist(), strict=True)
            )
            choices = '"drop"' if callable(self.by) else '"truncate" or "drop"'
            raise DataError(
                f"row {first_row + row} has length {sizes}, too long for {self!r}; "
                f"give it more room, or pass too_long={choices}"
            )

    def __call__(
        self, dataset: Any, shuffle: bool = False, seed: int | None = None
    ) -> PlannedBatches:
        """The batches of a dataset, as lists of rows. This makes a recipe a `batch_sampler_fn`."""
        self._check_as_sampler()
        lengths = self._dataset_lengths(dataset)
        fitted = self._fitted(lengths, np.ones(len(lengths), np.int64))
        batches = fitted._cut(lengths, Shuffle(resolve_seed(seed) if shuffle else None))
        return PlannedBatches(batches, len(lengths))

    def _dataset_lengths(self, dataset: Any) -> Ints:
        if self.group is not None:
            return dataset_groups(dataset, self.group)
        if not self._by_length:
            return np.empty((len(dataset), 0), np.int64)
        if callable(self.by):
            raise ConfigError(
                f"{self!r} has a function as by, which only sl.load can run; name a ragged field"
            )
        if len(dataset) == 0:
            return np.empty((0, len(self.by) if isinstance(self.by, tuple) else 1), np.int64)
        columns = dataset_columns(dataset)
        names = choose_by(self.by, [n for n, own in columns.items() if own.type.kind == "ragged"])
        lengths = np.stack([columns[name].lengths() for name in names], axis=1)
        self._refuse_long(lengths, names)
        return lengths

    def _check_as_sampler(self) -> None:
        if self.last == "pad" or self.too_long == "truncate":
            raise ConfigError(
                f"{self!r} changes rows, which a batch_sampler_fn cannot do; use it with sl.load"
            )

    def _check_settings(self, *sizes: str) -> None:
        """`sizes` are the names of those that must be whole numbers."""
        for name in sizes:
            if (value := getattr(self, name)) is not None or not name.startswith("max_"):
                what = "the batch size" if name == "size" else name
                object.__setattr__(self, name, whole_number(value, what))
        one_of(self.last, "last", ("keep", "drop", "pad"))
        one_of(self.too_long, "too_long", ("error", "truncate", "drop"))
        if callable(self.by):
            self._refuse_measure("a function")
        if self.by is None or isinstance(self.by, str) or callable(self.by):
            return
        names = tuple(self.by) if isinstance(self.by, Iterable) else ()
        if not names or not all(isinstance(name, str) for name in names):
            raise ConfigError(
                f"by must be a field's name, a tuple of names or a function, not {self.by!r}"
            )
        object.__setattr__(self, "by", names)

    def _needs_items(self) -> str | None:
        """The setting, if any, that cuts or lays out the items of the fields in `by`."""
        return 'too_long="truncate"' if self.too_long == "truncate" else None

    def _refuse_measure(self, what: str) -> None:
        """`by` is `what`: a number for each row, which is not the length of a field."""
        if setting := self._needs_items():
            raise ConfigError(
                f"{setting} needs the lengths of a ragged field, but by is {what}; "
                "name such a field in by, or use Buckets or Budget without that"
            )

    def __repr__(self) -> str:
        """Checkpoints hold this text. Leaving defaults out lets arguments be added later."""
        shown = []
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            value = getattr(self, field.name)
            if field.default is dataclasses.MISSING:
                shown.append(repr(value))
            elif callable(value):  # its own text has an address, which differs among ranks
                shown.append(f"{field.name}=<function>")
            elif field.repr and value != field.default:
                shown.append(f"{field.name}={value!r}")
        return f"{type(self).__name__}({', '.join(shown)})"


def one_of(value: Any, name: str, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ConfigError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")


def choose_by(by: str | Sequence[str] | None, ragged: Sequence[str]) -> tuple[str, ...]:
    """The fields whose lengths count. `by=None` is a loss mask only if nothing else is ragged."""
    known = ", ".join(map(repr, ragged))
    if not ragged:
        raise ConfigError(
            "this recipe groups rows by length, but no field is ragged; batch by a number of rows"
        )
    if by is None:
        ragged = [name for name in ragged if name != LOSS_MASK] or ragged
        if len(ragged) > 1:
            raise ConfigError(f"several fields are ragged ({known}); say which count, with by=...")
        return tuple(ragged)
    names = (by,) if isinstance(by, str) else tuple(dict.fromkeys(by))
    for name in names:
        if name not in ragged:
            raise ConfigError(f"by={name!r} is not a ragged field; those are {known}")
    return names


def padding_share(recipe: Recipe, values: Ints, counts: Ints) -> float:
    """The share of padding in shuffled batches of one field, estimated on a window's worth."""
    total = int(np.sum(counts))
    rows = min(total, 1 << 20)
    picks = (np.arange(rows) + 0.5) * (total / max(rows, 1))
    lengths = np.asarray(values, np.int64)[np.searchsorted(np.cumsum(counts), picks), None]
    fitted = recipe._fitted(lengths, np.ones(rows, np.int64))
    batches = fitted._cut(lengths, Shuffle(0))
    batches = batches.run(0, len(batches))
    if not len(batches):
        return 0.0
    limit = fitted._limit(1)
    used = lengths[batches.rows, 0] if batches.cuts is None else batches.cuts[:, COUNT]
    used = used if limit is None else np.minimum(used, limit)
    widths = fitted._room(batches, 0) if fitted._fills_room else None
    if widths is None:
        widths = round_up(np.maximum.reduceat(used, batches.starts), fitted.round_to)
    cells = int((widths * (fitted._full_size() or batches.sizes)).sum())
    return 1 - int(used.sum()) / cells if cells else 0.0


def count_groups(counts: Ints, size: int, last: Last) -> tuple[int, int]:
    """The batches and rows of `cut_groups`."""
    if last == "drop":
        batches = int((counts // size).sum())
        return batches, batches * size
    return int((-(-counts // size)).sum()), int(counts.sum())


def cut_groups(counts: Ints, size: int, last: Last) -> tuple[Ints, Ints, Ints]:
    """Cut consecutive groups of rows into batches: each batch's start, size and group."""
    batches = counts // size if last == "drop" else -(-counts // size)
    group = np.repeat(np.arange(len(counts)), batches)
    within = (np.arange(len(group)) - (np.cumsum(batches) - batches)[group]) * size
    starts = (np.cumsum(counts) - counts)[group] + within
    return starts, np.minimum(counts[group] - within, size), group
