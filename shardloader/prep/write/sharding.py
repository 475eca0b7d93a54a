"""Cut a stream of rows into the shard files of one folder."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from shardloader.columns import FieldType
from shardloader.formats.info import ShardInfo
from shardloader.formats.manifest import write_manifest
from shardloader.formats.tables import write_parquet
from shardloader.formats.write.npz import describe_written, write_npz
from shardloader.prep.encode.packing import row_bytes, unpack
from shardloader.prep.settings import Layout


class FolderWriter:
    """Where a shard ends depends only on its rows, so a resumed run writes the same files."""

    def __init__(self, folder: Path, layout: Layout) -> None:
        self._folder, self._format = folder, layout.format
        self._limit, self._in_bytes = layout.shard_limit()
        self._held: list[pa.Table] = []
        self._size = 0
        self.written: dict[str, ShardInfo] = {}
        while (path := self._next_path()).exists():  # from an interrupted run
            self.written[path.name] = describe_written(path)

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
        write_manifest(self._folder, self.written)

    def _next_path(self) -> Path:
        return self._folder / f"shard-{len(self.written):05d}.{self._format}"

    def _flush(self, schema: dict[str, FieldType]) -> None:
        columns = unpack(pa.concat_tables(self._held), schema)
        self._held, self._size = [], 0
        pa.default_memory_pool().release_unused()  # or the pool creeps up over many shards
        write = write_parquet if self._format == "parquet" else write_npz
        path = self._next_path()
        self.written[path.name] = write(path, columns)
