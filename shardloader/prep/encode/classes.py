"""Turns class names into int64 labels."""

import logging
import re
import unicodedata
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardloader.columns.column import Column, DenseColumn, RaggedColumn, offsets_of
from shardloader.errors import DataError
from shardloader.prep.read.chunk import listing, shown
from shardloader.prep.settings import fold

LIMIT = 1_000_000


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


def in_order(field: str, names: Iterable[str]) -> list[str]:
    """The class names, sorted so that labels do not depend on the order of rows.

    Names that are all whole numbers are sorted by their value.
    """
    ordered = sorted(names)
    spelling: dict[str, str] = {}
    for name in ordered:
        if (other := spelling.setdefault(fold(name), name)) != name:
            logging.getLogger("shardloader").warning(
                "field %r: %r and %r differ only in letter case, and are two classes",
                *(field, other, name),
            )
            break
    if all(re.fullmatch(r"-?[0-9]{1,18}", name) for name in ordered):
        ordered.sort(key=int)
    return ordered


class Labels:
    def __init__(self, names: list[str]) -> None:
        self._names = names
        self._exact = {name: label for label, name in enumerate(names)}
        self._folded = {fold(name): label for label, name in enumerate(names)}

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
        label = self._exact.get(name, self._folded.get(fold(name)))
        if label is None:
            raise DataError(
                f"{shown(name)} is not among the saved classes ({listing(self._names)}); mend it, "
                "or prepare all the files together with --split"
            )
        return label
