"""The grammar of a delimited file, and how to recognise it.

pyarrow parses the values. It cannot say where a record ends or which line a row came from, and it
passes over stray quotes, so those questions are answered here.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from shardloader.errors import DataError
from shardloader.prep.read.chunk import listing
from shardloader.prep.read.text import InputFile, LineBlock
from shardloader.prep.settings import ReadSettings

SAMPLE_RECORDS = 200
_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\x1f"  # for a single column, whose values may hold any of those
_NAME = re.compile(r"([^\W\d][\w.-]*)?")
_OPEN = rb'"[^"]*+(?:""[^"]*+)*'


class CsvRecord(NamedTuple):
    line: int
    end: int  # the position after it in its block
    cells: list[str]
    filled: int  # how many of the cells are not blank
    is_lone_empty: bool  # it is `""`, which is how a table of one column marks a missing value

    @property
    def is_names(self) -> bool:
        return all(_NAME.fullmatch(cell.strip()) for cell in self.cells)


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quotes: bool = True
    spaced: bool = False  # a space follows each delimiter

    @cached_property
    def _mark(self) -> bytes:
        return re.escape(self.delimiter.encode())

    @cached_property
    def _cell(self) -> bytes:
        plain = rb"[^\n%s]*+" % self._mark
        if not self.quotes:
            return plain
        lead = b" *+" if self.spaced else b""
        trail = b"" if self.delimiter == " " else b" *+"
        return rb'%s(?:%s"%s|(?!")%s)' % (lead, _OPEN, trail, plain)

    def whole(self, data: bytes) -> int:
        """Where the complete, well-formed records at the start of `data` end."""
        if not self.quotes or b'"' not in data:
            return len(data)
        stop = data.find(b"\n", data.rfind(b'"')) + 1  # Each line below that is a record.
        records = re.compile(rb"(?:%s(?:%s%s)*\n)*" % (self._cell, self._mark, self._cell))
        end = match.end() if (match := records.match(data, 0, stop)) else 0
        return len(data) if end == stop else end

    def is_open(self, data: bytes) -> bool:
        """Whether `data` is a record that stops inside quotes, and so may go on."""
        return bool(re.fullmatch(rb"(?:%s%s)* *%s" % (self._cell, self._mark, _OPEN), data))

    def without_spaces(self, data: bytes) -> bytes:
        cells = re.findall(rb" *+(%s[\n%s])" % (self._cell, self._mark), data)
        return b"".join(cells)

    def records(self, block: LineBlock) -> Iterator[CsvRecord]:
        """The records of a block, up to the first that is not well formed. Slow."""
        data, line, start = block.data, block.line, 0
        while end := data.find(b"\n", start) + 1:
            text = data[start : end - 1].decode()
            cells = text.split(self.delimiter)
            if self.quotes and '"' in text:
                cells, end = self._quoted_cells(data, start)
                if not cells:
                    return
            filled = len(cells) - list(map(str.strip, cells)).count("")
            yield CsvRecord(line, end, cells, filled, cells == [""] and bool(text))
            line, start = line + data.count(b"\n", start, end), end

    def _quoted_cells(self, data: bytes, position: int) -> tuple[list[str], int]:
        """The cells of the record at a position, and its end. No cells if it is not well formed."""
        pattern, cells = re.compile(rb"(%s)([\n%s])" % (self._cell, self._mark)), []
        while match := pattern.match(data, position):
            cell, position = match[1].decode(), match.end()
            if (cell.lstrip(" ") if self.spaced else cell).startswith('"'):
                cell = cell.strip(" ")[1:-1].replace('""', '"')
            cells.append(cell)
            if match[2] == b"\n":
                return cells, position
        return [], position

    def sample(self, block: LineBlock) -> list[CsvRecord]:
        return list(islice(self.records(block), SAMPLE_RECORDS))


def usual_width(records: list[CsvRecord]) -> tuple[int, int]:
    """The commonest number of cells (the larger on a tie), and how many records have it."""
    widths = Counter(len(record.cells) for record in records if record.filled)
    return max(widths.items(), key=lambda item: (item[1], item[0]), default=(0, 0))


def find_dialect(
    source: InputFile, head: LineBlock, reading: ReadSettings, delimiter: str | None
) -> Dialect:
    """The dialect in which most of the first records have the same number of cells."""
    usual = "\t" if source.format == "tsv" else ","
    if delimiter:
        return _best_quoting(head, delimiter, reading.quotes)
    fits = {}
    for mark in (mark for mark in _DELIMITERS if mark.encode() in head.data):
        dialect = _best_quoting(head, mark, reading.quotes)
        records = [record for record in dialect.sample(head) if record.filled]
        _, count = usual_width([record for record in records if len(record.cells) > 1])
        if count and _is_table(records, count, may_have_title=reading.skip_lines is None):
            fits[dialect] = count
    best = [dialect for dialect, count in fits.items() if count == max(fits.values())]
    if len(best) > 1 and usual == "\t":
        best = [dialect for dialect in best if dialect.delimiter == usual] or best
    if len(best) > 1:
        raise DataError(
            f"{source.name}: each of {listing(d.delimiter for d in best)} cuts the lines into "
            "even columns; say which separates the values with --delimiter"
        )
    if best:
        return best[0]
    dialect = _best_quoting(head, usual, reading.quotes)
    first = next((record.cells for record in dialect.sample(head) if record.filled), [])
    if usual == "," and reading.skip_lines is not None and len(reading.names or first) == 1:
        return replace(dialect, delimiter=_NO_DELIMITER, spaced=False)
    return dialect


def _is_table(records: list[CsvRecord], even: int, may_have_title: bool) -> bool:
    """Whether these are several columns, and not one that holds the delimiter now and then."""
    first = next(n for n, record in enumerate(records) if len(record.cells) > 1)
    if first == 0:
        return True
    alone = sum(len(record.cells) == 1 for record in records)
    return may_have_title and (even >= alone or (alone == first and records[first].is_names))


def _best_quoting(head: LineBlock, delimiter: str, quotes: bool | None) -> Dialect:
    literal, spaced = Dialect(delimiter, quotes=False), False
    if delimiter not in " \t" and f"{delimiter} ".encode() in head.data:
        # Where every row has a delimiter inside quotes, the header is narrower than their lines.
        spaced = any(
            all(cell.startswith(" ") for cell in line.cells[1:])
            for dialect in (literal, Dialect(delimiter, quotes is not False, True))
            for line in _likely_header(_table_rows(dialect, head))
        )
    quoted = Dialect(delimiter, quotes is not False, spaced)
    if quotes is None and delimiter == "\t":
        # Many TSV writers never quote, so a quote at the start of a value is only text.
        rest = head.data[quoted.whole(head.data) :]
        unfinished = quoted.is_open(rest) and b"\t" not in rest.partition(b"\n")[2]
        lines = _table_rows(literal, head)
        if rest and not unfinished and usual_width(lines)[1] >= len(lines) - 1:
            return literal
    return quoted


def _table_rows(dialect: Dialect, head: LineBlock) -> list[CsvRecord]:
    return [record for record in dialect.sample(head) if record.filled > 1]


def _likely_header(lines: list[CsvRecord]) -> list[CsvRecord]:
    least = min((len(line.cells) for line in lines[1:]), default=0)
    return [line for line in lines if len(line.cells) >= least][:1]
