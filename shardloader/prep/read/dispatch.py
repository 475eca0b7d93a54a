"""One reader a kind of input. Each yields functions that parse a chunk, to be run in threads."""

from collections.abc import Iterator

from shardloader.prep.read.arrays import read_numpy, read_table
from shardloader.prep.read.chunk import Advance, Parse
from shardloader.prep.read.csv.reader import read_delimited
from shardloader.prep.read.json.reader import read_records
from shardloader.prep.read.lines import read_lines
from shardloader.prep.read.text import InputFile
from shardloader.prep.settings import Reading

_READERS = {
    "text": read_lines,
    "csv": read_delimited,
    "tsv": read_delimited,
    "json": read_records,
    "jsonl": read_records,
    "parquet": read_table,
    "arrow": read_table,
    "npy": read_numpy,
    "npz": read_numpy,
}


def read_file(source: InputFile, reading: Reading, advance: Advance) -> Iterator[Parse]:
    return _READERS[source.format](source, reading, advance)
