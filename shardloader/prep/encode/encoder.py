"""The second pass's work on one chunk: types, tokens, labels and lengths."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from shardloader.columns import Column, FieldType, RaggedColumn, offsets_of
from shardloader.errors import ConfigError, DataError
from shardloader.prep.encode.classes import Labels
from shardloader.prep.encode.fields import FieldPlan
from shardloader.prep.encode.packing import pack
from shardloader.prep.encode.tokenizers import Tokenizer
from shardloader.prep.read.chunk import Chunk, first_failure, part
from shardloader.prep.request import Request
from shardloader.prep.settings import fold


@dataclass(frozen=True)
class Encoded:
    table: pa.Table  # packed
    schema: dict[str, FieldType]
    truncated: Counter[str]
    locate: Callable[[int], str]


@dataclass(frozen=True)
class _Output:
    plan: FieldPlan
    convert: Callable[[Any], Column]
    closing: int = 0

    def make(self, values: Any) -> Column:
        return self.convert(self.plan.typed(values))

    def works(self, values: Any, count: int) -> bool:
        try:
            self.make(part(values, 0, count))
        except DataError:
            return False
        return True


class Encoder:
    def __init__(
        self,
        plans: dict[str, FieldPlan],
        request: Request,
        tokenizer: Tokenizer | None,
        classes: dict[str, list[str]],
    ) -> None:
        self._max_length = request.encoding.max_length
        self._outputs: dict[str, _Output] = {}
        for key, plan in plans.items():
            if tokenizer and key in request.tokenize:
                if request.encoding.keep_text:
                    self._add(plan.name, _Output(plan, plan.column))
                same = fold(request.tokenize[key]) == key
                name = plan.name if same else request.tokenize[key]
                self._add(name, _Output(plan, tokenizer.encode, tokenizer.closing))
            elif plan.is_class:
                self._add(plan.name, _Output(plan, Labels(classes[plan.name]).encode))
            else:
                self._add(plan.name, _Output(plan, plan.column))

    def _add(self, name: str, output: _Output) -> None:
        if name in self._outputs:
            raise ConfigError(
                f"two fields would be named {name!r}; give the tokens another name, as in "
                "--tokenize FIELD:OUT"
            )
        self._outputs[name] = output

    def encode(self, chunk: Chunk) -> Encoded:
        """Runs in any thread."""
        found = {fold(name): values for name, values in chunk.columns.items()}
        columns, truncated = {}, Counter[str]()
        for name, output in self._outputs.items():
            values = found.get(fold(output.plan.name))
            column = _make(output, pa.nulls(chunk.rows) if values is None else values, chunk)
            if self._max_length and isinstance(column, RaggedColumn):
                truncated[name] = int((column.lengths() > self._max_length).sum())
                if truncated[name]:
                    column = _truncate(column, self._max_length, output.closing)
            columns[name] = column
        schema = {name: column.type for name, column in columns.items()}
        if self._max_length and not truncated.keys():
            raise ConfigError(
                "--max-length cuts rows of tokens or other lists, and there are none; add "
                "--tokenize FIELD, or leave it out"
            )
        return Encoded(pack(columns), schema, truncated, chunk.locate)


def _make(output: _Output, values: Any, chunk: Chunk) -> Column:
    """The column, or an error with the place of the first row that is at fault."""
    try:
        return output.make(values)
    except DataError as error:
        row, cause = first_failure(chunk.rows, partial(output.works, values)), error
    try:
        output.make(part(values, 0, row + 1))
    except DataError as error:
        cause = error
    raise DataError(f"{chunk.locate(row)}: field {output.plan.name!r}: {cause}") from None


def _truncate(column: RaggedColumn, limit: int, closing: int) -> RaggedColumn:
    """Keep the start of each long row, and its last `closing` items."""
    lengths = np.minimum(column.lengths(), limit)
    offsets = offsets_of(lengths)
    picks = np.arange(offsets[-1]) + np.repeat(column.offsets[:-1] - offsets[:-1], lengths)
    cut = np.flatnonzero(lengths < column.lengths()) + 1
    for back in range(1, min(closing, limit) + 1):
        picks[offsets[cut] - back] = column.offsets[cut] - back
    return RaggedColumn(column.values[picks], offsets)
