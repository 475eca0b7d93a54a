"""CSV and TSV. Every cell is read as text; `cells.py` settles the types over the whole input."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import chain, islice

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from shardloader.errors import DataError
from shardloader.prep.read.chunk import Advance, Chunk, Parse, first_true, is_blank, shown
from shardloader.prep.read.csv.dialect import SAMPLE_RECORDS, CsvRecord, Dialect, find_dialect
from shardloader.prep.read.csv.header import find_header
from shardloader.prep.read.text import InputFile, LineBlock, arrow_buffer, check_size, read_blocks
from shardloader.prep.settings import ReadSettings, fold

_QUOTE_ADVICE = 'write a quote inside a value as "", or pass --no-quotes if quotes are only text'
_TOTALS = re.compile(r"\s*((grand )?totals?|sum):? *\t[\s.,-]*\d[\s\d.,-]*", re.IGNORECASE)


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
    warnings = []
    if reading.names:
        header = list(reading.names)
    else:
        stated = reading.skip_lines is not None
        found = next(r for r in records if r.filled) if stated else find_header(source, records)
        header, first = found.cells, first.after(found.end)
        if title := next((r for r in records if r.filled and r.line < found.line), None):
            warnings.append(
                f"{source.name}: line {found.line} is taken for the header, and what is above it "
                f"({shown(title.cells)}) is left out; say where the header is with --skip-lines"
            )
    table = _TableParser(source, reading, dialect, header, _field_names(source, header), warnings)
    for block in chain([first], whole):
        if block.data:
            yield partial(table.parse, block)


def _head(blocks: Iterator[LineBlock]) -> LineBlock:
    """Enough of the start to recognise the file by."""
    head = next(blocks, LineBlock(b"", 1))
    for block in islice(blocks, 8 if head.data.count(b"\n") < SAMPLE_RECORDS else 0):
        head = replace(head, data=head.data + block.data)
    return head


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
                + _QUOTE_ADVICE
            )
        if cut:
            yield LineBlock(block.data[:cut], block.line)
        if rest is not None:
            check_size(source, rest.line, len(rest.data), "look for a quote that is never closed")
    if rest is not None:
        raise DataError(
            f"{source.name}: line {rest.line}: a quote is never closed; {_QUOTE_ADVICE}"
        )


def _field_names(source: InputFile, header: list[str]) -> list[str]:
    names = [unicodedata.normalize("NFC", cell).strip() for cell in header]
    seen: dict[str, int] = {}
    for column, name in enumerate(names, 1):
        if name and seen.setdefault(fold(name), column) != column:
            raise DataError(
                f"{source.name}: columns {seen[fold(name)]} and {column} are both named {name!r}; "
                "rename one, or pass --names A,B,... with --skip-lines 1"
            )
    return names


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
    names: list[str]
    warnings: list[str]

    def parse(self, block: LineBlock) -> Chunk:
        arrays, warnings = self._cells(block), list(self.warnings)
        if self.dialect.delimiter == "\t" and self.dialect.quotes and self.reading.quotes is None:
            warnings += self._check_lone_quotes(block, arrays)
        dropped = reduce(pc.and_, map(is_blank, arrays))
        if len(arrays) > 1:  # files joined with `cat` repeat their header
            header = (pc.equal(a, cell) for a, cell in zip(arrays, self.header, strict=True))
            dropped = pc.or_(dropped, reduce(pc.and_, header))
        arrays = [array.filter(pc.invert(dropped)) for array in arrays]
        locate = partial(self._locate, block)
        columns = {}
        for column, (name, array) in enumerate(zip(self.names, arrays, strict=True), 1):
            if name and self.reading.wants(name):
                columns[name] = array
            elif name or self.reading.fields:
                continue
            elif column == 1:
                if not _may_number_rows(array):
                    warnings.append(
                        f"{self.source.name}: column 1 has no name and is left out, but does not "
                        "hold row numbers; to keep it, name it in the file or with --names"
                    )
            else:  # only a trailing delimiter is harmless
                row = first_true(pc.invert(is_blank(array)))
                if row is not None:
                    raise DataError(
                        f"{locate(row)}: column {column} holds {shown(array[row].as_py())} but has "
                        "no name; name it, or choose the other columns with --fields"
                    )
        names, rows = tuple(name for name in self.names if name), len(arrays[0])
        last = "\t".join(array[-1].as_py() for array in arrays) if rows else ""
        if _TOTALS.fullmatch(last):
            warnings.append(f"{locate(rows - 1)}: looks like a row of totals, and is kept as data")
        return Chunk(columns, rows, locate, names, self.dialect.delimiter, tuple(warnings))

    def _check_lone_quotes(self, block: LineBlock, arrays: list[pa.Array]) -> list[str]:
        """Many TSV writers never quote, so two lone quotes may enclose what are whole rows."""
        if not any(pc.match_substring(array, "\n").true_count for array in arrays):
            return []
        start = 0
        for record in self.dialect.records(block):
            lines, start = block.data[start : record.end].splitlines(), record.end
            tabs = [line.count(b"\t") for line in lines if line.strip()]
            if len(tabs) > 1 and set(tabs) == {len(self.names) - 1}:
                flags = "pass --quotes, or --no-quotes if quotes are only text"
                if len(self.names) == 1:  # any quoted line end looks like this
                    return [f"{self.source.name}: quotes join several lines into one row; {flags}"]
                raise DataError(
                    f"{self.source.name}: line {record.line}: quotes enclose {len(lines)} lines "
                    f"that could each be a row; {flags}"
                )
        return []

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
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.large_string())),
            )
        except pa.ArrowInvalid:
            rows = [self._fitted(record) for record in self.dialect.records(block) if record.filled]
            return [pa.array([row[int(key)] for row in rows], pa.large_string()) for key in keys]
        return [column.combine_chunks() for column in table.columns]

    def _fitted(self, record: CsvRecord) -> list[str]:
        """Fit a record to the table's width. Raises unless only empty cells make it differ."""
        width, cells = len(self.names), record.cells
        if any(cell.strip() for cell in cells[width:]) or any(self.names[len(cells) :]):
            raise DataError(
                f"{self.source.name}: line {record.line}: the table has {width} columns and this "
                f"line {len(cells)}, {shown(cells)}; mend or remove it (a value that holds "
                f"{self.dialect.delimiter!r} needs quotes), or set --delimiter, --skip-lines or "
                "--no-quotes"
            )
        return (cells + [""] * width)[:width]

    def _locate(self, block: LineBlock, row: int) -> str:
        records = (
            record
            for record in self.dialect.records(block)
            if record.filled and (len(self.header) == 1 or record.cells != self.header)
        )
        record = next(islice(records, row, None), None)
        return f"{self.source.name}: line {record.line if record else block.line}"
