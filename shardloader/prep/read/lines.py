"""Plain text: one row a line, in the field `text`."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardloader.prep.read.chunk import Advance, Chunk, Parse, is_blank
from shardloader.prep.read.text import InputFile, Lines, read_blocks
from shardloader.prep.settings import Reading


def read_lines(source: InputFile, reading: Reading, advance: Advance) -> Iterator[Parse]:
    for block in skip_lines(read_blocks(source, reading.encoding, advance), reading.skip_lines):
        yield partial(_parse, source, block, reading.keep_blank)


def skip_lines(blocks: Iterator[Lines], count: int | None) -> Iterator[Lines]:
    for block in blocks:
        left = (count or 0) - block.line + 1
        if left > 0:
            block = block.after(len(block.data) - len(block.data.split(b"\n", left)[-1]))
        if block.data:
            yield block


def _parse(source: InputFile, block: Lines, keep_blank: bool) -> Chunk:
    whole = pa.array([block.data[:-1]], pa.large_binary()).view(pa.large_string())
    lines = pc.split_pattern(whole, "\n").flatten()
    numbers = np.arange(block.line, block.line + len(lines))
    if not keep_blank:
        kept = pc.invert(is_blank(lines))
        lines, numbers = lines.filter(kept), numbers[kept.to_numpy(zero_copy_only=False)]
    return Chunk(
        {"text": lines}, len(lines), lambda row: f"{source.name}: line {numbers[row]}", ("text",)
    )
