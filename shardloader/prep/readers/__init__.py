"""One reader a kind of input. Each yields functions that parse a chunk, to be run in threads."""

from collections.abc import Iterator

from shardloader.prep.readers.arrays import read_arrow, read_numpy, read_parquet
from shardloader.prep.readers.blocks import Source
from shardloader.prep.readers.chunk import Advance, Parse
from shardloader.prep.readers.delimited import read_delimited
from shardloader.prep.readers.lines import read_lines
from shardloader.prep.readers.records import read_records
from shardloader.prep.settings import Reading

_READERS = {
    "text": read_lines,
    "csv": read_delimited,
    "tsv": read_delimited,
    "json": read_records,
    "jsonl": read_records,
    "parquet": read_parquet,
    "arrow": read_arrow,
    "npy": read_numpy,
    "npz": read_numpy,
}


def read_source(source: Source, reading: Reading, advance: Advance) -> Iterator[Parse]:
    return _READERS[source.format](source, reading, advance)
