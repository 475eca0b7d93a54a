"""CSV and TSV. Every cell is read as text; `cells.py` settles the types over the whole input."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, chain, islice, pairwise

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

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
    blank = f" \t\n{dialect.delimiter}".encode()
    joined = _joined(chain([first], whole), len(names))
    filled = (block for block in joined if block.data.lstrip(blank))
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


def _in_all(masks: Iterable[pa.Array]) -> pa.Array:
    """The rows that are true in every mask. It takes no more masks once there is no such row."""
    for rows in accumulate(masks, pc.and_):
        if not rows.true_count:
            break
    return rows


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
        arrays, locate = self._cells(block), partial(self._locate, block)
        if self.dialect.delimiter == "\t" and self.dialect.quotes and self.reading.quotes is None:
            self._check_lone_quotes(block, arrays)
        if len(arrays) == 1:  # pyarrow passes over empty lines, so an empty cell had quotes
            arrays = [pc.if_else(pc.equal(arrays[0], ""), None, arrays[0])]
        dropped = _in_all(map(is_blank, arrays)).fill_null(False)
        if len(arrays) > 1:  # files joined with `cat` repeat their header
            cells = [cell.lstrip(" ") if self.dialect.spaced else cell for cell in self.header]
            dropped = pc.or_(dropped, _in_all(map(pc.equal, arrays, cells)))
        if dropped.true_count:
            arrays = [array.filter(pc.invert(dropped)) for array in arrays]
        if is_last and self.reading.totals != "keep":
            arrays = self._without_totals(arrays, locate)
        columns = {}
        for column, (name, array) in enumerate(zip(self.names, arrays, strict=True)):
            if name and self.reading.wants(name):
                columns[name] = array
            elif not (name or self.reading.fields or (column == 0 and _may_number_rows(array))):
                self._check_unnamed(column, array, locate)
        names = tuple(name for name in self.names if name)
        return Chunk(columns, len(arrays[0]), locate, names, self.dialect.delimiter)

    def _without_totals(
        self, arrays: list[pa.Array], locate: Callable[[int], str]
    ) -> list[pa.Array]:
        rows = len(arrays[0])
        if not rows or not _TOTALS.fullmatch("\t".join(str(array[-1]) for array in arrays)):
            return arrays
        if self.reading.totals is None:
            raise DataError(
                f"{locate(rows - 1)}: looks like a row of totals; pass {flag('totals', 'drop')} "
                f"or, if it is data, {flag('totals', 'keep')}"
            )
        return [array[:-1] for array in arrays]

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
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(keys, pa.large_string()),
                    check_utf8=False,  # The block was decoded when it was read.
                ),
            )
        except pa.ArrowInvalid:
            rows = [self._fitted(record) for record in self._rows(replace(block, data=data))]
            return [pa.array([row[int(key)] for row in rows], pa.large_string()) for key in keys]
        return list(map(one_array, table.columns))

    def _fitted(self, record: CsvRecord) -> list[str]:
        """Fit a record to the table's width. Raises unless only empty cells make it differ."""
        width, cells = len(self.names), record.cells
        if any(cell.strip() for cell in cells[width:]) or any(self.names[len(cells) :]):
            raise DataError(
                f"{self.source.name}: line {record.line}: the table has {width} columns and this "
                f"line {len(cells)}, {shown(cells)}; mend or remove it (a value that holds "
                f"{self.dialect.delimiter!r} needs quotes), or set --delimiter, --skip-lines or "
                + flag("quotes", False)
            )
        return (cells + [""] * width)[:width]

    def _rows(self, block: LineBlock) -> Iterator[CsvRecord]:
        records = self.dialect.records(block)
        return (r for r in records if r.filled or (r.is_lone_empty and len(self.names) == 1))

    def _locate(self, block: LineBlock, row: int) -> str:
        records = (r for r in self._rows(block) if len(self.header) == 1 or r.cells != self.header)
        record = next(islice(records, row, None), None)
        return f"{self.source.name}: line {record.line if record else block.line}"
