"""Settles the one rate of each `Audio` field that was given none, when its loader is made."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import compress

import numpy as np

from shardloader.collate.decoders.audio import Audio
from shardloader.collate.decoders.base import Decoder
from shardloader.collate.decoders.batch import file_at
from shardloader.collate.decoders.sound_files import read_header
from shardloader.columns.column import offsets_of
from shardloader.errors import ConfigError, DataError
from shardloader.formats.shards import open_reader
from shardloader.memory import guard
from shardloader.sources.corpus import Corpus
from shardloader.sources.in_memory import MemoryShard, instance_of
from shardloader.sources.shard import FileShard, Shard

_ROWS_TRIED = 16


def with_rates(decoders: Mapping[str, Decoder], corpus: Corpus) -> dict[str, Decoder]:
    return {
        name: _with_one_rate(name, each, corpus) if isinstance(each, Audio) else each
        for name, each in decoders.items()
    }


def _with_one_rate(name: str, audio: Audio, corpus: Corpus) -> Audio:
    """A Hugging Face column's `sampling_rate` becomes the `rate`. Without one, the first file of
    each source is shown to `audio`, so that all workers and ranks refuse the same other rates."""
    if audio.rate or corpus.schema[str(audio.stored_name)].kind != "binary":
        return audio
    weights = [weight for _, weight in corpus.mix.sources] if corpus.mix else [1]
    drawn = compress(corpus.sources, weights)
    firsts = [first for own in drawn if (first := next(_taken_rows(corpus, own), None))]
    declared = {_declared_rate(shard, audio, corpus) for shard, _ in firsts}
    if len(rates := sorted(filter(None, declared))) > 1:
        raise ConfigError(
            f"field {name!r} has the sampling_rate {rates[0]} in one source and {rates[1]} in "
            f"another; choose one, as in sl.Audio(..., rate={rates[0]})"
        )
    if rates:
        return replace(audio, rate=rates[0])
    for shard, rows in firsts:
        if rate := guard.guarded(_first_rate, shard, rows, audio, corpus):
            try:
                audio._rate_for(rate)
            except DataError as error:
                raise type(error)(f"{shard.path}: field {name!r}: {error}") from None
    return audio


def _taken_rows(corpus: Corpus, shards: range) -> Iterator[tuple[Shard, list[int]]]:
    """The first rows that may be taken of each block of the shards that are described."""
    for number in shards:
        shard, start = corpus.shards[number], 0
        for stop in offsets_of(shard.info.blocks)[1:].tolist() if shard.info else ():
            taken = corpus.taken(number, start, stop)
            rows = np.flatnonzero(taken.most(0, stop - start)) if taken else np.arange(stop - start)
            if rows.size:
                yield shard, (start + rows[:_ROWS_TRIED]).tolist()
            start = stop


def _first_rate(shard: Shard, rows: list[int], audio: Audio, corpus: Corpus) -> int | None:
    """A row that cannot be read is reported at its place in the stream."""
    options = replace(corpus.options, fields=tuple(audio._fills(corpus.schema)))
    with suppress(DataError):
        columns = shard.read(rows[0], rows[-1] + 1, options)
        files, paths = columns[str(audio.stored_name)], columns.get(audio._path_name or "")
        for place in (row - rows[0] for row in rows):
            with suppress(DataError):
                path = None if paths is None else paths[place]
                return read_header(files[place] or file_at(path)).rate
    return None


def _declared_rate(shard: Shard, audio: Audio, corpus: Corpus) -> int | None:
    """Hugging Face keeps a column's settings as JSON in the metadata of its table or file."""
    if not audio._path_name:
        return None
    metadata: Mapping[bytes, bytes] | None = None
    if isinstance(shard, FileShard):
        from shardloader.formats.arrow.ipc import IpcReader
        from shardloader.formats.arrow.parquet import ParquetReader

        arrow = ParquetReader, IpcReader
        options = replace(corpus.options, fields=(str(audio.stored_name),))
        with suppress(DataError), open_reader(shard.path, options, shard.info, True) as reader:
            metadata = reader._schema.metadata if isinstance(reader, arrow) else None
    elif isinstance(shard, MemoryShard) and instance_of(shard.memory.data, "datasets.Dataset"):
        metadata = shard.memory.data.features.arrow_schema.metadata
    elif isinstance(shard, MemoryShard) and instance_of(shard.memory.data, "pyarrow.Table"):
        metadata = shard.memory.data.schema.metadata
    with suppress(KeyError, TypeError, ValueError):
        feature = json.loads((metadata or {})[b"huggingface"])["info"]["features"]
        column = str(audio.stored_name).removesuffix(".bytes")
        for part in [column] if column in feature else column.split("."):
            feature = feature[part]
        return int(feature["sampling_rate"])
    return None
