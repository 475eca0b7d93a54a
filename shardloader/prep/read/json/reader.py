"""JSON lines and JSON arrays: one row a record."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from shardloader.errors import DataError
from shardloader.prep.read.chunk import (
    Advance,
    Chunk,
    Parse,
    chunk_of,
    first_failure,
    no_value,
    shown,
)
from shardloader.prep.read.json.stream import (
    RECORD_DEPTH,
    bad_json,
    is_json_lines,
    past_limit,
    split_records,
)
from shardloader.prep.read.lines import skip_lines
from shardloader.prep.read.text import InputFile, Lines, arrow_buffer, read_blocks, read_text
from shardloader.prep.settings import Reading, fold

_SAMPLE_BYTES = 16 << 10
_CELLS_A_BYTE = 4  # a table has a cell for each key in each record, whether that has the key or not
_CONVERSION_ERRORS = (pa.ArrowException, OverflowError, TypeError, ValueError)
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

    as_text = set(map(fold, reading.as_text))
    table = _parse_fast(block.data)
    if table is not None:
        chunk = chunk_of(table, locate, reading)
        if not any(_needs_dumping(name, a.type, as_text) for name, a in chunk.columns.items()):
            return chunk
    records = [_load(source, line, text, as_text) for line, text in numbered()]
    names = Counter(name for record in records for name in record)
    wanted = list(filter(reading.wants, names))
    if len(wanted) * len(records) > _CELLS_A_BYTE * max(len(block.data), _SAMPLE_BYTES):
        _check_gaps(records, {name: names[name] for name in wanted}, reading, locate)
    for name in wanted:
        if _convert([name]) is None:
            row = next(row for row, record in enumerate(records) if name in record)
            raise _half_a_pair(locate(row), f"the name {name!r}")
    columns = {
        name: _column(name, [record.get(name) for record in records], locate) for name in wanted
    }
    chunk = chunk_of(pa.table(columns), locate, reading)
    return Chunk(chunk.columns, len(records), locate, tuple(names))


def _check_gaps(
    records: list[dict[str, Any]],
    counts: dict[str, int],
    reading: Reading,
    locate: Callable[[int], str],
) -> None:
    """Refuse a key that most records lack, before a table of nulls is built for many such keys."""
    filled = set(map(fold, reading.filled))
    for name, count in counts.items():
        if 2 * count < len(records) and fold(name) not in filled:
            row = next(row for row, record in enumerate(records) if name not in record)
            parent = name.rpartition(".")[0]
            raise DataError(
                f"{locate(row)}: field {name!r}, one of {len(counts):,} keys: {no_value(name)}"
                + (f", or keep the object as JSON with --type {parent}=text" if parent else "")
            )


def _needs_dumping(name: str, kind: pa.DataType, as_text: set[str]) -> bool:
    """Whether a field that is to be text, or a part of one, was parsed as something else."""
    if fold(name) in as_text:
        return kind not in (pa.large_string(), pa.null())
    return any(fold(name).startswith(parent + ".") for parent in as_text)


def _parse_fast(data: bytes) -> pa.Table | None:
    """The table by pyarrow, or None unless all the records have the keys and types of the first.

    Left to find the types itself, pyarrow would take strings for dates, follow any depth, and
    make a column of every key.
    """
    sample = data[: data.find(b"\n", min(_SAMPLE_BYTES, len(data) - 1))]
    try:
        kind = pa.infer_type([_decode(line) for line in sample.split(b"\n") if line.strip()])
        cells = str(kind).count(":") * np.count_nonzero(np.frombuffer(data, np.uint8) == ord("{"))
        if not pa.types.is_struct(kind) or cells > _CELLS_A_BYTE * len(data):
            return None
        table = pyarrow.json.read_json(
            arrow_buffer(data),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            pyarrow.json.ParseOptions(pa.schema(kind), unexpected_field_behavior="error"),
        )
        table.validate(full=True)
    except (*_CONVERSION_ERRORS, RecursionError):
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


def _load(source: InputFile, line: int, text: bytes, as_text: set[str]) -> dict[str, Any]:
    try:
        record = _decode(text)
    except json.JSONDecodeError as error:
        raise bad_json(source, line, error) from None
    except (RecursionError, ValueError) as error:
        raise past_limit(source, line, error) from None
    if not isinstance(record, dict):
        record = {"text" if isinstance(record, str) else "data": record}
    return dict(_flatten(record, "", as_text))


def _flatten(record: dict[str, Any], prefix: str, as_text: set[str]) -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        name = prefix + key
        if as_text and fold(name) in as_text and not isinstance(value, str | None):
            yield name, json.dumps(value, ensure_ascii=False)
        elif isinstance(value, dict):
            yield from _flatten(value, name + ".", as_text)
        else:
            yield name, value


def _column(name: str, values: list[Any], locate: Callable[[int], str]) -> pa.Array:
    # Before pyarrow makes a column of each key of those records.
    for row, value in enumerate(values):
        if type(value) is list and _holds_records(value):
            raise DataError(
                f"{locate(row)}: field {name!r} is a list of records, which a shard cannot "
                f"store; keep it as JSON with --type {name}=text, or choose other fields "
                "with --fields"
            )
    if (array := _convert(values)) is not None:
        return array
    row = first_failure(len(values), lambda count: _convert(values[:count]) is not None)
    value = values[row]
    if isinstance(value, str) and _convert([value]) is None:
        raise _half_a_pair(locate(row), f"field {name!r}")
    earlier = next((v for v in values[:row] if v is not None), None)
    clash = (
        "which fits no 64-bit type"
        if _convert([value]) is None
        else f"where earlier rows hold values like {shown(earlier)}"
    )
    raise DataError(
        f"{locate(row)}: field {name!r} is {shown(value)}, {clash}; mend it, keep the field as "
        f"text with --type {name}=text, or choose other fields with --fields"
    )


def _holds_records(items: list[Any]) -> bool:
    while (kinds := set(map(type, items))) and dict not in kinds and list in kinds:
        items = [item for inner in items if type(inner) is list for item in inner]
    return dict in kinds


def _half_a_pair(place: str, what: str) -> DataError:
    return DataError(
        f"{place}: {what} holds half of a surrogate pair, which is no character; "
        "mend the \\u escape"
    )


def _convert(values: list[Any]) -> pa.Array | None:
    kinds = set(map(type, values))
    if bool in kinds and kinds & {int, float}:
        return None  # pyarrow would count true as 1.0
    try:
        if {int, float} <= kinds:  # pyarrow refuses any integer past 2**53, even an exact one
            values = [float(v) if type(v) is int and float(v) == v else v for v in values]
        return pa.array(values)
    except _CONVERSION_ERRORS:
        return None
