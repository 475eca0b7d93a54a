"""Shuffle more rows than fit in memory, by sorting them on a random key.

Rows are partitioned into files by the top bits of their keys. A file that is still too large to
sort is partitioned by the next bits, so memory and open files are bounded for any size of corpus.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.ipc

from shardloader.ordering import derive_seed

MEMORY_BYTES = 16 << 20
_PARTITION_BYTES = 4 << 20  # partitioned at once, so that no write to a file is tiny
_MOST_BITS = 7  # 128 files are open at once


def shuffled(
    tables: Iterable[pa.Table], rows: int | None, seed: int, scratch: Path
) -> Iterator[pa.Table]:
    """All the rows, in an order that depends only on the seed and on their number.

    `rows` is about that number, if it is known. It only chooses how many files are used.
    """
    generator = np.random.PCG64(derive_seed(seed, "shuffle"))
    keyed = (t.add_column(0, "", pa.array(generator.random_raw(t.num_rows))) for t in tables)
    for table in _sorted(keyed, rows, 64, scratch / "bucket"):
        yield table.remove_column(0)


def _sorted(
    tables: Iterator[pa.Table], rows: int | None, bits: int, stem: Path
) -> Iterator[pa.Table]:
    """Sort rows whose keys differ only in their lowest `bits` bits."""
    held = _gather(tables, MEMORY_BYTES)
    if not held:
        return
    whole = pa.concat_tables(held)
    if whole.nbytes < MEMORY_BYTES or bits < _MOST_BITS:
        rest = pa.concat_tables([whole, *tables])
        yield rest.take(np.argsort(rest.column(0).to_numpy(), kind="stable"))
        return
    # Each write has a fixed cost for every column, so there are no more files than are needed.
    used = min((2 * rows // whole.num_rows + 1).bit_length(), _MOST_BITS) if rows else _MOST_BITS
    del whole
    held.reverse()
    tables = chain((held.pop() for _ in range(len(held))), tables)
    for path, count in _partition(tables, bits - used, 1 << used, stem):
        with open(path, "rb") as file:
            bucket = (pa.Table.from_batches([batch]) for batch in pyarrow.ipc.open_stream(file))
            yield from _sorted(bucket, count, bits - used, path)
        path.unlink()


def _gather(tables: Iterator[pa.Table], nbytes: int) -> list[pa.Table]:
    held = []
    while nbytes > 0 and (table := next(tables, None)) is not None:
        held.append(table)
        nbytes -= table.nbytes
    return held


def _partition(
    tables: Iterator[pa.Table], shift: int, files: int, stem: Path
) -> list[tuple[Path, int]]:
    """The files in the order of their keys, each with its number of rows."""
    paths = [stem.with_name(f"{stem.name}-{bucket}") for bucket in range(files)]
    totals = np.zeros(files, np.int64)
    writers = {}
    with ExitStack() as stack:
        while held := _gather(tables, _PARTITION_BYTES):
            table = pa.concat_tables(held)
            buckets = (table.column(0).to_numpy() >> np.uint64(shift)).astype(np.uint8) % files
            table = table.take(np.argsort(buckets, kind="stable")).combine_chunks()
            start, counts = 0, np.bincount(buckets, minlength=files)
            totals += counts
            for bucket in np.flatnonzero(counts):
                if bucket not in writers:
                    file = stack.enter_context(open(paths[bucket], "wb"))
                    writers[bucket] = stack.enter_context(
                        pyarrow.ipc.new_stream(file, table.schema)
                    )
                writers[bucket].write_table(table.slice(start, counts[bucket]))
                start += counts[bucket]
    return [(paths[bucket], int(totals[bucket])) for bucket in sorted(writers)]
