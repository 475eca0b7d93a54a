"""For `load`: from the source that a user gives to a corpus, its chosen rows and their sizes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from shardloader.collate.decoders.choosing import Decoders, resolved
from shardloader.collate.decoders.lengths import SoundLengths
from shardloader.collate.fields import Field, casts, fills, stored_names
from shardloader.collate.items import Fetcher
from shardloader.columns import Ints
from shardloader.errors import ConfigError
from shardloader.formats.info import ReadOptions
from shardloader.ordering import derive_seed
from shardloader.sources.choosing import base_of, choice_of
from shardloader.sources.column_functions import ColumnFunction, StoredFields
from shardloader.sources.corpus import Corpus
from shardloader.sources.items import PLACEHOLDER, ItemShard
from shardloader.sources.kinds import Source
from shardloader.sources.listing import list_source
from shardloader.sources.mix import Mix

_GREATEST_SIZE = (1 << 31) - 1
_PROBED_ITEMS = 16


class OpenedSource:
    """`own` names those of `fields` that the source need not store. `made` has those that it
    lacks. Of `Items`, nothing is read but the known columns that are asked for. `decoders` come
    to name the stored fields that they read."""

    def __init__(
        self,
        source: Source,
        fields: Mapping[str, Field],
        own: Sequence[str],
        reading: ReadOptions,
        skip: bool,
        seed: int,
        decoders: Decoders,
    ) -> None:
        mix = source if isinstance(source, Mix) else None
        parts = [part for part, _ in mix.sources] if mix else [source]
        self._listed = [list_source(base_of(part)) for part in parts]
        self.datasets = [s.dataset for s, *_ in self._listed if isinstance(s, ItemShard)]
        if self.datasets:
            if len(self.datasets) < len(parts):
                raise ConfigError(
                    "a Mix takes either datasets (sl.Items) or stored rows, not both; give the "
                    "stored rows as a dataset too, such as sl.NumpyDataset"
                )
            self._listed = [[replace(shard, dataset=None)] for (shard,) in self._listed]  # type: ignore[call-arg]
            fields, own = {PLACEHOLDER: Field(PLACEHOLDER)}, ()
        self.made: dict[str, Field] = {}

        def corpus(decoding: Decoders, fill: dict[str, Any]) -> Corpus:
            plain = {name: field for name, field in fields.items() if name not in decoding}
            return self._corpus(plain, own, replace(reading, fill=fill), skip, mix)

        self.corpus, found = resolved({} if self.datasets else decoders, corpus)
        self.decoders = found or decoders
        self._stored: dict[int, StoredFields] = {}
        if any(base_of(part) is not part for part in parts):
            # A named source draws the same rows whatever its place in the mix.
            names: Sequence[str | int] = mix.names if mix and mix.names else range(len(parts))
            self.corpus.choices = [
                None
                if base_of(part) is part
                else choice_of(part, self.stored(number), derive_seed(seed, name))
                for number, (name, part) in enumerate(zip(names, parts, strict=True))
            ]

    def stored(self, source: int = 0) -> StoredFields:
        if source not in self._stored:
            self.corpus.describe_here()
            infos = self.corpus.infos(source)[self.corpus.sources[source].start :]
            self._stored[source] = StoredFields(self._listed[source], infos, self.corpus.options)
        return self._stored[source]

    def measure(self, functions: Mapping[str, str | ColumnFunction | SoundLengths]) -> None:
        """Give the corpus a size for each row from each of these, rounded up."""
        corpus = self.corpus
        stored = [self.stored(source) for source in range(len(corpus.sources))]
        sizes, first = np.zeros((sum(corpus.rows), len(functions)), np.int32), 0
        for source, fields in enumerate(stored):
            for place, function in enumerate(functions.values()):
                if isinstance(function, SoundLengths):
                    found = function.of(fields, corpus.choice(source))
                else:
                    found = fields.numbers(function, corpus.choice(source), "`by`")
                for rows, values in found:
                    if values.max() > _GREATEST_SIZE:
                        raise ConfigError(
                            f"{fields.locate(rows, values.argmax())}: `by` is {values.max():,}, "
                            f"and may be {_GREATEST_SIZE:,} at most; divide it by something"
                        )
                    whole = np.ceil(values) if values.dtype.kind == "f" else values
                    sizes[first + rows.first :][: rows.count, place] = rows.spread(whole)
            first += fields.rows
        corpus.sizes, corpus.sized_by = sizes, tuple(functions)  # type: ignore[assignment]

    def fetcher(self, transform: Any, declared: bool) -> Fetcher:
        """With `declared`, the corpus's sizes are the lengths of the items' fields."""
        corpus, first = self.corpus, 0
        probed: list[int] = []
        for source, dataset in enumerate(self.datasets):
            choice, count = corpus.choice(source), len(dataset)
            rows: Ints | range = np.flatnonzero(choice.most(0, count)) if choice else range(count)
            places = np.linspace(0, len(rows) - 1, min(len(rows), _PROBED_ITEMS)).astype(int)
            probed += [first + int(rows[place]) for place in places]
            first += count
        lengths = dict(zip(corpus.sized_by, corpus.sizes.T, strict=True)) if declared else {}
        return Fetcher(self.datasets, transform, lengths, probed)

    def _corpus(
        self,
        fields: Mapping[str, Field],
        own: Sequence[str],
        reading: ReadOptions,
        skip: bool,
        mix: Mix | None,
    ) -> Corpus:
        """It also reads the fields in `reading.fill`, which are the decoders'."""
        while True:
            read = {name: field for name, field in fields.items() if name not in self.made}
            stored = tuple(dict.fromkeys(n for field in read.values() for n in stored_names(field)))
            more = {name: fill for name, fill in reading.fill.items() if name not in stored}
            options = replace(reading, fields=(*stored, *more) or None, fill=fills(read) | more)
            try:
                return Corpus(self._listed, options, skip, casts(read), mix)
            except ConfigError as error:
                lacks = [n for n in own if n in read and f"there is no field {n!r};" in str(error)]
                if not lacks:
                    raise
                self.made[lacks[0]] = fields[lacks[0]]
