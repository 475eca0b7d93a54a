"""`Select`, `Weighted` and `split`: some of a source's rows, with nothing copied."""

import math
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardloader.arguments import MOST_ROWS, is_finite, whole_number
from shardloader.columns.dtypes import as_array
from shardloader.errors import ConfigError
from shardloader.formats.info import ReadOptions
from shardloader.ordering import derive_seed
from shardloader.plan import splits
from shardloader.plan.choices import Choice, Draws, Mask, Subset
from shardloader.sources.column_functions import RowValues, StoredFields
from shardloader.sources.holders import instance_of, is_array
from shardloader.sources.kinds import SourceLike
from shardloader.sources.listing import list_source, reusable
from shardloader.sources.mix import Mix
from shardloader.sources.source import Contents, Source

_OVERLAP = (
    "the rows of this source overlap, so this split would put the same values into several parts"
)


@dataclass(frozen=True, eq=False)
class Select(Source):
    """Some rows of a source, in the source's order. Nothing is copied or rewritten.

    `load` chooses the rows, so a later change to `where` or to the data needs a new loader.

    Args:
        source: Any source but a `Mix` or `Weighted`, whose rows repeat.
        where: A slice, row numbers, a mask of booleans, the name of a boolean field, or a function
            from a mapping of columns to such a mask. It gets `<field>_length` for ragged fields,
            and a row's value may depend on that row alone.

    Raises:
        ConfigError: From `load`, if no row is chosen, a row is named twice or out of range, or
            `where` does not give one boolean a row.

    Example:
        >>> good = sl.Select("shards", lambda c: (c["score"] > 3) & (c["ids_length"] < 512))
        >>> loader = sl.load(good, sl.Buckets(64), shuffle=True)
    """

    source: SourceLike
    where: Any

    def __post_init__(self) -> None:
        object.__setattr__(self, "source", _without_repeats(self.source, "Select"))
        if isinstance(self.where, Iterator | Set):
            object.__setattr__(self, "where", list(self.where))
        _check_labels(self.source, self.where, "Select's `where`")

    def _contents(self, options: ReadOptions) -> Contents:
        inner = list_source(self.source, options, selected=True)
        return replace(inner, choose=partial(self._choose, inner))

    def _choose(self, inner: Contents, fields: StoredFields, seed: int) -> Choice:
        within, rows = _rows_of(inner, fields, seed)
        if within is None and isinstance(self.where, Subset) and self.where.stored == rows:
            return self.where
        subset = Subset.empty(fields.rows)
        for own, mask in _masks(self.where, fields, within, rows):
            subset.add(own.first, own.spread(mask))
        if not subset.rows:
            raise ConfigError(
                f"Select chose none of the source's {rows:,} rows; change its `where`"
            )
        return subset


@dataclass(frozen=True, eq=False)
class Weighted(Source):
    """A source whose rows come more or less often, such as to balance classes.

    In each epoch a row comes its expected number of times, rounded up or down anew. A loader keeps
    the weights that it was made with, and refuses to begin a loop once their array has changed.

    Args:
        source: Any source but a `Mix` or `Weighted`.
        weight: The name of a numeric field, an array with a value for each row, or a column
            function, as for `Select`. Only the ratios matter.
        rows: The rows of an epoch; by default as many as the source has.

    Raises:
        ConfigError: From `load`, if a weight is negative or not finite, if all are 0, or if there
            is not one for each row.

    Example:
        >>> balanced = sl.Weighted("shards", lambda c: np.where(c["label"] == 1, 9.0, 1.0))
        >>> loader = sl.load(balanced, 256, shuffle=True)
    """

    source: SourceLike
    weight: Any
    rows: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "source", _without_repeats(self.source, "Weighted"))
        _check_labels(self.source, self.weight, "the weight")
        if self.rows is not None:
            object.__setattr__(self, "rows", whole_number(self.rows, "rows", most=MOST_ROWS))

    def _contents(self, options: ReadOptions) -> Contents:
        inner = list_source(self.source, options)
        return replace(inner, choose=partial(self._choose, inner))

    def _choose(self, inner: Contents, fields: StoredFields, seed: int) -> Choice:
        within, rows = _rows_of(inner, fields, seed)
        weights, found = np.zeros(fields.rows), _weights(self.weight, fields, within, rows)
        for own, values in fields.numbers(found, "the weight"):
            weights[own.first : own.first + own.count] = own.spread(values)
        if not weights.any():
            raise ConfigError("every weight of this Weighted is 0; at least one must be above it")
        draws = Draws.of(weights, self.rows or rows, derive_seed(seed, "draws"))
        draws.weights = self.weight if is_array(self.weight) else None
        return draws


def split(
    source: SourceLike,
    shares: Mapping[str, float],
    *,
    seed: int = 0,
    group: str | None = None,
    stratify: str | None = None,
) -> dict[str, Select]:
    """Divide a source's rows at random, in the same way on every rank and machine.

    The parts are fixed by this call, whatever changes later in the data or in a `Select`'s mask.

    Args:
        source: Any source but a `Mix` or `Weighted`, whose rows repeat.
        shares: Each part's name and share of the rows. They add up to 1.
        seed: Decides which rows go where.
        group: A field. Rows with the same value stay together, so shares are only as exact as the
            groups' sizes allow.
        stratify: A field, each of whose values is divided in those shares.

    Returns:
        A source for each name. They have no row in common, and together they have every row.

    Raises:
        ConfigError: The shares do not add up to 1, a part would be empty, or a field is missing.
        DataError: A shard cannot be read.

    Example:
        >>> parts = sl.split("shards", {"train": 0.9, "val": 0.1}, group="user")
        >>> train = sl.load(parts["train"], 256, shuffle=True)
    """
    source, values = _without_repeats(source, "split"), _checked_shares(shares)
    seed = whole_number(seed, "seed", -(1 << 64), np.inf)
    for argument, name in (("group", group), ("stratify", stratify)):
        if not (name is None or isinstance(name, str) or callable(name)):
            raise ConfigError(
                f"{argument} must be the name of one field, not {name!r:.60}; for a dataset, give "
                "the values a name as in sl.Items(dataset, user=values)"
            )
    contents, options = list_source(source, ReadOptions()), ReadOptions(fields=())
    infos = [shard.info or shard.described(options).info for shard in contents.shards]
    fields = StoredFields(contents.shards, infos, options)
    within, rows = _rows_of(contents, fields, 0)
    groups, strata = (
        None if name is None or not rows else fields.codes(name, within, f"{argument}={name!r}")
        for argument, name in (("group", group), ("stratify", stratify))
    )
    if contents.inseparable == "":
        raise ConfigError(f"{_OVERLAP}; cut it into ranges with sl.Select and slices")
    if (unit := contents.inseparable) and group != unit:
        together = np.diff(fields.codes(unit, within, unit)) == 0 if groups is not None else None
        if groups is None or np.diff(groups)[together].any():
            raise ConfigError(
                f'{_OVERLAP}; pass group="{unit}", or cut by "_position" with sl.Select'
            )
    plain = groups is None and strata is None
    lots = splits.dealt(values, rows, seed) if plain else None
    parts, start = [Subset.empty(rows) for _ in values], 0
    for lot in lots or [splits.assign(values, rows, seed, groups, strata)]:
        for number, part in enumerate(parts):
            part.add(start, lot == number)
        start += len(lot)
    for name, part in zip(shares, parts, strict=True):
        if not part.rows:
            whole = f"{rows:,} rows" if groups is None else f"{groups.max() + 1:,} groups"
            raise ConfigError(f"split: {name!r} would get none of the {whole}; use larger shares")
    if within:  # Were they chosen again for each part, a changed mask would make parts overlap.
        source = Select(_innermost(source), within)
    return {name: Select(source, part) for name, part in zip(shares, parts, strict=True)}


def _rows_of(contents: Contents, fields: StoredFields, seed: int) -> tuple[Choice | None, int]:
    """The stored rows that a source takes, or None if it takes each once, and their number."""
    choice = contents.choose(fields, seed) if contents.choose else None
    return choice, choice.rows if choice else fields.rows


def _masks(where: Any, fields: StoredFields, within: Choice | None, rows: int) -> RowValues:
    if not (callable(where) or isinstance(where, str)):
        yield from _in_ranges(_mask_reader(where, rows, fields.skipped), fields, within)
        return
    for own, mask in fields.evaluate(where, within, "Select's `where`"):
        if mask.dtype != bool:
            raise ConfigError(
                f"Select's `where` must give True or False for each row, not {mask.dtype} values; "
                'compare them with something, as in lambda c: c["score"] > 0'
            )
        yield own, mask


def _weights(weight: Any, fields: StoredFields, within: Choice | None, rows: int) -> RowValues:
    if callable(weight) or isinstance(weight, str):
        return fields.evaluate(weight, within, "the weight")
    if (array := as_array(weight)).shape != (rows,):
        raise ConfigError(
            f"Weighted needs a weight for each of the source's {rows:,} rows, not the shape "
            f"{array.shape}; for weights by class, pass lambda c: weights[c['label']]"
        )
    return _in_ranges(lambda start, stop: array[start:stop], fields, within)


def _in_ranges(
    read: Callable[[int, int], NDArray[Any]], fields: StoredFields, within: Choice | None
) -> RowValues:
    """Values that are given for the rows of `within`, range by range of the stored rows."""
    start = 0
    for own in fields.ranges(within):
        yield own, read(start, start := start + own.chosen)


def _mask_reader(where: Any, rows: int, skipped: list[str]) -> Callable[[int, int], Mask]:
    """A function from a range of rows to their mask, so that no mask of all rows is made."""
    if isinstance(where, Subset):
        if where.stored != rows:
            raise ConfigError(
                f"the source had {where.stored:,} rows when it was split, and has {rows:,} now; "
                "split it again"
            )
        return where.most
    if isinstance(where, slice):
        try:
            steps = range(rows)[where]
        except (TypeError, ValueError) as error:
            raise ConfigError(f"Select cannot take {where!r}: {error}") from None
        steps = steps if steps.step > 0 else steps[::-1]

        def sliced(start: int, stop: int) -> Mask:
            mask = np.zeros(stop - start, bool)
            first = max(steps.start - start, (steps.start - start) % steps.step)
            mask[first : max(steps.stop - start, 0) : steps.step] = True
            return mask

        return sliced
    array = as_array(where)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "biu"):
        raise ConfigError(
            f"Select takes a slice, row numbers, a mask or a column function, not {where!r:.80}"
        )
    if array.dtype == bool:
        if len(array) != rows:
            raise ConfigError(f"Select's mask has {len(array):,} values, for {rows:,} rows")
        return lambda start, stop: array[start:stop]
    if skipped:
        raise ConfigError(
            f"{skipped[0]}: it was skipped, so Select's row numbers would pick other rows; repair "
            "the file, or leave it out of the source"
        )
    if (outside := array[(array < -rows) | (array >= rows)]).size:
        raise ConfigError(f"Select names row {outside[0]:,}, and the source has {rows:,} rows")
    indices = np.sort(array.astype(np.int64) % rows)
    if (twice := indices[1:][indices[1:] == indices[:-1]]).size:
        raise ConfigError(
            f"Select names row {twice[0]:,} more than once; sl.Weighted repeats rows, and a mask "
            "must be of booleans"
        )

    def listed(start: int, stop: int) -> Mask:
        mask = np.zeros(stop - start, bool)
        mask[indices[slice(*indices.searchsorted([start, stop]))] - start] = True
        return mask

    return listed


def _check_labels(source: Any, values: Any, what: str) -> None:
    """Refuse values that pandas would match to a DataFrame's rows by label, not by position."""
    part, source = isinstance(source, Select), _innermost(source)
    held = source.values() if type(source) is dict else [source]
    kinds = "pandas.DataFrame", "pandas.Series"
    index = next((own.index for own in held if any(instance_of(own, k) for k in kinds)), None)
    if index is None:
        return
    labels = instance_of(values, "pandas.Index") and values.dtype != bool
    if labels and (part or not np.array_equal(index, np.arange(len(index)))):
        whose = "a Select's labels need not be" if part else "the DataFrame's labels are not"
        raise ConfigError(
            f"{what} is a pandas Index, and {whose} its row numbers; pass "
            "frame.index.isin(labels) to go by label, or labels.to_numpy() to go by position"
        )
    if not (instance_of(values, "pandas.Series") and (part or len(values) == len(index))):
        return
    if part and not index.is_unique:  # the labels do not tell which rows the part has
        return
    if not values.index.equals(index[index.isin(values.index)] if part else index):
        raise ConfigError(
            f"{what} is a Series with another index than the DataFrame's; pass "
            "series.reindex(frame.index) to go by label, or series.to_numpy() to go by position"
        )


def _innermost(source: Any) -> Any:
    return _innermost(source.source) if isinstance(source, Select) else source


def _without_repeats(source: SourceLike, who: str) -> SourceLike:
    if isinstance(source, Mix | Weighted):
        raise ConfigError(
            f"{who} cannot take a {type(source).__name__}, whose rows repeat; apply it to the "
            "sources inside"
        )
    return reusable(source)


def _checked_shares(shares: Any) -> list[float]:
    values = list(shares.values()) if isinstance(shares, Mapping) else []
    numeric = all(is_finite(value) and value > 0 for value in values)
    if not (numeric and math.isclose(sum(values), 1, abs_tol=1e-6)):
        raise ConfigError(
            "split takes shares above 0 that add up to 1, such as "
            f'{{"train": 0.9, "val": 0.1}}; not {shares!r:.80}'
        )
    return [float(value) for value in values]
