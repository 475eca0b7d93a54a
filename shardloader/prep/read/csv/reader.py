"""CSV and TSV. Every cell is read as text; `cells.py` settles the types over the whole input."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, chain, islice, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from shardloader.columns.column import Ints
from shardloader.errors import DataError
from shardloader.prep.advice import flag, names_flag
from shardloader.prep.read.chunk import (
    Advance,
    Chunk,
    Parse,
    first_true,
    is_blank,
    one_array,
    shown,
    string_buffers,
)
from shardloader.prep.read.csv.dialect import SAMPLE_RECORDS, CsvRecord, Dialect, find_dialect
from shardloader.prep.read.csv.header import find_header
from shardloader.prep.read.text import InputFile, LineBlock, arrow_buffer, check_size, read_blocks
from shardloader.prep.settings import ReadSettings, fold

# A row as its cells between tabs: the word comes first, and only numbers follow it.
_TOTALS = re.compile(
    r"(?i)\s*((grand )?total[es]?|sum(me)?|gesamt(ergebnis)?|итого|合[计計]):? *\t\W*\d[\W\d]*"
)


def read_delimited(source: InputFile, reading: ReadSettings, advance: Advance) -> Iterator[Parse]:
    blocks = read_blocks(source, reading, advance)
    blocks = (replace(block, data=block.data.replace(b"\r", b"\n")) for block in blocks)
    head = _head(blocks)
    delimiter = reading.delimiter
    if hint := re.match(rb'"?sep=([^\n\w"])"?\n', head.data):  # Excel's way to say it
        delimiter, head = delimiter or hint[1].decode(), head.after(hint.end())
    if not head.data.strip():
        return
    dialect = find_dialect(source, head, reading, delimiter)
    whole = _whole_records(source, dialect, chain([head], blocks))
    first = next(whole)
    records = dialect.sample(first)
    if not any(record.filled for record in records):
        first = next(whole, first)  # raises if a bad quote hid the header
        records = dialect.sample(first)
        if not any(record.filled for record in records):
            return
    if reading.names:
        header, header_line = list(reading.names), reading.skip_lines or 0
    else:
        stated = reading.skip_lines is not None
        found = next(r for r in records if r.filled) if stated else find_header(source, records)
        header, header_line, first = found.cells, found.line, first.after(found.end)
    names = _field_names(source, header, header_line)
    table = _TableParser(source, reading, dialect, header, header_line, names)
    filled = _filled(_joined(chain([first], whole), len(names)), dialect, len(names))
    for block, following in pairwise(chain(filled, [None])):
        assert block is not None
        yield partial(table.parse, block, is_last=following is None)


def _head(blocks: Iterator[LineBlock]) -> LineBlock:
    """Enough of the start to recognise the file by."""
    head = next(blocks, LineBlock(b"", 1))
    for block in islice(blocks, 8 if head.data.count(b"\n") < SAMPLE_RECORDS else 0):
        head = replace(head, data=head.data + block.data)
    return head


def _joined(blocks: Iterator[LineBlock], columns: int) -> Iterator[LineBlock]:
    """Larger blocks for a wider table, since each column of a chunk has a fixed cost.

    The first are smaller, so that a short file is still shared among the threads.
    """
    size, most = columns // 16 + 1, min(columns // 3 + 1, 8)
    while own := list(islice(blocks, min(size, most))):
        yield LineBlock(b"".join(block.data for block in own), own[0].line)
        size += 1


def _filled(blocks: Iterator[LineBlock], dialect: Dialect, columns: int) -> Iterator[LineBlock]:
    """The blocks that hold a value, each with the empty ones that come just before it."""
    quoted = '|""(?!")' if dialect.quotes and columns > 1 else ""
    empty = re.compile(rf"(?:[\s{re.escape(dialect.delimiter)}]++{quoted})*+".encode())
    held: list[LineBlock] = []
    for block in blocks:
        held.append(block)
        if not empty.fullmatch(block.data):
            yield LineBlock(b"".join(own.data for own in held), held[0].line)
            held = []


def _whole_records(
    source: InputFile, dialect: Dialect, blocks: Iterator[LineBlock]
) -> Iterator[LineBlock]:
    """Cut the blocks anew, so that none ends inside quotes."""
    rest = None
    for block in blocks:
        if rest is not None:
            block = LineBlock(rest.data + block.data, rest.line)
        cut = dialect.whole(block.data)
        rest = block.after(cut) if cut < len(block.data) else None
        if rest is not None and not dialect.is_open(rest.data):
            raise DataError(
                f"{source.name}: line {rest.line}: a quoted value does not end at a delimiter; "
                + _quote_advice()
            )
        if cut:
            yield LineBlock(block.data[:cut], block.line)
        if rest is not None:
            check_size(source, rest.line, len(rest.data), "look for a quote that is never closed")
    if rest is not None:
        raise DataError(
            f"{source.name}: line {rest.line}: a quote is never closed; {_quote_advice()}"
        )


def _quote_advice() -> str:
    return f'write a quote inside a value as "", or pass {flag("quotes", False)} if quotes are text'


def _field_names(source: InputFile, header: list[str], line: int) -> list[str]:
    names = [unicodedata.normalize("NFC", cell).strip() for cell in header]
    seen: dict[str, int] = {}
    for column, name in enumerate(names, 1):
        if name and seen.setdefault(fold(name), column) != column:
            raise DataError(
                f"{source.name}: columns {seen[fold(name)]} and {column} are both named {name!r}; "
                f"rename one, or pass --names A,B,... with {flag('skip_lines', line)}"
            )
    return names


def _in_all(masks: Iterable[pa.Array]) -> NDArray[np.bool_]:
    """The rows that are true in every mask. It takes no more masks once there is no such row."""
    for rows in accumulate(masks, pc.and_):
        if not rows.true_count:
            break
    return np.array(rows.to_numpy(zero_copy_only=False))


def _lower(cells: pa.Array) -> pa.Array:
    return pc.utf8_lower(pc.utf8_trim_whitespace(cells))


def _may_number_rows(cells: pa.Array) -> bool:
    """Whether these are blank, or distinct whole numbers, as a shuffled pandas index is."""
    cells = pc.utf8_trim_whitespace(cells.filter(pc.invert(is_blank(cells))))
    return bool(pc.utf8_is_decimal(cells).true_count == len(cells) == len(cells.unique()))


@dataclass(frozen=True)
class _TableParser:
    source: InputFile
    reading: ReadSettings
    dialect: Dialect
    header: list[str]
    header_line: int
    names: list[str]

    def parse(self, block: LineBlock, is_last: bool) -> Chunk:
        arrays = self._cells(block)
        if self.dialect.delimiter == "\t" and self.dialect.quotes and self.reading.quotes is None:
            self._check_lone_quotes(block, arrays)
        rows, dropped = self._data_rows(block, arrays, is_last)
        if len(arrays) == 1:
            missing = "" if self.reading.keep_blank and not self.reading.filled else None
            arrays = [pc.if_else(pc.equal(arrays[0], "").fill_null(True), missing, arrays[0])]
        if rows is not None:
            arrays = [array.take(rows) for array in arrays]
        locate = partial(self._locate, block, rows)
        columns = {}
        for column, (name, array) in enumerate(zip(self.names, arrays, strict=True)):
            if name and self.reading.wants(name):
                columns[name] = array
            elif not (name or self.reading.fields or (column == 0 and _may_number_rows(array))):
                self._check_unnamed(column, array, locate)
        names = tuple(name for name in self.names if name)
        delimiter = self.dialect.delimiter
        return Chunk(columns, len(arrays[0]), locate, names, delimiter, dropped=dropped)

    def _data_rows(
        self, block: LineBlock, arrays: list[pa.Array], is_last: bool
    ) -> tuple[Ints | None, int]:
        """The records that are rows, or None for all, and how many empty rows are left out."""
        locate = partial(self._locate, block, None)
        if len(arrays) == 1:  # A null is an empty line, and "" had quotes, which make it a row.
            empty = _in_all([pc.utf8_is_space(arrays[0]).fill_null(True)])
            ends = np.zeros_like(empty)
        else:  # Files that were joined with `cat` repeat their header.
            empty, ends = _in_all(map(is_blank, arrays)), self._headers(arrays)
        if is_last and self.reading.totals != "keep":
            for row in np.flatnonzero(~(empty | ends))[-1:].tolist():
                ends[row] = self._is_totals([array[row] for array in arrays], partial(locate, row))
        if not (empty.any() or ends.any()):
            return None, 0
        # Empty records are no rows if the end of the file, a header or the totals come next.
        filled = np.flatnonzero(~empty)
        rows = np.flatnonzero(~np.append(ends[filled], is_last)[np.cumsum(~empty) - ~empty])
        gaps = rows[empty[rows]].tolist()
        if not gaps or self._keeps_empty(partial(locate, gaps[0])):
            return rows, 0
        return rows[~empty[rows]], len(gaps)

    def _headers(self, arrays: list[pa.Array]) -> NDArray[np.bool_]:
        """Which records are the header, in any letter case."""
        column = next((at for at, name in enumerate(self.names) if name), 0)
        cell, name = self.header[column], self.names[column]
        # To save time, only the cells that begin as the name may are put in lower case.
        starts = [own.encode()[0] for own in (cell, name.lower(), name.upper(), " ") if own]
        data, offsets = string_buffers(arrays[column])
        found = np.isin(np.append(data, np.uint8(0))[offsets[:-1]], starts) | (not name)
        if len(rows := np.flatnonzero(found)):
            header = _lower(pa.array(self.header, pa.large_string()))
            found[rows] = _in_all(map(pc.equal, (_lower(a.take(rows)) for a in arrays), header))
        return found

    def _is_totals(self, cells: list[pa.Scalar], place: Callable[[], str]) -> bool:
        found = bool(_TOTALS.fullmatch("\t".join(map(str, cells))))
        if found and self.reading.totals is None:
            raise DataError(
                f"{place()}: looks like a row of totals; pass {flag('totals', 'drop')} "
                f"or, if it is data, {flag('totals', 'keep')}"
            )
        return found

    def _keeps_empty(self, place: Callable[[], str]) -> bool:
        """Whether an empty record among the others is a row of missing values, and no spacer."""
        if self.reading.keep_blank is not None:
            return self.reading.keep_blank
        filled = set(map(fold, self.reading.filled))
        chosen = {fold(name) for name in self.names if name and self.reading.wants(name)}
        if chosen & filled and chosen - filled:
            raise DataError(
                f"{place()}: all its cells are empty, and only some fields have a --fill; pass "
                f"{flag('keep_blank', True)} if it is a row of missing values, or else "
                + flag("keep_blank", False)
            )
        return bool(chosen & filled)

    def _check_unnamed(self, column: int, cells: pa.Array, locate: Callable[[int], str]) -> None:
        """Raise unless the column is empty, as after a trailing delimiter."""
        if (row := first_true(pc.invert(is_blank(cells)))) is None:
            return
        names = [name or f"column{number}" for number, name in enumerate(self.names, 1)]
        others = f" or leave it out with {names_flag('fields', filter(None, self.names))}"
        raise DataError(
            f"{locate(row)}: column {column + 1} holds {shown(cells[row].as_py())} but has no "
            f"name; keep it with {names_flag('names', names)} "
            + flag("skip_lines", self.header_line)
            + ("" if self.reading.as_records else others)  # a transform is given every column
        )

    def _check_lone_quotes(self, block: LineBlock, arrays: list[pa.Array]) -> None:
        """Many TSV writers never quote, so two lone quotes may enclose what are whole rows."""
        if not any(pc.match_substring(array, "\n").true_count for array in arrays):
            return
        start = 0
        for record in self.dialect.records(block):
            lines, start = block.data[start : record.end].splitlines(), record.end
            tabs = [line.count(b"\t") for line in lines if line.strip()]
            if len(tabs) > 1 and set(tabs) == {len(self.names) - 1}:
                raise DataError(
                    f"{self.source.name}: line {record.line}: quotes enclose {len(lines)} lines "
                    f"that could each be a row; pass {flag('quotes', True)} or, if quotes are "
                    f"only text, {flag('quotes', False)}"
                )

    def _cells(self, block: LineBlock) -> list[pa.Array]:
        data = self.dialect.without_spaces(block.data) if self.dialect.spaced else block.data
        keys = [str(column) for column in range(len(self.names))]
        try:
            table = pyarrow.csv.read_csv(
                arrow_buffer(data),
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=len(data) + 1, column_names=keys
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self.dialect.delimiter,
                    quote_char='"' if self.dialect.quotes else False,
                    newlines_in_values=True,
                    ignore_empty_lines=len(keys) > 1,
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(keys, pa.large_string()),
                    null_values=[""],
                    strings_can_be_null=len(keys) == 1,
                    quoted_strings_can_be_null=False,
                    check_utf8=False,  # The block was decoded when it was read.
                ),
            )
        except pa.ArrowInvalid:
            rows = [self._fitted(record) for record in self._rows(replace(block, data=data))]
            return [pa.array([row[int(key)] for row in rows], pa.large_string()) for key in keys]
        return list(map(one_array, table.columns))

    def _fitted(self, record: CsvRecord) -> Sequence[str | None]:
        """Fit a record to the table's width. Raises unless only empty cells make it differ."""
        width, cells = len(self.names), record.cells
        if not record.filled:
            return [""] * width if width > 1 or record.is_lone_empty else [None]
        if any(cell.strip() for cell in cells[width:]) or any(self.names[len(cells) :]):
            raise DataError(
                f"{self.source.name}: line {record.line}: the table has {width} columns and this "
                f"line {len(cells)}, {shown(cells)}; mend or remove it (a value that holds "
                f"{self.dialect.delimiter!r} needs quotes), or set --delimiter, --skip-lines or "
                + flag("quotes", False)
            )
        return (cells + [""] * width)[:width]

    def _rows(self, block: LineBlock) -> Iterator[CsvRecord]:
        """The records that `_cells` has. An empty line is one only in a table of one column."""
        records = self.dialect.records(block)
        return (r for r in records if r.filled or len(r.cells) > 1 or len(self.names) == 1)

    def _locate(self, block: LineBlock, rows: Ints | None, row: int) -> str:
        at = row if rows is None or row >= len(rows) else rows[row]
        record = next(islice(self._rows(block), at, None), None)
        return f"{self.source.name}: line {record.line if record else block.line}"
