"""The second pass's work on one chunk: types, tokens, labels and lengths."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardloader.columns.column import Column, FieldType, RaggedColumn, offsets_of
from shardloader.errors import ConfigError
from shardloader.prep.encode.answers import AnswerEncoder
from shardloader.prep.encode.classes import Labels
from shardloader.prep.encode.fields import FieldPlan
from shardloader.prep.encode.packed_rows import pack
from shardloader.prep.encode.text_encoder import TextEncoder
from shardloader.prep.encode.token_rows import truncate
from shardloader.prep.read.chunk import Chunk, listing
from shardloader.prep.request import PrepRequest
from shardloader.prep.settings import fold


@dataclass(frozen=True)
class EncodedChunk:
    table: pa.Table  # packed
    schema: dict[str, FieldType]
    truncated: Counter[str]
    unanswered: NDArray[np.bool_]  # for each row, whether it has no answer and is to be left out
    locate: Callable[[int], str]


@dataclass(frozen=True)
class _OutputFields:
    """One or more stored fields that are made together."""

    names: tuple[str, ...]
    make: Callable[[Chunk], tuple[Column, ...]]
    closing: int = 0  # items at the end of a row that truncation keeps


class Encoder:
    """Turns parsed chunks into the fields that are stored."""

    def __init__(
        self,
        plans: dict[str, FieldPlan],
        request: PrepRequest,
        text_encoder: TextEncoder | None,
        labels: dict[str, Labels],
    ) -> None:
        self._max_length = request.encoding.max_length
        self._outputs: list[_OutputFields] = []
        self._names: set[str] = set()
        self._masks: tuple[str, ...] = ()
        if text_encoder and request.masked:
            answers = AnswerEncoder(request, plans, text_encoder)
            self._masks = answers.masks
            closing = text_encoder.closing_masked
            self._outputs.append(_OutputFields(answers.names, answers.encode, closing))
        self._masked = self._outputs[0] if self._outputs else None
        for key, plan in plans.items():
            if plan.is_class:
                self._add(plan.name, plan, labels[plan.name].encode)
            elif key not in request.encoded or request.encoding.keep_text:
                self._add(plan.name, plan, plan.column)
            if text_encoder and key in request.tokenize:
                same = fold(request.tokenize[key]) == key
                name = plan.name if same else request.tokenize[key]
                self._add(name, plan, text_encoder.encode, text_encoder.closing)

    def _add(
        self, name: str, plan: FieldPlan, convert: Callable[[Any], Column], closing: int = 0
    ) -> None:
        if self._masked and name in self._masked.names:
            raise ConfigError(
                f"two fields would be named {name!r}, as --chat and --prompt store "
                f"{listing(self._masked.names)}; choose the other fields with --fields"
            )
        if name in self._names:
            raise ConfigError(
                f"two fields would be named {name!r}; give the tokens another name, as in "
                "--tokenize FIELD:OUT"
            )
        self._names.add(name)
        self._outputs.append(
            _OutputFields((name,), lambda chunk: (plan.converted(chunk, convert),), closing)
        )

    def encode(self, chunk: Chunk) -> EncodedChunk:
        """Encode one chunk. Several threads may call this at once."""
        columns, cut = {}, {}
        for output in self._outputs:
            for name, column in zip(output.names, output.make(chunk), strict=True):
                columns[name] = column
                if self._max_length and isinstance(column, RaggedColumn):
                    cut[name] = column.lengths() > self._max_length
                    if cut[name].any():
                        columns[name] = truncate(column, self._max_length, output.closing)
        schema = {name: column.type for name, column in columns.items()}
        if self._max_length and not cut:
            raise ConfigError(
                "--max-length cuts rows of tokens or other lists, and there are none; add "
                "--tokenize FIELD, or leave it out"
            )
        unanswered = np.zeros(chunk.rows, bool)
        if self._masked and not self._masks:  # a prompt that is cut would not open the answer
            unanswered |= cut.get(self._masked.names[0], False)
        for name in self._masks:
            values, offsets = columns[name].buffers()
            # The closing tokens alone are an empty answer, but not one that was cut off.
            closing = self._outputs[0].closing * cut.get(name, 0)
            unanswered |= np.diff(offsets_of(values)[offsets]) <= closing
        truncated = Counter({name: int((rows & ~unanswered).sum()) for name, rows in cut.items()})
        return EncodedChunk(pack(columns), schema, truncated, unanswered, chunk.locate)
