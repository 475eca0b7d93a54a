"""Tells what kind of source a user has given, lists it, and opens it as a corpus."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from itertools import chain
from typing import Any

from shardloader.columns.datasets import Dataset
from shardloader.errors import ConfigError, DataError
from shardloader.formats.info import ReadOptions, collector_paused, some_of
from shardloader.ordering import derive_seed
from shardloader.sources.column_functions import Measure, StoredFields, row_sizes
from shardloader.sources.corpus import Corpus, find_fields
from shardloader.sources.holders import instance_of, is_array, is_group, is_table, rows_of
from shardloader.sources.in_memory import MemoryShard
from shardloader.sources.items import Items, is_dataset, is_stream, no_length
from shardloader.sources.kinds import SourceLike
from shardloader.sources.mix import Mix
from shardloader.sources.problems import skippable
from shardloader.sources.shard import Shard, file_shards
from shardloader.sources.source import Contents, Source


class LoaderSources:
    """The sources of one loader, while it is being made: a lone one, or those of a `Mix`."""

    #: Set by `open`.
    corpus: Corpus

    def __init__(self, source: SourceLike, options: ReadOptions, skip: bool) -> None:
        self._mix, self._skip = source if isinstance(source, Mix) else None, skip
        parts = [part for part, _ in self._mix.sources] if self._mix else [source]
        self._contents = [list_source(part, options) for part in parts]
        self._first: tuple[int, int, Shard, set[str]] | None = None
        self._stored: dict[int, StoredFields] = {}
        self.datasets = [each.dataset for each in self._contents if each.dataset is not None]
        if 0 < len(self.datasets) < len(parts):
            raise ConfigError(
                "a Mix takes either datasets (sl.Items) or stored rows, not both; give the "
                "stored rows as a dataset too, such as sl.NumpyDataset"
            )

    def index_fields(self) -> set[str]:
        """For `index=True`: the fields that all sources add to the batch."""
        if names := set.intersection(*(set(each.index_fields) for each in self._contents)):
            for each in self._contents:
                each.shards[:] = [shard.with_index() for shard in each.shards]
        return names

    def find(self, names: Sequence[str], options: ReadOptions) -> set[str]:
        """Those of `names` and `options.fields` that the first shard with rows has."""
        for source, contents in enumerate(self._contents):
            for number, shard in enumerate(contents.shards):
                try:
                    described, found = find_fields(shard, names, options)
                except DataError as error:
                    if not skippable(error, self._skip):
                        raise
                    continue
                if described.info and described.info.rows:
                    self._first = source, number, described, found
                    return found
        return set(names)  # `open` reports that there are no rows

    def open(self, options: ReadOptions, casts: Mapping[str, Any], seed: int) -> Corpus:
        """Make the corpus of the fields that `options` names, and choose each source's rows."""
        listed = [list(contents.shards) for contents in self._contents]
        if self._first:
            source, number, described, found = self._first
            if options.fields and found.issuperset(options.fields):  # its header is read only once
                listed[source][number] = described
        corpus = self.corpus = Corpus(listed, options, self._skip, casts, self._mix)
        if any(contents.choose for contents in self._contents):
            # A named source draws the same rows whatever its place in the mix.
            names = (self._mix and self._mix.names) or range(len(self._contents))
            corpus.choices = [
                each.choose(self.stored(n), derive_seed(seed, names[n])) if each.choose else None
                for n, each in enumerate(self._contents)
            ]
        return corpus

    def stored(self, source: int = 0) -> StoredFields:
        """All fields of one source, including those that the corpus leaves out."""
        if source not in self._stored:
            corpus = self.corpus
            corpus.describe_here()
            infos = corpus.infos(source)[corpus.sources[source].start :]
            self._stored[source] = StoredFields(
                self._contents[source].shards, infos, corpus.options
            )
        return self._stored[source]

    def measure(self, measures: Mapping[str, Measure]) -> None:
        """Give the corpus a size for each row from each of these."""
        stored = [self.stored(source) for source in range(len(self._contents))]
        self.corpus.sizes = row_sizes(self.corpus, stored, list(measures.values()))
        self.corpus.sized_by = tuple(measures)


def reusable(source: SourceLike) -> SourceLike:
    """The source in a form that can be listed more than once."""
    if is_table(source) and not isinstance(source, Sized):  # a stream of record batches
        import pyarrow as pa

        return pa.table(source)
    if type(source) is dict:
        return {name: list(v) if isinstance(v, Iterator) else v for name, v in source.items()}
    if not isinstance(source, Iterator):
        return source
    # An endless stream of rows is refused at its first.
    first = [next(source, None)]
    if first[0] is not None and not _is_path(first[0]):
        raise no_length(source)
    return [] if first[0] is None else list(chain(first, source))


@collector_paused()
def list_source(source: SourceLike, options: ReadOptions, selected: bool = False) -> Contents:
    """`selected` is for `Select`, which can choose among splits that are partitions."""
    if _is_path(source):
        return Contents(file_shards(source, selected))
    if isinstance(source, Source):
        return source._contents(options)
    source = reusable(source)
    if is_group(source):
        return Contents([MemoryShard.of(source)])
    if is_stream(source) and not _begins_with_shards(source):  # its rows may be endless text
        raise no_length(source)
    if instance_of(source, "datasets.DatasetDict"):
        raise ConfigError(f"this DatasetDict has the splits {some_of(source)}; pass one of them")
    if _makes_its_items(source):
        return Items(source)._contents(options)
    if is_table(source):
        return Contents([MemoryShard.of(source)])
    if isinstance(source, Mapping):
        source = dict(source)  # an .npz file would be read again at each look
        files = all(map(_names_files, source.values()))
        return Contents(file_shards(source, selected) if files else [MemoryShard.of(source)])
    if _names_files(source):
        return Contents(file_shards(source, selected))
    if is_array(source):
        return Contents([MemoryShard.of(source)])
    if isinstance(source, list | tuple) and _is_path(source[0]):
        return Contents(file_shards(source, selected))  # which says what is no path
    if isinstance(source, list | tuple) and _is_source(source[0]):
        raise ConfigError(
            f"this {type(source).__name__} holds whole sources, such as a "
            f"{type(source[0]).__name__}, and not rows; combine them with sl.Mix, or pass "
            "sl.Items(...) if each is meant to be one row"
        )
    if isinstance(source, tuple) and all(map(is_array, source)):
        raise ConfigError(
            'a tuple of arrays could be fields or rows; name fields as in {"x": x, "y": y}, or '
            "give rows as a list"
        )
    if isinstance(source, Iterable) or is_dataset(source):
        return Items(source)._contents(options)
    raise ConfigError(
        "a source must be a folder, file, glob or URL, data in memory, or a dataset with a length; "
        f"not {source!r:.80}"
    )


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _makes_its_items(source: Any) -> bool:
    """Whether it is a dataset, though it might pass for a table or a list of files."""
    if instance_of(source, "datasets.Dataset"):
        overridden = type(source).__getitem__ is not sys.modules["datasets"].Dataset.__getitem__
        return overridden or source.format["type"] == "custom"
    known = isinstance(source, Dataset) or instance_of(source, "torch.utils.data.Dataset")
    return known and is_dataset(source)


def _begins_with_shards(stream: Any) -> bool:
    try:
        return _is_path(first := next(iter(stream), None)) and bool(file_shards(first))
    except (ConfigError, DataError):
        return False


def _is_source(value: Any) -> bool:
    dataset = instance_of(value, "torch.utils.data.Dataset")
    return dataset or isinstance(value, Source | Mix) or is_table(value)


def _names_files(source: Any) -> bool:
    if _is_path(source) or isinstance(source, bytes):
        return True
    if isinstance(source, Mapping) or is_group(source):
        return False
    if is_array(source) and (getattr(source, "ndim", 1) != 1 or not rows_of(source)):
        return False
    return isinstance(source, Iterable) and all(map(_is_path, source))
