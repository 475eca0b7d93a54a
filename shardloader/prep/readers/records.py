"""JSON lines and JSON arrays: one row a record."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.json

from shardloader.errors import DataError
from shardloader.prep.readers.blocks import Block, Source, arrow_buffer, read_blocks, read_text
from shardloader.prep.readers.chunk import Advance, Chunk, Parse, chunk_of, first_failure, shown
from shardloader.prep.readers.json_stream import bad_json, is_json_lines, split_records
from shardloader.prep.readers.lines import skip_lines
from shardloader.prep.settings import Reading, fold

_CONVERSION_ERRORS = (pa.ArrowException, OverflowError, TypeError, ValueError)
# pyarrow would round such an integer to a float without a word.
_HUGE_INTEGER = re.compile(rb"[\[:,]\s*-?(?:9\d{15}|\d{17,})\s*[\]},]")


def read_records(source: Source, reading: Reading, advance: Advance) -> Iterator[Parse]:
    head = next(read_text(source, reading.encoding, int), "")
    if reading.skip_lines or is_json_lines(head, source.format == "jsonl"):
        for block in skip_lines(read_blocks(source, reading.encoding, advance), reading.skip_lines):
            yield partial(_parse, source, reading, block, None)
    else:
        for data, lines in split_records(source, read_text(source, reading.encoding, advance)):
            yield partial(_parse, source, reading, Block(data, lines[0]), lines)


def _parse(source: Source, reading: Reading, block: Block, lines: Sequence[int] | None) -> Chunk:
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
    names = list(dict.fromkeys(name for record in records for name in record))
    for name in filter(reading.wants, names):
        if _convert([name]) is None:
            row = next(row for row, record in enumerate(records) if name in record)
            raise _half_a_pair(locate(row), f"the name {name!r}")
    columns = {
        name: _column(name, [record.get(name) for record in records], locate)
        for name in names
        if reading.wants(name)
    }
    chunk = chunk_of(pa.table(columns), locate, reading)
    return Chunk(chunk.columns, len(records), locate, tuple(names))


def _needs_dumping(name: str, kind: pa.DataType, as_text: set[str]) -> bool:
    """Whether a field that is to be text, or a part of one, was parsed as something else."""
    if fold(name) in as_text:
        return kind not in (pa.large_string(), pa.null())
    return any(fold(name).startswith(parent + ".") for parent in as_text)


def _parse_fast(data: bytes) -> pa.Table | None:
    """The table by pyarrow, or None if the block needs a closer look."""
    options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1)
    if not data.lstrip().startswith(b"{"):
        return None
    try:
        table = pyarrow.json.read_json(arrow_buffer(data), options)
        schema = pa.schema(_without_times(pa.struct(table.schema)))
        if schema != table.schema:  # strings that look like dates stay strings
            parsing = pyarrow.json.ParseOptions(explicit_schema=schema)
            table = pyarrow.json.read_json(arrow_buffer(data), options, parsing)
        table.validate(full=True)
    except (pa.ArrowException, UnicodeError):
        return None
    return None if "double" in str(schema.types) and _HUGE_INTEGER.search(data) else table


def _without_times(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_without_times(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(_without_times(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _load(source: Source, line: int, text: bytes, as_text: set[str]) -> dict[str, Any]:
    try:
        record = json.loads(text.decode())
    except json.JSONDecodeError as error:
        raise bad_json(source, line, error) from None
    except (RecursionError, ValueError):
        raise DataError(f"{source.name}: line {line}: is nested or runs on too far") from None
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
