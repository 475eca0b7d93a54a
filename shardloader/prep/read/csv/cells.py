"""Decide from all its cells whether a CSV column holds numbers or text, and convert it."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardloader.columns.column import Ints
from shardloader.errors import DataError
from shardloader.prep.advice import flag, type_flag
from shardloader.prep.read.chunk import Chunk, converted, first_true, shown, string_buffers
from shardloader.prep.settings import fold

_WHOLE = r"(0|[1-9]\d*)"
_EXPONENT = r"([eE][-+]?\d+)?"
_SPACES = r" '\x{a0}\x{202f}"
_MISSING = r"(?i)^(|na|n/a|#n/a|null|none|-)$"
# A plus is taken only with a comma, since phone numbers are grouped by spaces and points.
_WITH_MARK = {
    ".": rf"^-?[1-9]\d{{0,2}}([,{_SPACES}]\d{{3}})+(\.\d+)?$"
    r"|^\+[1-9]\d{0,2}(,\d{3})+(\.\d+)?$",
    ",": rf"^-?({_WHOLE}|[1-9]\d{{0,2}}([.{_SPACES}]\d{{3}})+)(,\d+)?{_EXPONENT}$|^\+{_WHOLE},\d+$",
}
# A cell is of the first kind that it matches, else "text".
_KINDS = {
    "integer": r"^-?(0|[1-9]\d{0,17})$",
    "plus": r"^\+(0|[1-9]\d{0,5})$",  # +1 or +44, but shorter than a phone number
    "code": r"^(\+\d+|-?\d+)$",  # 007, +4420..., or more digits than an int64 is sure to hold
    "float": rf"(?i)^[-+]?(({_WHOLE}(\.\d*)?|\.\d+){_EXPONENT}|nan|inf|infinity)$",
    "missing": _MISSING,
    "bool": r"(?i)^(true|false)$",
    "marked": "|".join(_WITH_MARK.values()),  # 1,234.5 or 12,5
}
# Beside such a number, a plus is a sign and does not start a dialling code.
_SIGNED = r"^(-[\d.]|\+?0(\.0*)?$|\+\d*[.,])"
_GROUPED = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"  # 1.500 or 1,500: the mark may group thousands
# For each kind: a name for the cells that match the first pattern and not the second.
_EVIDENCE = {
    "float": [("point", r"\.", ""), ("sure point", r"\.", _GROUPED), ("unusual point", r"\.", "")],
    "marked": [
        ("comma", ",", ""),
        ("unusual comma", ",", ""),  # 8,20 may also be a list
        ("sure comma", ",", _WITH_MARK["."]),  # 12,5
        ("grouped comma", r"\d\D\d{3},", _WITH_MARK["."]),  # 1.300,25
        ("grouped point", "[.,]", _WITH_MARK[","]),  # 1,300.25 or 1,234,567
        ("no point", "", _WITH_MARK["."]),
        ("unclear", "[., ]", ""),  # all but 1'300, or the same with a no-break space
        ("inexact", r"^-?\d+(\D\d{3}){5,}$", ""),
    ],
}
_UNIT = r"[\s\x{a0}\x{202f}]*[\p{Sc}%][\s\x{a0}\x{202f}]*"  # a currency sign or a per cent sign
_DIGITS = rf"-?[\d.,{_SPACES}]*\d"
_AMOUNT = rf"^(-?{_UNIT}{_DIGITS}|{_DIGITS}{_UNIT})$"
_matches = pc.match_substring_regex

Example = Callable[[], tuple[str, str]]  # a place and a value; finding the place is slow


@dataclass
class CellCounts:
    """How many cells of each kind a column has, and the first of each."""

    counts: Counter[str] = field(default_factory=Counter)
    examples: dict[str, Example] = field(default_factory=dict)

    @classmethod
    def of(cls, chunk: Chunk, array: pa.Array, numbers: pa.Array | None) -> "CellCounts":
        """`numbers` is what `plain_numbers` gives for the cells."""
        if numbers is None:
            return cls._by_patterns(chunk, array)
        cells, kind = cls(), "float" if numbers.type == pa.float64() else "integer"
        cells.counts[kind] = len(numbers) - numbers.null_count
        if (least := pc.min(numbers).as_py()) is not None and least <= 0:
            cells.counts["signed"] = 1
        if numbers.null_count:
            cells._count("missing", pc.and_(numbers.is_null(), array.is_valid()), chunk, array)
        if kind == "float":
            first = array[0].as_py() or ""
            if "." in first and not re.match(_GROUPED, first):  # This settles the decimal mark.
                cells.counts.update(["point", "sure point"])
                cells.examples["point"] = partial(_example, chunk.locate, 0, first)
            else:
                cells._count_marks(kind, numbers.is_valid(), chunk, array)
        return cells

    @classmethod
    def _by_patterns(cls, chunk: Chunk, array: pa.Array) -> "CellCounts":
        cells = cls()
        values = _trimmed(array)
        left = _matches(values, "|".join(f"({own})" for own in _KINDS.values())).fill_null(False)
        texts = pc.and_not(values.is_valid(), left)
        if left.true_count:
            cells._count("signed", pc.and_(left, _matches(values, _SIGNED)), chunk, values)
        for kind, pattern in _KINDS.items():
            if not left.true_count:
                break
            if (found := pc.and_(left, _matches(values, pattern))).true_count:
                cells._count(kind, found, chunk, values)
                if kind in _EVIDENCE:
                    cells._count_marks(kind, found, chunk, values)
                if kind == "integer":
                    cells._count("inexact", _past_float(values, found), chunk, values)
                left = pc.and_not(left, found)
        if texts.true_count and (amounts := cls._of_amounts(chunk, values, texts)):
            cells.add(amounts)
        else:
            cells._count("text", texts, chunk, values)
        return cells

    @classmethod
    def _of_amounts(cls, chunk: Chunk, values: pa.Array, texts: pa.Array) -> "CellCounts | None":
        """If some of the texts are like $12.5 or 40%, their counts with those as numbers."""
        amounts = pc.and_(texts, _matches(values, _AMOUNT))
        if not amounts.true_count:
            return None
        bare = pc.if_else(amounts, pc.replace_substring_regex(values, _UNIT, ""), values)
        cells = cls._by_patterns(chunk, pc.if_else(texts, bare, None))
        cells._count("amount", amounts, chunk, values)
        return cells

    def _count_marks(self, kind: str, found: pa.Array, chunk: Chunk, values: pa.Array) -> None:
        """Note the cells that speak for a decimal point or for a decimal comma."""
        # Spreadsheets separate with semicolons where the comma is the decimal mark.
        unusual = "unusual point" if chunk.delimiter == ";" else "unusual comma"
        for key, pattern, unless in _EVIDENCE[kind]:
            if key.startswith("unusual") and key != unusual:
                continue
            for rows in (100, len(values)):  # one such cell is enough, and is usually near the top
                cells = pc.and_(found[:rows], _matches(values[:rows], pattern))
                cells = pc.and_not(cells, _matches(values[:rows], unless)) if unless else cells
                self._count(key, cells, chunk, values)
                if key in self.counts:
                    break

    def _count(self, kind: str, found: pa.Array, chunk: Chunk, values: pa.Array) -> None:
        if (row := first_true(found)) is not None:
            self.counts[kind] = found.true_count
            self.examples[kind] = partial(_example, chunk.locate, row, values[row].as_py())

    def add(self, later: "CellCounts") -> None:
        self.counts += later.counts
        self.examples = later.examples | self.examples

    @property
    def is_text(self) -> bool:
        counts = self.counts
        numbers = counts["integer"] + counts["plus"] + counts["float"] + counts["marked"]
        has_codes = counts["code"] or (counts["plus"] and not counts["signed"])
        return bool(has_codes) or not numbers or counts["text"] + counts["bool"] > numbers

    def type(self, name: str) -> pa.DataType:
        counts = self.counts
        if counts["bool"] and counts.keys() <= {"bool", "missing"}:
            return pa.bool_()
        if self.is_text:
            return pa.large_string()
        if counts["text"] or counts["bool"]:
            place, value = self.examples["text" if counts["text"] else "bool"]()
            raise DataError(
                f"{place}: field {name!r} is {shown(value)}, but holds numbers in other rows; "
                f"mend it, or keep the field as text with {type_flag(name)}"
            )
        if counts["amount"]:
            place, value = self.examples["amount"]()
            raise DataError(
                f"{place}: field {name!r} is {shown(value)}, a number with a unit; store the bare "
                f"number with {type_flag(name, 'float64')} or the text with {type_flag(name)}"
            )
        if not counts["float"] + counts["marked"]:
            return pa.int64()
        if counts["inexact"]:
            place, value = self.examples["inexact"]()
            raise DataError(
                f"{place}: field {name!r} is {value}, which would be rounded, as other rows make "
                f"the field float64; choose with {type_flag(name)} or {type_flag(name, 'float64')}"
            )
        return pa.float64()

    def decimal_mark(self, name: str, all_cells: Counter[str]) -> str | None:
        """The decimal mark of a column of numbers, if they need one and the input settles it.

        `all_cells` counts the cells of every column of numbers: `1.500` is unclear beside `12,5`.
        """
        counts = self.counts
        has_point = counts["sure point"] or counts["grouped point"]
        any_point = all_cells["sure point"] or all_cells["grouped point"]
        if not counts["unclear"]:
            is_usual = not all_cells["no point"] and (any_point or not counts["unusual point"])
            if has_point or is_usual or not counts["point"]:
                return "." if counts["marked"] else None
        elif not counts["no point"] and has_point:
            return "."
        # How thousands are grouped in one column holds for the others.
        if counts["comma"] and all_cells["grouped point"] and not all_cells["no point"]:
            return "."
        if (counts["comma"] or counts["point"]) and all_cells["grouped comma"] and not any_point:
            return ","
        if counts["comma"] and not (has_point or counts["point"]):
            is_sure = counts["sure comma"] or (all_cells["sure comma"] and not any_point)
            if counts["grouped comma"] or (is_sure and not counts["unusual comma"]):
                return ","
        place, value = self.examples["marked" if counts["marked"] else "point"]()
        raise DataError(
            f"{place}: field {name!r} is {shown(value)}, which can be read in more than one way; "
            f"give the decimal mark with {flag('decimal', '.')} or {flag('decimal', ',')} or keep "
            f"the field as text with {type_flag(name)}"
        )


def number_counts(columns: Iterable[CellCounts]) -> Counter[str]:
    """How many cells of each kind all the columns of numbers have together."""
    return sum((cells.counts for cells in columns if not cells.is_text), Counter())


def plain_numbers(cells: pa.Array) -> pa.Array | None:
    """The cells as int64 or float64, if each is missing or a number as programs write them.

    This is many times faster than the patterns above.
    """
    data, offsets = string_buffers(cells)
    odd = np.flatnonzero(~_start_plainly(data, offsets))
    # None of the odd cells that are allowed is long, so a column of text is left at once.
    if not len(data) or (offsets[odd + 1] - offsets[odd] > len("null")).any():
        return None
    spellings = set(cells.take(odd).unique().to_pylist()) if len(odd) else set()
    if missing := list(spellings - {"-0", "nan", "NaN"}):
        if not all(re.fullmatch(_MISSING, text or "") for text in missing):
            return None
        cells = pc.if_else(pc.is_in(cells, pa.array(missing, cells.type)), None, cells)
        data, _ = string_buffers(cells.drop_null())
    is_whole = data.max(initial=0) <= ord("9") and not (data == ord(".")).any()
    if not len(data) or (is_whole and "-0" in spellings):  # As a float, -0 keeps its sign.
        return None
    kind = pa.int64() if is_whole else pa.float64()
    try:
        cells[:16].cast(kind)  # A cast that fails is slow.
        numbers = cells.cast(kind)
    except pa.ArrowInvalid:
        return None
    values = np.frombuffer(numbers.buffers()[1], np.int64 if is_whole else np.float64, len(cells))
    is_exact = np.fmin.reduce(values) > -(2**53) and np.fmax.reduce(values) < 2**53
    return numbers if is_exact else None


def _start_plainly(data: NDArray[np.uint8], offsets: Ints) -> Any:
    """Which cells are `0`, or start with `0.` or another digit, perhaps after a minus sign.

    Arrow's parser would also take `007` and `+4420`.
    """
    padded, sizes = np.append(data, np.zeros(3, np.uint8)), np.diff(offsets)
    # The first three bytes of each cell, with zeros past its end.
    first, second, third = (padded[at:].take(offsets[:-1]) * (sizes > at) for at in range(3))
    is_signed, is_zero = first == ord("-"), (first == ord("0")) & (sizes == 1)

    def starts(lead: NDArray[Any], after: NDArray[Any]) -> Any:
        return ((lead > ord("0")) & (lead <= ord("9"))) | ((lead == ord("0")) & (after == ord(".")))

    return starts(first, second) | (is_signed & starts(second, third)) | is_zero


def parse_cells(array: pa.Array, kind: pa.DataType, decimal: str | None) -> pa.Array:
    """Text as numbers or booleans, with nulls for "no value". Raises ArrowInvalid."""
    numbers = None if decimal == "," else plain_numbers(array)
    if numbers is not None and kind in (numbers.type, pa.float64()):
        return numbers.cast(kind)
    values = _trimmed(array)
    try:
        return _parse_bare(values, kind, decimal)
    except pa.ArrowInvalid:  # a unit gets this far only if the user chose the type
        bare = pc.replace_substring_regex(values, _UNIT, "")
        return _parse_bare(pc.if_else(_matches(values, _AMOUNT), bare, values), kind, decimal)


def _parse_bare(values: pa.Array, kind: pa.DataType, decimal: str | None) -> pa.Array:
    values = pc.if_else(_matches(values, _MISSING), None, values)
    if decimal:
        marked = _matches(values, _WITH_MARK[decimal])
        if decimal == "," and pc.and_not(pc.match_substring(values, "."), marked).true_count:
            raise pa.ArrowInvalid("a point, where the decimal mark is a comma")
        plain = pc.replace_substring_regex(values, rf"[^-+\deE{decimal}]", "")
        values = pc.if_else(marked, pc.replace_substring(plain, ",", "."), values)
    if pa.types.is_integer(kind):
        values = pc.replace_substring_regex(values, r"^\+|\.0*$", "")
    return values.cast(kind)


def _past_float(values: pa.Array, whole: pa.Array) -> pa.Array:
    """Which of the whole numbers a float64 cannot hold. It holds all of up to 15 digits."""
    long = pc.and_(whole, pc.greater(pc.binary_length(values), 15))
    if not long.true_count:
        return long
    numbers = pc.if_else(long, pa.concat_arrays([values]), "0").cast(pa.int64())
    return pc.not_equal(numbers, numbers.cast(pa.float64(), safe=False).cast(pa.int64()))


def _trimmed(array: pa.Array) -> pa.Array:
    values = pc.utf8_trim_whitespace(array)
    is_ascii = string_buffers(values)[0].max(initial=0) < 0x80
    return values if is_ascii else pc.replace_substring(values, "\N{MINUS SIGN}", "-")


def _example(locate: Callable[[int], str], row: int, value: str) -> tuple[str, str]:
    return locate(row), value


class CellTypes:
    """Converts CSV cells for a transform, with each column's type chosen from all chunks."""

    def __init__(
        self, chunks: Iterable[Chunk], texts: set[str], classes: set[str], decimal: str | None
    ) -> None:
        """The columns in `texts` stay text, as do those in `classes` unless they are integers."""
        columns: dict[str, CellCounts] = {}
        for chunk in chunks:
            for name, values in chunk.columns.items():
                if chunk.delimiter and fold(name) not in texts:
                    cells = CellCounts.of(chunk, values, plain_numbers(values))
                    columns.setdefault(fold(name), CellCounts()).add(cells)
        every = number_counts(columns.values())
        self._types = {
            key: (kind, decimal or cells.decimal_mark(key, every))
            for key, cells in columns.items()
            if key not in classes
            or cells.counts.keys() <= {"integer", "signed", "inexact", "missing"}
            if not cells.counts["amount"] and (kind := cells.type(key)) != pa.large_string()
        }

    def typed(self, chunk: Chunk) -> Chunk:
        if not chunk.delimiter:
            return chunk
        columns = dict(chunk.columns)
        for name, cells in chunk.columns.items():
            if found := self._types.get(fold(name)):
                columns[name] = converted(chunk, name, cells, partial(_parsed, name, *found))
        return replace(chunk, columns=columns)


def _parsed(name: str, kind: pa.DataType, decimal: str | None, cells: pa.Array) -> pa.Array:
    try:
        return parse_cells(cells, kind, decimal)
    except pa.ArrowException:
        raise DataError(
            f"{shown(cells[-1].as_py())} is no number; mend it, give the decimal mark with "
            f"--decimal, or pass {type_flag(name)}"
        ) from None
