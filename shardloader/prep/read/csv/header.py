"""Find the header of a delimited file, below any title, and refuse to guess where it is unclear."""

import re
from operator import ne

from shardloader.errors import DataError
from shardloader.prep.advice import flag
from shardloader.prep.read.chunk import shown
from shardloader.prep.read.csv.dialect import CsvRecord, usual_width
from shardloader.prep.read.text import InputFile

_NUMBER = re.compile(r"[-+]?[\d.,]*\d(e[-+]?\d+)?", re.IGNORECASE)


def find_header(source: InputFile, records: list[CsvRecord]) -> CsvRecord:
    """The header among the first records, of which at least one is not blank."""
    rows = [record for record in records if record.filled]
    width, _ = usual_width(records)
    table = [record for record in rows if len(record.cells) == width]
    used = [i for i in range(width) if any(record.cells[i].strip() for record in table)]
    header = next((r for r in table if _names_all(r, used)), table[0])
    header = _below_two_part_title(source, header, records)

    blank = max((r.line for r in records if not r.filled and r.line < header.line), default=0)
    preamble = rows[: rows.index(header)]
    if len(others := [above for above in preamble if not _is_title(above)]) > 1 and blank:
        raise _two_headers(source, others[0], header)  # perhaps two tables
    for above in preamble:
        is_spaced = header.cells[-1].startswith(" ")
        if is_spaced and above.is_names and len(above.cells) == 1 and above.line > blank:
            raise _two_headers(source, above, header)  # perhaps one column of prose
        if above.is_names and not header.is_names:
            if not _is_title(above):
                return above  # the rows below are at fault, and are reported as such
            if above.line > blank and any(len(cell.split()) > 2 for cell in header.cells):
                raise _two_headers(source, above, header)  # perhaps one column of sentences
        elif not (_is_title(above) or above.line < blank):
            raise _two_headers(source, above, header)
    _check_is_not_data(source, header, table[table.index(header) + 1 :])
    return header


def _names_all(record: CsvRecord, used: list[int]) -> bool:
    # pandas leaves the name of its first column empty.
    named = used[1:] if len(used) > 1 and used[0] == 0 else used
    return all(record.cells[i].strip() for i in named) and not (
        len(used) > 1 and _is_remark(record)
    )


def _is_remark(record: CsvRecord) -> bool:
    first = record.cells[0].strip()
    return first.startswith("# ") or first.endswith(":")


def _is_title(record: CsvRecord) -> bool:
    return record.filled == 1 or _is_remark(record)


def _below_two_part_title(
    source: InputFile, header: CsvRecord, records: list[CsvRecord]
) -> CsvRecord:
    """The real header, if `header` is a title with a comma and has a blank line below it."""
    below = records[records.index(header) + 1 :]
    after = next((record for record in below if record.filled), None)
    if after is None or after is below[0] or len(after.cells) != len(header.cells):
        return header
    if not after.is_names or sum(not record.filled for record in below) > len(below) / 3:
        return header
    if header.cells[-1].startswith(" ") and not after.cells[-1].startswith(" "):
        return after  # prose has a space after its comma
    if header.is_names:
        return header
    raise _two_headers(source, header, after)


def _two_headers(source: InputFile, upper: CsvRecord, lower: CsvRecord) -> DataError:
    return DataError(
        f"{source.name}: the header could be line {upper.line} ({shown(upper.cells)}) or line "
        f"{lower.line} ({shown(lower.cells)}); pass {flag('skip_lines', upper.line - 1)} or "
        + flag("skip_lines", lower.line - 1)
    )


def _check_is_not_data(source: InputFile, header: CsvRecord, body: list[CsvRecord]) -> None:
    cells = [cell.strip() for cell in header.cells]
    if len(cells) > 1 and [cell for cell in cells if cell] == list(map(str, range(header.filled))):
        return  # pandas numbers its unnamed columns
    again = [cell.lower() for cell in cells]
    others = [r for r in body if any(map(ne, map(str.lower, map(str.strip, r.cells)), again))]
    for column, cell in enumerate(cells):
        recurs = cell and cell in [record.cells[column].strip() for record in others]
        sentence = len(cell) > 100 or (cell.endswith((".", "?", "!")) and cell.count(" ") > 2)
        if recurs or sentence or _NUMBER.fullmatch(cell):
            raise DataError(
                f"{source.name}: line {header.line} looks like data, not a header, because of "
                f"{shown(cell)}; name the columns with --names A,B,..., or pass "
                f"{flag('skip_lines', header.line - 1)} if it is the header"
            )
