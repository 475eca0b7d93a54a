"""CSV cells as the numbers and text that a transform gets."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from shardloader.errors import DataError
from shardloader.prep.read.chunk import Chunk, first_failure, shown
from shardloader.prep.read.csv.cells import CellCounts, number_counts, parse_cells
from shardloader.prep.settings import fold


class CellTypes:
    """Each column's type, settled over all the chunks. A missing number becomes a null."""

    def __init__(
        self, chunks: Iterable[Chunk], texts: set[str], classes: set[str], decimal: str | None
    ) -> None:
        """`texts` are text in any case, and `classes` unless they are all whole numbers."""
        columns: dict[str, CellCounts] = {}
        for chunk in chunks:
            for name, values in chunk.columns.items():
                if chunk.delimiter and fold(name) not in texts:
                    columns.setdefault(fold(name), CellCounts()).add(CellCounts.of(chunk, values))
        every = number_counts(columns.values())
        self._types = {
            key: (kind, decimal or cells.decimal_mark(key, every))
            for key, cells in columns.items()
            if key not in classes or cells.counts.keys() <= {"integer", "inexact", "missing"}
            if (kind := cells.type(key)) != pa.large_string()
        }

    def typed(self, chunk: Chunk) -> Chunk:
        if not chunk.delimiter:
            return chunk
        return replace(chunk, columns={name: self._parse(chunk, name) for name in chunk.columns})

    def _parse(self, chunk: Chunk, name: str) -> Any:
        cells = chunk.columns[name]
        if fold(name) not in self._types:
            return cells
        kind, decimal = self._types[fold(name)]
        parse = partial(parse_cells, kind=kind, decimal=decimal)
        try:
            return parse(cells)
        except pa.ArrowException:
            row, _ = first_failure(parse, cells, pa.ArrowException)
        raise DataError(
            f"{chunk.locate(row)}: field {name!r}: {shown(cells[row].as_py())} is no number; mend "
            f"it, give the decimal mark with --decimal, or pass --type {name}=text"
        )
