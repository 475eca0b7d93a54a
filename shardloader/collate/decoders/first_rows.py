"""Settles what all files of a field must agree on, from the first, when its loader is made: the
rate of an `Audio` field that was given none, and the dtype and dimensions of an `Array`."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import compress

import numpy as np

from shardloader.arguments import copy_with
from shardloader.collate.decoders.audio import Audio
from shardloader.collate.decoders.base import Decoder
from shardloader.collate.decoders.row_files import FieldFiles
from shardloader.columns.column import offsets_of
from shardloader.errors import ConfigError, DataError, RefusedError
from shardloader.formats.shards import open_reader
from shardloader.memory.mapping import guarded
from shardloader.sources.corpus import Corpus
from shardloader.sources.holders import instance_of
from shardloader.sources.in_memory import MemoryShard
from shardloader.sources.shard import FileShard, Shard

_ROWS_TRIED = 16


def settled(decoders: Mapping[str, Decoder], corpus: Corpus) -> dict[str, Decoder]:
    for name, decoder in decoders.items():
        decoder._checked_type(name, corpus.schema)
    return {
        name: _settled(name, each, corpus) if each._compares_rows else each
        for name, each in decoders.items()
    }


def _settled(name: str, decoder: Decoder, corpus: Corpus) -> Decoder:
    """A Hugging Face column's `sampling_rate` becomes the `rate`. Otherwise the first file of each
    source is shown to the decoder, so that all workers and ranks refuse the same other files."""
    weights = [weight for _, weight in corpus.mix.sources] if corpus.mix else [1]
    drawn = compress(corpus.sources, weights)
    firsts = [first for own in drawn if (first := next(_taken_rows(corpus, own), None))]
    is_sound = isinstance(decoder, Audio)
    declared = {_declared_rate(shard, decoder, corpus) for shard, _ in firsts if is_sound}
    if len(rates := sorted(filter(None, declared))) > 1:
        raise ConfigError(
            f"field {name!r} has the sampling_rate {rates[0]} in one source and {rates[1]} in "
            f"another; choose one, as in sl.Audio(..., rate={rates[0]})"
        )
    if rates:
        return copy_with(decoder, rate=rates[0])
    for shard, rows in firsts:
        guarded(_read_first_header, name, shard, rows, decoder, corpus)
    return decoder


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


def _read_first_header(
    name: str, shard: Shard, rows: list[int], decoder: Decoder, corpus: Corpus
) -> None:
    """A row that cannot be read is reported at its place in the stream."""
    options = replace(corpus.options, fields=tuple(decoder._fills(corpus.schema)), bad_rows=[])
    try:
        files = FieldFiles(decoder, shard.read(rows[0], rows[-1] + 1, options))
    except DataError:
        return
    for number, row in zip(rows, files.rows(np.array(rows) - rows[0]), strict=True):
        decoder._measure([row])
        if isinstance(row.error, RefusedError):
            row.origin = 0, name, 0
            where = f"{shard.path}, row {number:,}: {row.field(str(row.error))}"
            raise RefusedError(f"{where}: {row.error}") from None
        if not row.error:
            return


def _declared_rate(shard: Shard, audio: Decoder, corpus: Corpus) -> int | None:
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
