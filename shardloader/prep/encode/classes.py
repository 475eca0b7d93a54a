"""Turns class names into int64 labels."""

import re
import unicodedata
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardloader.columns.column import Column, DenseColumn, RaggedColumn, offsets_of
from shardloader.errors import DataError
from shardloader.prep.advice import fill_flag, flag
from shardloader.prep.read.chunk import listing, shown
from shardloader.prep.settings import fold

LIMIT = 1_000_000
# What R, pandas, databases and spreadsheets write for a missing value. "None" is a common class.
_MISSING = frozenset({"NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N"})
_WHOLE = re.compile(r"(-?[0-9]{1,18})(\.0)?")


def is_list(kind: pa.DataType) -> bool:
    return bool(
        pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    )


def clean(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip()


def _encoded(values: pa.Array) -> tuple[list[str], pa.Array]:
    """The distinct names in a column of values or lists, and each value's index among them."""
    flat = values.flatten() if is_list(values.type) else values
    encoded = flat.cast(pa.large_string()).dictionary_encode()
    return [clean(name) for name in encoded.dictionary.to_pylist()], encoded.indices


def names_in(values: pa.Array) -> set[str]:
    return set(_encoded(values)[0]) - {""}


def _in_order(field: str, seen: set[str], fill: str | None, spellings: str | None) -> list[str]:
    """The class names, sorted so that labels do not depend on the order of rows.

    Names that are all whole numbers are sorted by their value.
    """
    names = set(seen)
    if spellings != "keep":
        if fill is None and (missing := min(names & _MISSING, default=None)):
            raise DataError(
                f"field {field!r} has the class {missing!r}, which usually marks a missing value; "
                f"name a class for those rows with {fill_flag(field)} or keep this one with "
                + flag("class_spellings", "keep")
            )
        names -= _MISSING
    names |= set() if fill is None else {fill}
    if spellings != "keep":
        names = _one_spelling(field, names, join=spellings == "join")
    if all(re.fullmatch(r"-?[0-9]{1,18}", name) for name in names):
        return sorted(sorted(names), key=int)
    return sorted(names)


def _one_spelling(field: str, names: set[str], join: bool) -> set[str]:
    """A name for each class. 1 and 1.0 are one; Spam and spam, or 1.1 and 1.10, only if `join`."""
    if len(plain := set(map(_plain, names))) < len(names):
        names = plain
    first: dict[object, str] = {}
    for name in sorted(names):
        if (other := first.setdefault(_meaning(name), name)) != name and not join:
            raise DataError(
                f"field {field!r} has the classes {shown(other)} and {shown(name)}, which differ "
                "only in letter case or spelling; make them one with "
                f"{flag('class_spellings', 'join')} or two with {flag('class_spellings', 'keep')}"
            )
    return set(first.values())


def _plain(name: str) -> str:
    return match[1] if (match := _WHOLE.fullmatch(name)) else name


def _meaning(name: str) -> object:
    """What the spellings of one class have in common."""
    if re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", name):
        return Decimal(name)
    return re.sub(r"(?<=\w)\.$", "", fold(name))


class Labels:
    """Finds a class by its name, or else by another spelling that fits no second class."""

    def __init__(
        self,
        field: str,
        seen: set[str],
        known: list[str] | None,
        fill: object,
        spellings: str | None,
    ) -> None:
        """The classes are those that are `known` beforehand, or else those `seen` in the input."""
        self._fill = None if fill is None else clean(str(fill))
        self.names = names = known or _in_order(field, seen, self._fill, spellings)
        self._key = _meaning if spellings == "join" else lambda name: fold(_plain(name))
        self._exact = {name: label for label, name in enumerate(names)}
        self._similar: dict[object, int | None] = {}
        for label, key in enumerate(map(self._key, names)):
            self._similar[key] = None if key in self._similar else label

    def encode(self, values: pa.Array) -> Column:
        """One label a row, or for lists of names (tags), a ragged row of labels."""
        names, indices = _encoded(values)
        if indices.null_count:
            raise DataError("one of its classes is null; mend it")
        labels = np.array([self._label(name) for name in names], np.int64)[indices.to_numpy()]
        if is_list(values.type):
            return RaggedColumn(labels, offsets_of(pc.list_value_length(values).to_numpy()))
        return DenseColumn(labels)

    def _label(self, name: str) -> int:
        if name in _MISSING and name not in self._exact:
            name = self._fill or name
        similar = None if name in _MISSING else self._similar.get(self._key(name))
        label = self._exact.get(name, similar)
        if label is None:
            raise DataError(
                f"{shown(name)} is not among the saved classes ({listing(self.names)}); mend it, "
                "or prepare all the files together with --split"
            )
        return label
