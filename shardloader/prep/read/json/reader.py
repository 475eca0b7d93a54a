"""JSON lines and JSON arrays: one row a record."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from shardloader.prep.read.chunk import Advance, Chunk, Parse, chunk_of
from shardloader.prep.read.json.stream import (
    RECORD_DEPTH,
    bad_json,
    is_json_lines,
    past_limit,
    split_records,
)
from shardloader.prep.read.lines import skip_lines
from shardloader.prep.read.records import CELLS_A_BYTE, CONVERSION_ERRORS, chunk_of_records
from shardloader.prep.read.text import InputFile, Lines, arrow_buffer, read_blocks, read_text
from shardloader.prep.settings import Reading, fold

_SAMPLE_BYTES = 16 << 10
# pyarrow would round such an integer to a float without a word.
_HUGE_INTEGER = re.compile(rb"[\[:,]\s*-?(?:9\d{15}|\d{17,})\s*[\]},]")


def read_records(source: InputFile, reading: Reading, advance: Advance) -> Iterator[Parse]:
    head = next(read_text(source, reading.encoding, int), "")
    if reading.skip_lines or is_json_lines(head, source.format == "jsonl"):
        for block in skip_lines(read_blocks(source, reading.encoding, advance), reading.skip_lines):
            yield partial(_parse, source, reading, block, None)
    else:
        for data, lines in split_records(source, read_text(source, reading.encoding, advance)):
            yield partial(_parse, source, reading, Lines(data, lines[0]), lines)


def _parse(source: InputFile, reading: Reading, block: Lines, lines: Sequence[int] | None) -> Chunk:
    def numbered() -> list[tuple[int, bytes]]:
        texts = block.data.split(b"\n")
        numbers = lines or range(block.line, block.line + len(texts))
        return [(n, text) for n, text in zip(numbers, texts, strict=False) if text.strip()]

    def locate(row: int) -> str:
        records = numbered()
        return f"{source.name}: line {records[min(row, len(records) - 1)][0]}"

    if not reading.as_records and (table := _parse_fast(block.data, reading)) is not None:
        return chunk_of(table, locate, reading)
    records = [_load(source, line, text) for line, text in numbered()]
    if reading.as_records:
        return Chunk({}, len(records), locate, (), records=records)
    return chunk_of_records(records, locate, reading, max(len(block.data), _SAMPLE_BYTES))


def _needs_dumping(kind: pa.DataType, as_text: set[str], name: str = "") -> bool:
    """Whether a field that is to be text, or a part of this one that is, holds something else."""
    if name and fold(name) in as_text:
        return kind not in (pa.string(), pa.null())
    members = kind if pa.types.is_struct(kind) else ()
    return any(
        _needs_dumping(member.type, as_text, f"{name}.{member.name}" if name else member.name)
        for member in members
    )


def _parse_fast(data: bytes, reading: Reading) -> pa.Table | None:
    """The table by pyarrow, or None unless all the records have the keys and types of the first.

    Left to find the types itself, pyarrow would take strings for dates, follow any depth, and
    make a column of every key.
    """
    sample = data[: data.find(b"\n", min(_SAMPLE_BYTES, len(data) - 1))]
    try:
        kind = pa.infer_type([_decode(line) for line in sample.split(b"\n") if line.strip()])
        cells = str(kind).count(":") * np.count_nonzero(np.frombuffer(data, np.uint8) == ord("{"))
        if not pa.types.is_struct(kind) or cells > CELLS_A_BYTE * len(data):
            return None
        if _needs_dumping(kind, set(map(fold, reading.as_text))):
            return None
        table = pyarrow.json.read_json(
            arrow_buffer(data),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            pyarrow.json.ParseOptions(pa.schema(kind), unexpected_field_behavior="error"),
        )
        table.validate(full=True)
    except (*CONVERSION_ERRORS, RecursionError):
        return None
    return None if "double" in str(kind) and _HUGE_INTEGER.search(data) else table


def _decode(text: bytes) -> Any:
    """Raises RecursionError past the limit, which Python's own differs from version to version."""
    record = json.loads(text.decode())
    if text.count(b"[") + text.count(b"{") <= RECORD_DEPTH or isinstance(record, str):
        return record
    level = [record]
    for _ in range(RECORD_DEPTH):
        members = (value.values() if isinstance(value, dict) else value for value in level)
        level = [item for items in members for item in items if isinstance(item, list | dict)]
    if level:
        raise RecursionError
    return record


def _load(source: InputFile, line: int, text: bytes) -> dict[str, Any]:
    try:
        record = _decode(text)
    except json.JSONDecodeError as error:
        raise bad_json(source, line, error) from None
    except (RecursionError, ValueError) as error:
        raise past_limit(source, line, error) from None
    if isinstance(record, dict):
        return record
    return {"text" if isinstance(record, str) else "data": record}
