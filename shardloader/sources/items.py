"""Any dataset with a length and row numbers, as a source."""

import bisect
import hashlib
from collections.abc import Callable, Collection, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import accumulate, pairwise
from operator import getitem
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from shardloader.columns.column import Column, FieldType, Ints
from shardloader.columns.datasets import batch_getter
from shardloader.errors import ConfigError
from shardloader.execution.pickling import dump
from shardloader.formats.info import ReadOptions, ShardInfo, even_blocks
from shardloader.formats.storage.content import errors_with_path
from shardloader.sources.corpus import Corpus
from shardloader.sources.holders import instance_of
from shardloader.sources.in_memory import InMemory, MemoryShard, sampled_rows
from shardloader.sources.source import Contents, Source
from shardloader.sources.tensors import tensors_of

_PROBED_ITEMS = 16
_STREAMS = "torch.utils.data.IterableDataset", "datasets.IterableDataset"


class Items(Source):
    """The rows `dataset[i]` of any dataset, fetched in the batch workers.

    `sl.load` also takes a bare dataset. Tensors, arrays, numbers, strings, dicts and tuples are
    batched as in torch, and arrays of unlike length are padded.

    Args:
        dataset: Anything with `__len__` and `__getitem__` that pickles. Its `__getitems__` is used
            if it has one that is not inherited from above its `__getitem__`.
        **columns: A value for each row that is known without fetching it, for `by`, `where`,
            `weight`, `group` and `stratify`. `<field>_length` gives the lengths of an item's field.

    Raises:
        ConfigError: The dataset can only be iterated, or a column has another length.

    Example:
        >>> dataset = [{"ids": [4, 9, 2], "label": 0}, {"ids": [7], "label": 1}]
        >>> items = sl.Items(dataset, ids_length=[len(row["ids"]) for row in dataset])
        >>> loader = sl.load(items, sl.Buckets(64), shuffle=True)
    """

    def __init__(self, dataset: Any, /, **columns: Any) -> None:
        if not is_dataset(dataset):
            raise no_length(dataset)
        for name, values in columns.items():
            if not isinstance(values, Sized) or len(values) != len(dataset):
                raise ConfigError(
                    f"the column {name!r} needs a value for each of the dataset's "
                    f"{len(dataset):,} rows, not {values!r:.60}"
                )
        self.dataset, self.columns = dataset, columns

    def __repr__(self) -> str:
        return f"Items({', '.join([type(self.dataset).__name__, *self.columns])})"

    def _contents(self, options: ReadOptions) -> Contents:
        rows, kind = len(self.dataset), type(self.dataset).__name__
        memory = InMemory(self.columns)
        with errors_with_path(f"the {kind}"):
            schema = memory.info.schema if self.columns else {}
        # Checkpoints hold these sizes and this checksum, so they depend on the length alone.
        checksum = hashlib.sha256(bytes(len(sampled_rows(rows)))).hexdigest()[:16]
        blocks = even_blocks(rows, rows)
        info = ShardInfo(
            rows, rows, rows, schema, blocks, sliceable=True, checksum=checksum, listing_only=True
        )
        return Contents([ItemShard(f"the {kind}", "items", info, memory)], self.dataset)


@dataclass(frozen=True)
class ItemShard(MemoryShard):
    """The rows of a dataset. Its stored fields are the known columns, and there may be none."""

    row_noun = "item"

    def take(self, ranges: Ints, options: ReadOptions) -> dict[str, Column]:
        return super().take(ranges, options) if options.fields else {}

    def arrays(self) -> list[Any]:
        return []  # Its known columns are read only when the loader is made.

    def missing_field(self, name: str, names: Collection[str]) -> ConfigError:
        return ConfigError(
            f"the dataset has no known column {name!r}, and its items are not fetched for "
            f"this; give the values as in sl.Items(dataset, {name}=values)"
        )


@dataclass(frozen=True)
class Probe:
    """What the probed items show of their fields."""

    #: For each item, the length of each field that is a sequence, before the transform.
    before: list[dict[str, int]]
    #: The same after the transform, with 0 for the other fields.
    after: list[dict[str, int]]
    #: The type that each field of lists has as a column, unless all were empty.
    lists: dict[str, FieldType] = field(default_factory=dict)
    #: The length of each list of tensors that could be taken apart.
    parts: dict[str, int] = field(default_factory=dict)

    def seen(self, name: str) -> set[int]:
        """The lengths that a field has after the transform."""
        return {item[name] for item in self.after if name in item}

    def varies(self, name: str) -> bool:
        """Whether a sequence differs in length. One that was always empty is taken to."""
        return len(seen := self.seen(name)) > 1 or seen == {0}


def lengths_in(rows: list[dict[str, int]], name: str) -> Ints:
    """A field's length in each probed row, and -1 in a row that lacks it."""
    return np.array([row.get(name, -1) for row in rows], np.int64)


class Datasets:
    """The datasets of a loader, with their rows numbered from the first to the last.

    `lengths` has the declared length of each row, by field. `probed` lists the rows that a worker
    fetches to learn which fields are ragged and which follow the tokens."""

    def __init__(
        self, datasets: Sequence[Any], lengths: Mapping[str, NDArray[Any]], probed: Sequence[int]
    ) -> None:
        self.datasets, self.lengths, self.probed = datasets, lengths, probed
        #: What profiles and graphs call the fetching.
        self.label = f"{type(datasets[0]).__name__}.__getitem__"
        #: Set in each worker when it first needs it. The trainer fetches no item for its workers.
        self.probe: Probe | None = None

    @classmethod
    def of(cls, datasets: Sequence[Any], corpus: Corpus, declared: bool) -> Self:
        """With `declared`, the corpus's sizes are the lengths of the items' fields."""
        lengths = dict(zip(corpus.sized_by, corpus.sizes.T, strict=True)) if declared else {}
        probed: list[int] = []
        first = 0
        for source, dataset in enumerate(datasets):
            choice, count = corpus.choice(source), len(dataset)
            rows: Ints | range = np.flatnonzero(choice.most(0, count)) if choice else range(count)
            places = np.linspace(0, len(rows) - 1, min(len(rows), _PROBED_ITEMS)).astype(int)
            extremes = []
            known = corpus.shards[corpus.sources[source].start].memory.data  # type: ignore[attr-defined]
            for name in known if len(rows) else ():
                if name.endswith("_length"):  # so that rows of unlike length are seen
                    own = np.asarray(known[name])[rows if choice else slice(None)]
                    extremes += [own.argmin(), own.argmax()]
            probed += [first + int(rows[place]) for place in dict.fromkeys([*places, *extremes])]
            first += count
        return cls(datasets, lengths, probed)

    def __reduce__(self) -> tuple[Any, ...]:
        return Datasets, (self.datasets, self.lengths, self.probed)

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *accumulate(map(len, self.datasets))]

    @cached_property
    def item(self) -> Callable[[int], Any]:
        """A function from a row's number to its item."""
        datasets, starts = self.datasets, self._starts

        def item(row: int) -> Any:
            source = bisect.bisect_right(starts, row) - 1
            return datasets[source][row - starts[source]]

        return item if len(datasets) > 1 else partial(getitem, datasets[0])

    @cached_property
    def calls_user(self) -> bool:
        """Whether fetching an item runs any code but torch's own indexing of tensors."""
        return tensors_of(self.datasets) is None

    def items(self, rows: list[int]) -> list[Any] | None:
        """The items from one call of `__getitems__`, or None unless a lone dataset offers that."""
        if not (fetch := len(self.datasets) == 1 and batch_getter(self.datasets[0])):
            return None
        if not isinstance(items := fetch(rows), list | tuple) or len(items) != len(rows):
            raise ConfigError(
                f"the dataset's __getitems__ must give a list with an item for each of the "
                f"{len(rows)} row numbers, not {items!r:.80}"
            )
        return list(items)

    def check_lengths(self) -> None:
        """Refuse a dataset whose length is not what it was at the first call."""
        for dataset, (first, last) in zip(self.datasets, pairwise(self._starts), strict=True):
            if len(dataset) != last - first:
                raise ConfigError(
                    f"the length of the {type(dataset).__name__} has changed from {last - first:,} "
                    f"to {len(dataset):,}, and a loader plans all epochs from one length; make a "
                    "new loader"
                )

    def check_pickles(self) -> None:
        for dataset in self.datasets:
            try:
                dump(dataset, shared=True)
            except Exception as error:
                raise ConfigError(
                    f"the {type(dataset).__name__} cannot be pickled, so it cannot go to a worker "
                    f"({error}); open files and connections in __getitem__, at their first use, "
                    "and not in __init__, or pass workers=0"
                ) from error


def is_dataset(source: Any) -> bool:
    return isinstance(source, Sized) and hasattr(source, "__getitem__") and not is_stream(source)


def is_stream(source: Any) -> bool:
    return any(instance_of(source, name) for name in _STREAMS)


def no_length(source: Any) -> ConfigError:
    return ConfigError(
        f"this {type(source).__name__} has no rows by number, which sl.load plans from; give it "
        "__len__ and __getitem__, or read it as a stream with sl.pipes, as in "
        "sl.pipes.iterable(data).batch(64)"
    )
