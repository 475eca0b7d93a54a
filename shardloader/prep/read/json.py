"""JSON lines and JSON arrays, with one row a record.

JSON that is not one record a line is first cut into records, without holding the whole file.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from shardloader.errors import DataError
from shardloader.prep.advice import flag
from shardloader.prep.read import chunk
from shardloader.prep.read.chunk import Advance, Chunk, Parse, chunk_of, shown
from shardloader.prep.read.records import CELLS_A_BYTE, CONVERSION_ERRORS, chunk_of_records
from shardloader.prep.read.text import (
    InputFile,
    LineBlock,
    arrow_buffer,
    check_size,
    read_blocks,
    read_text,
)
from shardloader.prep.settings import ReadSettings, fold

_SAMPLE_BYTES = 16 << 10
# pyarrow would round such an integer to a float without a word.
_HUGE_INTEGER = re.compile(rb"[\[:,]\s*-?(?:9\d{15}|\d{17,})\s*[\]},]")
RECORD_DEPTH = 500  # well within what Python and pyarrow can follow by recursion

_SPACE = re.compile(r"[ \t\r\n]*")
_STRING = r'"(?:[^"\\]|\\.)*"'
_MEMBER = rf"\s*{_STRING}\s*:\s*(?:{_STRING}|[\w.+-]+)\s*"
# {"version": 1, "data": [{...}, {...}]}: the records are the list inside.
_WRAPPER = re.compile(rf"\{{(?:{_MEMBER},)*\s*{_STRING}\s*:\s*\[(?=\s*\{{)")
_WRAPPER_END = re.compile(rf"(?:,{_MEMBER})*\}}")
_LOOKAHEAD = 1 << 16


def read_records(source: InputFile, reading: ReadSettings, advance: Advance) -> Iterator[Parse]:
    head = next(read_text(source, reading.encoding, int), "")
    if reading.skip_lines or _is_json_lines(head, source.format == "jsonl"):
        for block in read_blocks(source, reading, advance):
            yield partial(_parse, source, reading, block, None)
    else:
        for data, lines in _split_records(source, read_text(source, reading.encoding, advance)):
            yield partial(_parse, source, reading, LineBlock(data, lines[0]), lines)


def _parse(
    source: InputFile, reading: ReadSettings, block: LineBlock, lines: Sequence[int] | None
) -> Chunk:
    def numbered() -> list[tuple[int, bytes]]:
        texts = block.data.split(b"\n")
        numbers = lines or range(block.line, block.line + len(texts))
        return [(n, text) for n, text in zip(numbers, texts, strict=False) if text.strip()]

    def locate(row: int) -> str:
        records = numbered()
        return f"{source.name}: line {records[min(row, len(records) - 1)][0]}"

    if not reading.as_records and (table := _parse_fast(block.data, reading)) is not None:
        found, filled = chunk_of(table, locate, reading), set(map(fold, reading.filled))
        columns = {fold(name): values for name, values in found.columns.items()}
        # pyarrow does not tell a null from an absent key.
        if not any(values.null_count for key, values in columns.items() if key not in filled):
            return replace(found, key_counts=dict.fromkeys(columns, found.rows))
    records = [_load(source, line, text) for line, text in numbered()]
    if reading.as_records:
        return Chunk({}, len(records), locate, (), records=records)
    return chunk_of_records(records, locate, reading, max(len(block.data), _SAMPLE_BYTES))


def _needs_dumping(kind: pa.DataType, as_text: set[str], name: str = "") -> bool:
    """Whether a field that must be stored as text, at or below `name`, holds other values."""
    if name and fold(name) in as_text:
        return kind not in (pa.string(), pa.null())
    members = kind if pa.types.is_struct(kind) else ()
    return any(
        _needs_dumping(member.type, as_text, f"{name}.{member.name}" if name else member.name)
        for member in members
    )


def _parse_fast(data: bytes, reading: ReadSettings) -> pa.Table | None:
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
        if _needs_dumping(kind, {*map(fold, reading.as_text), *reading.chat_keys}):
            return None
        table = pyarrow.json.read_json(
            arrow_buffer(data),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            pyarrow.json.ParseOptions(pa.schema(kind), unexpected_field_behavior="error"),
        )
        table.validate(full=True)
    except (*CONVERSION_ERRORS, RecursionError):
        return None
    arrays = (array for column in table.columns for array in column.chunks)
    return None if any(map(_has_huge_float, arrays)) and _HUGE_INTEGER.search(data) else table


def _has_huge_float(array: pa.Array) -> bool:
    while pa.types.is_list(array.type):
        array = array.flatten()
    if pa.types.is_struct(array.type):
        return any(map(_has_huge_float, array.flatten()))
    return array.type == pa.float64() and (pc.max(pc.abs(array)).as_py() or 0) >= 2**53


def _decode(text: bytes) -> Any:
    """Parse one record. Raises RecursionError if it is nested deeper than `RECORD_DEPTH`.

    Python's own limit differs from version to version.
    """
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
        raise _bad_json(source, line, error) from None
    except (RecursionError, ValueError) as error:
        raise _past_limit(source, line, error) from None
    if isinstance(record, dict):
        return record
    return {"text" if isinstance(record, str) else "data": record}


def _is_json_lines(head: str, by_name: bool) -> bool:
    """Whether a file that starts with `head` has one record a line.

    `by_name` says that the file is named like JSON lines.
    """
    first, _, rest = head.strip().partition("\n")
    if re.match(r"\[\s*\{|\{\s*\n|\[\s*\n", head.lstrip()):
        return False
    if by_name:
        return True
    return first.rstrip().endswith(("}", "]")) and rest.lstrip().startswith(first[0])


def _bad_json(source: InputFile, line: int, error: json.JSONDecodeError) -> DataError:
    near = error.doc[error.pos : error.pos + 40].partition("\n")[0]
    place = f"at {shown(near)}" if near.strip() else "where it ends"
    cause = error.msg.removesuffix(" at").removesuffix(" starting")
    return DataError(
        f"{source.name}: line {line}: is not valid JSON {place} ({cause}); mend or remove it"
    )


def _past_limit(source: InputFile, line: int, error: RecursionError | ValueError) -> DataError:
    deep = f"is nested more than {RECORD_DEPTH} deep"
    cause = deep if isinstance(error, RecursionError) else "has a number of thousands of digits"
    return DataError(f"{source.name}: line {line}: the record {cause}; mend or remove it")


def _split_records(source: InputFile, pieces: Iterator[str]) -> Iterator[tuple[bytes, list[int]]]:
    """Groups of records as JSON lines, with the line on which each began."""
    texts: list[str] = []
    lines: list[int] = []
    size = 0
    for line, text in _records(_Scanner(source, pieces)):
        # A raw line end is never inside a JSON string.
        texts.append(text.replace("\n", " ").replace("\r", " "))
        lines.append(line)
        size += len(text)
        if size >= chunk.CHUNK_BYTES:
            yield "\n".join([*texts, ""]).encode(), lines
            texts, lines, size = [], [], 0
    if texts:
        yield "\n".join([*texts, ""]).encode(), lines


class _Scanner:
    def __init__(self, source: InputFile, pieces: Iterator[str]) -> None:
        self.source, self.pieces = source, pieces
        self.text, self.position, self.line = "", 0, 1
        self.decoder = json.JSONDecoder()

    def peek(self) -> str:
        """The next character that is not a space; empty at the end."""
        while True:
            self.skip(_SPACE)
            if len(self.text) - self.position > _LOOKAHEAD or not self._refill():
                return self.text[self.position : self.position + 1]

    def skip(self, pattern: re.Pattern[str]) -> bool:
        match = pattern.match(self.text, self.position)
        if match:
            self._move(match.end())
        return bool(match)

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self.position += found
        return found

    def value(self) -> tuple[int, str]:
        self.peek()
        while True:
            try:
                _, end = self.decoder.raw_decode(self.text, self.position)
            except json.JSONDecodeError as error:
                # Only a record that runs past what has been read can be mended by reading on.
                cut = error.msg.startswith("Unterminated") or len(self.text) - error.pos < 16
                if not (cut and self._refill()):
                    self._move(error.pos)
                    raise _bad_json(self.source, self.line, error) from None
                check_size(self.source, self.line, len(self.text), "rewrite it as JSON lines")
            except (RecursionError, ValueError) as error:
                raise _past_limit(self.source, self.line, error) from None
            else:
                found = self.line, self.text[self.position : end]
                self._move(end)
                return found

    def _move(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def _refill(self) -> bool:
        piece = next(self.pieces, None)
        if piece is not None:
            self.text, self.position = self.text[self.position :] + piece, 0
        return piece is not None


def _records(scanner: _Scanner) -> Iterator[tuple[int, str]]:
    if scanner.peek() == "{" and scanner.skip(_WRAPPER):
        yield from _items(scanner)
        if not (scanner.peek() and scanner.skip(_WRAPPER_END)) or scanner.peek():
            raise DataError(
                f"{scanner.source.name}: line {scanner.line}: more follows the first list of "
                "records, so it is unclear what the rows are; save that list as a file of its "
                f"own, or pass {flag('input_format', 'jsonl')} if each line is a row"
            )
    alone = scanner.source.format == "json"
    while scanner.peek():
        if scanner.take("["):
            yield from _items(scanner)
            continue
        line, text = scanner.value()
        if alone and not scanner.peek() and _looks_like_columns(json.loads(text)):
            raise DataError(
                f"{scanner.source.name}: is one object of lists or objects, which could be one row "
                "or the columns of a table; save a list of records (orient='records' in pandas), "
                f"or pass {flag('input_format', 'jsonl')} if it is one row"
            )
        alone = False
        yield line, text


def _looks_like_columns(value: object) -> bool:
    members = value.values() if isinstance(value, dict) else []
    return bool(members) and all(isinstance(m, list | dict) and len(m) > 1 for m in members)


def _items(scanner: _Scanner) -> Iterator[tuple[int, str]]:
    while not scanner.take("]"):
        yield scanner.value()
        if not scanner.take(",") and scanner.peek() != "]":
            error = json.JSONDecodeError("',' or ']' was expected", scanner.text, scanner.position)
            raise _bad_json(scanner.source, scanner.line, error)
