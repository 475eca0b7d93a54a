"""The second pass: encode the chunks, and write each split's shards."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardloader.columns import FieldType, Ints
from shardloader.errors import DataError
from shardloader.prep.encode.encoder import Encoded, Encoder
from shardloader.prep.read.chunk import Chunk
from shardloader.prep.running import Threads
from shardloader.prep.settings import Layout
from shardloader.prep.write.sharding import FolderWriter
from shardloader.prep.write.splitting import Splitter


class CorpusWriter:
    def __init__(self, folder: Path, layout: Layout, splitter: Splitter) -> None:
        self._splitter = splitter
        self._shards = [FolderWriter(folder / name, layout) for name in splitter.names]
        self._schema: dict[str, FieldType] = {}
        self.kept_rows = sum(shards.rows for shards in self._shards)
        self.rows = self.unanswered = 0
        self.truncated = Counter[str]()

    def encode(
        self, chunks: Iterable[Chunk], encoder: Encoder, threads: Threads
    ) -> Iterator[pa.Table]:
        """The rows that are still to be written, packed, with each one's split as a last column."""
        calls = (partial(_encode, encoder, *work) for work in self._unwritten(chunks))
        for encoded, table in threads.run(calls):
            self._schema = self._schema or encoded.schema
            for name, kind in encoded.schema.items():
                if kind != self._schema[name]:
                    raise DataError(
                        f"{encoded.locate(0)}: field {name!r} is {kind} from here, but "
                        f"{self._schema[name]} before; give its rows one shape and type"
                    )
            self.truncated += encoded.truncated
            self.unanswered += encoded.unanswered
            yield table

    def write(self, table: pa.Table) -> None:
        splits = table.column(table.num_columns - 1).to_numpy()
        for number, shards in enumerate(self._shards):
            mine = table if len(self._shards) == 1 else table.filter(splits == number)
            shards.add(mine, self._schema)

    def finish(self) -> None:
        for shards in self._shards:
            shards.finish(self._schema)

    def _unwritten(
        self, chunks: Iterable[Chunk]
    ) -> Iterator[tuple[Chunk, Ints, NDArray[np.bool_]]]:
        """Chunks with their rows' splits, and which rows an interrupted run did not write."""
        done = [shards.rows for shards in self._shards]
        for chunk in chunks:
            self.rows += chunk.rows
            splits = self._splitter.take(chunk.rows)
            wanted = np.ones(chunk.rows, bool)
            for number in np.flatnonzero(done):
                written = np.flatnonzero(splits == number)[: done[number]]
                wanted[written] = False
                done[number] -= len(written)
            if wanted.any():
                yield chunk, splits, wanted


def _encode(
    encoder: Encoder, chunk: Chunk, splits: Ints, wanted: NDArray[np.bool_]
) -> tuple[Encoded, pa.Table]:
    encoded = encoder.encode(chunk)
    table = encoded.table.append_column("", pa.array(splits.astype(np.int32)))
    return encoded, table if wanted.all() else table.filter(wanted)
