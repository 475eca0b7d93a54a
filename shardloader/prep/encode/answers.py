"""The ids and loss masks of `--chat`, `--prompt` and `--completion`."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardloader.columns.column import RaggedColumn
from shardloader.errors import DataError
from shardloader.prep.encode.chat.encoder import ChatEncoder
from shardloader.prep.encode.chat.messages import (
    FIX,
    Chat,
    Messages,
    join_answers,
    parse_messages,
    parse_tools,
    parse_variables,
)
from shardloader.prep.encode.fields import FieldPlan
from shardloader.prep.encode.text_encoder import TextEncoder
from shardloader.prep.encode.token_rows import append, concatenate, mask_from, shared_lengths, trim
from shardloader.prep.encode.tokenizers import Pretrained
from shardloader.prep.read.chat_fields import TOOLS, VARIABLES, holds_messages
from shardloader.prep.read.chunk import TEXT, Chunk, converted
from shardloader.prep.request import PrepRequest
from shardloader.prep.settings import fold

T = TypeVar("T")
Masked = tuple[RaggedColumn, RaggedColumn]


class AnswerEncoder:
    """Makes `ids` and `loss_mask`, those of each of several completions, or a prompt's `ids`."""

    def __init__(
        self, request: PrepRequest, plans: dict[str, FieldPlan], text: TextEncoder
    ) -> None:
        encoding = request.encoding
        self._text, self._limit = text, encoding.max_length
        self._prompt = plans[fold(encoding.prompt)] if encoding.prompt else None
        answers = (encoding.chat,) if encoding.chat else encoding.completions
        self._answers = [plans[fold(name)] for name in answers]
        self._is_chat = bool(encoding.chat)
        prefixes = [f"{name}_" for name in answers] if len(answers) > 1 else [""] * len(answers)
        self.masks = tuple(f"{prefix}loss_mask" for prefix in prefixes)
        both = [f"{prefix}{name}" for prefix in prefixes for name in ("ids", "loss_mask")]
        self.names = tuple(both or ["ids"])

    def encode(self, chunk: Chunk) -> tuple[RaggedColumn, ...]:
        """A column for each of `names`."""
        if self._text.chats:
            return self._from_messages(self._text.chats, chunk)
        prompts = self._prompt.converted(chunk, _checked_text) if self._prompt else None
        asked = self._prompt.converted(chunk, self._opening) if self._prompt else None
        if asked is not None and not self._answers:
            return (asked,)
        rows = []
        for plan in self._answers:
            answers = plan.converted(chunk, _checked_text)
            if asked is not None and not isinstance(self._text.tokenizer, Pretrained):
                rows.append(concatenate(asked, self._text.encode(answers)))  # no word spans the two
            else:
                texts = answers if prompts is None else _joined(prompts, answers)
                rows.append(converted(chunk, plan.name, texts, self._ended))
        # A token that spans the end of the prompt counts, and all completions start at one place.
        starts = shared_lengths(rows if asked is None else [asked, *rows])
        return tuple(column for ids in rows for column in (ids, mask_from(ids, starts)))

    def _opening(self, prompts: pa.Array) -> RaggedColumn:
        return trim(self._text.tokenizer.encode(prompts), len(self._text.tokenizer.closing))

    def _ended(self, texts: pa.Array) -> RaggedColumn:
        ids, end = self._text.tokenizer.encode(texts), self._text.end
        return ids if end is None else append(ids, end, _lacks(ids, end))

    def _from_messages(self, encoder: ChatEncoder, chunk: Chunk) -> tuple[RaggedColumn, ...]:
        def each(name: str, parse: Callable[[Any], T]) -> list[T]:
            return converted(chunk, name, _listed(chunk.values_of(name)), partial(_map, parse))

        def read(plan: FieldPlan, role: str) -> list[Messages]:
            parse = partial(self._messages, encoder, role)
            return plan.converted(chunk, lambda texts: _map(parse, texts.to_pylist()))

        shared = list(zip(each(TOOLS, parse_tools), each(VARIABLES, parse_variables), strict=True))
        prompts = read(self._prompt, "user") if self._prompt else [None] * chunk.rows
        if self._prompt and not self._answers:
            asked = [Chat(own or [], *rest) for own, rest in zip(prompts, shared, strict=True)]
            return (converted(chunk, self._prompt.name, asked, encoder.encode_prompts),)
        answers = [read(plan, "assistant") for plan in self._answers]
        if self._is_chat:
            rows = [[(messages, 0)] for messages in answers[0]]
        else:
            records = list(zip(prompts, *answers, strict=True))
            join = partial(_map, lambda record: join_answers(record[0], record[1:]))
            rows = converted(chunk, self._answers[0].name, records, join)
        columns: list[RaggedColumn] = []
        for plan, joined in zip(self._answers, zip(*rows, strict=True), strict=True):
            chats = [Chat(own, *rest, n) for (own, n), rest in zip(joined, shared, strict=True)]
            columns += self._with_end(chats, *converted(chunk, plan.name, chats, encoder.encode))
        return tuple(columns)

    def _messages(self, encoder: ChatEncoder, role: str, text: str) -> Messages:
        """A field's messages. Beside a field of messages, a text is one message of this role."""
        if self._is_chat or text == "[]" or holds_messages(text):
            return parse_messages(text, encoder.roles)
        return [{"role": role, "content": text}]

    def _with_end(self, chats: list[Chat], ids: RaggedColumn, mask: RaggedColumn) -> Masked:
        """Append the token of `--eos`. It counts if the message before it does."""
        if (end := self._text.end) is None:
            return ids, mask
        lacking = _lacks(ids, end)
        counts = np.array([chat.counts(len(chat.messages) - 1) for chat in chats])
        ids, mask = append(ids, end, lacking), append(mask, counts[lacking], lacking)
        if self._limit:
            # A cut moves the end token forward, and it must not count in the middle of a question.
            cut = mask.lengths() > self._limit
            last_kept = mask.offsets[:-1][cut] + self._limit - 1
            mask.values[mask.offsets[1:][cut] - 1] = mask.values[last_kept]
        return ids, mask


def _map(function: Callable[[Any], T], values: list[Any]) -> list[T]:
    return list(map(function, values))


def _listed(values: Any) -> list[Any]:
    return list(values.to_pylist() if isinstance(values, pa.Array) else values)


def _joined(prompts: pa.Array, answers: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise(prompts, answers, pa.scalar("", TEXT))


def _lacks(ids: RaggedColumn, end: int) -> Any:
    """For each row, whether it does not end with this token."""
    return (ids.lengths() == 0) | (np.append(ids.values, end)[ids.offsets[1:] - 1] != end)


def _checked_text(texts: pa.Array) -> pa.Array:
    suspects = texts.filter(pc.match_substring(texts, "role"))
    if any(map(holds_messages, suspects.to_pylist())):
        raise DataError(f"it holds messages, and the first record has only text; {FIX}")
    return texts
