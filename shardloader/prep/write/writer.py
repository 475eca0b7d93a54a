"""The second pass: encodes the chunks, and cuts each split's rows into shard files."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardloader.columns.column import FieldType, Ints
from shardloader.errors import DataError
from shardloader.formats.info import ShardInfo
from shardloader.formats.manifest import write_manifest
from shardloader.formats.row_lengths import LengthsWriter
from shardloader.formats.storage.atomic import atomic_file
from shardloader.formats.write.npz import describe_written, write_npz
from shardloader.formats.write.parquet import write_parquet
from shardloader.prep.encode.encoder import EncodedChunk, Encoder
from shardloader.prep.encode.packed_rows import row_bytes, unpack
from shardloader.prep.read.chunk import Chunk
from shardloader.prep.settings import WriteSettings
from shardloader.prep.threads import Threads
from shardloader.prep.write.splitter import Splitter


class CorpusWriter:
    """Encodes chunks, and hands each row to the writer of its split."""

    def __init__(
        self, folder: Path, layout: WriteSettings, splitter: Splitter, threads: Threads
    ) -> None:
        self._folder, self._splitter, self._threads = folder, splitter, threads
        self._shards = [_SplitWriter(folder / name, layout, threads) for name in splitter.names]
        self._schema: dict[str, FieldType] = {}
        self.kept_rows = sum(shards.rows for shards in self._shards)
        self.rows = 0
        # The input rows that were left out. A resumed run must not count them as written.
        saved = (json.loads(path.read_bytes()) for path in folder.glob(".unanswered-*"))
        self._left_out = np.array(sorted(row for rows in saved for row in rows), np.int64)
        self.unanswered = len(self._left_out)
        self.truncated = Counter[str]()

    def encode(self, chunks: Iterable[Chunk], encoder: Encoder) -> Iterator[pa.Table]:
        """The rows that are still to be written, packed, with each one's split as a last column."""
        calls = (partial(_encode, encoder, *work) for work in self._unwritten(chunks))
        for encoded, table, left_out in self._threads.run(calls):
            self._schema = self._schema or encoded.schema
            for name, kind in encoded.schema.items():
                if kind != self._schema[name]:
                    raise DataError(
                        f"{encoded.locate(0)}: field {name!r} is {kind} from here, but "
                        f"{self._schema[name]} before; give its rows one shape and type"
                    )
            self.truncated += encoded.truncated
            if left_out:
                self.unanswered += len(left_out)
                with atomic_file(self._folder / f".unanswered-{left_out[0]}") as file:
                    file.write(json.dumps(left_out).encode())
            yield table

    def write(self, table: pa.Table) -> None:
        splits = table.column(table.num_columns - 1).to_numpy()
        for number, shards in enumerate(self._shards):
            mine = table if len(self._shards) == 1 else table.filter(splits == number)
            shards.add(mine, self._schema)

    def finish(self) -> None:
        for shards in self._shards:
            shards.finish(self._schema)
        if self.unanswered and not all(shards.rows for shards in self._shards):
            raise DataError(
                f"{self.unanswered:,} of the {self.rows:,} rows have no answer within "
                "--max-length, which leaves the corpus or a split empty; raise that, or check "
                "that the answers are not empty"
            )

    def _unwritten(
        self, chunks: Iterable[Chunk]
    ) -> Iterator[tuple[Chunk, int, Ints, NDArray[np.bool_]]]:
        """Chunks, each with its first row's number, its rows' splits, and the rows to write."""
        done = [shards.rows for shards in self._shards]
        for chunk in chunks:
            start, self.rows = self.rows, self.rows + chunk.rows
            splits = self._splitter.take(chunk.rows)
            wanted = np.ones(chunk.rows, bool)
            first, stop = self._left_out.searchsorted([start, self.rows])
            wanted[self._left_out[first:stop] - start] = False
            for number in np.flatnonzero(done):
                written = np.flatnonzero(wanted & (splits == number))[: done[number]]
                wanted[written] = False
                done[number] -= len(written)
            if wanted.any():
                yield chunk, start, splits, wanted


def _encode(
    encoder: Encoder, chunk: Chunk, start: int, splits: Ints, wanted: NDArray[np.bool_]
) -> tuple[EncodedChunk, pa.Table, list[int]]:
    encoded = encoder.encode(chunk)
    table = encoded.table.append_column("", pa.array(splits.astype(np.int32)))
    kept, left_out = wanted & ~encoded.unanswered, np.flatnonzero(wanted & encoded.unanswered)
    return encoded, table if kept.all() else table.filter(kept), (start + left_out).tolist()


class _SplitWriter:
    """Cuts the rows of one split into shard files.

    Where a shard ends depends only on its rows, so a resumed run writes the same files.
    """

    def __init__(self, folder: Path, layout: WriteSettings, threads: Threads) -> None:
        self._folder, self._format, self._threads = folder, layout.format, threads
        self._writing = threads.start(lambda: None)  # the latest shard
        self._limit, self._in_bytes = layout.shard_limit()
        self._held: list[pa.Table] = []
        self._size = 0
        self._lengths = LengthsWriter(folder)
        self.written: dict[str, ShardInfo] = {}
        while (path := self._next_path()).exists():  # from an interrupted run
            self.written[path.name] = describe_written(path, self._lengths)

    @property
    def rows(self) -> int:
        return sum(info.rows for info in self.written.values())

    def add(self, table: pa.Table, schema: dict[str, FieldType]) -> None:
        sizes = row_bytes(table, schema) if self._in_bytes else np.ones(table.num_rows, np.int64)
        ends = np.cumsum(sizes) + self._size
        start, base = 0, 0
        while start < table.num_rows:
            stop = int(np.searchsorted(ends, base + self._limit, side="right"))
            if stop <= start and not self._held:
                stop = start + 1  # a row larger than a shard is a shard of its own
            if stop > start:
                self._held.append(table.slice(start, stop - start))
                self._size = int(ends[stop - 1]) - base
                start = stop
            if start < table.num_rows:
                base += self._size
                self._flush(schema)

    def finish(self, schema: dict[str, FieldType]) -> None:
        if self._held:
            self._flush(schema)
        self._writing.result()
        self._lengths.write(self.written.values())
        self._lengths.close()
        write_manifest(self._folder, self.written)

    def _next_path(self) -> Path:
        return self._folder / f"shard-{len(self.written):05d}.{self._format}"

    def _flush(self, schema: dict[str, FieldType]) -> None:
        """Write the held rows on a thread. Shards appear in order, one at a time."""
        self._writing.result()
        held, self._held, self._size = self._held, [], 0
        self._writing = self._threads.start(partial(self._write, held, schema))

    def _write(self, held: list[pa.Table], schema: dict[str, FieldType]) -> None:
        columns = unpack(pa.concat_tables(held), schema)
        held.clear()
        pa.default_memory_pool().release_unused()  # or the pool creeps up over many shards
        write = write_parquet if self._format == "parquet" else write_npz
        path = self._next_path()
        self.written[path.name] = write(path, columns, self._lengths)
