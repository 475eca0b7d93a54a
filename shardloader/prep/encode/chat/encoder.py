"""Check each chat, and make its ids and its loss mask."""

import json
import re
from bisect import bisect_left, bisect_right
from typing import Any

import numpy as np
import pyarrow as pa

from shardloader.columns.column import RaggedColumn
from shardloader.errors import ConfigError, DataError
from shardloader.prep.encode.chat.pieces import PieceTokenizer, can_cut
from shardloader.prep.encode.chat.template import Messages, Renderer
from shardloader.prep.encode.chat.turns import Spans, TurnFinder
from shardloader.prep.encode.tokenizers import Pretrained, ids_of
from shardloader.prep.read.chunk import listing, shown
from shardloader.prep.saved import ChatTemplate

_ROLES = ("system", "user", "assistant", "tool", "developer")
_SHAPE = 'a chat is a list like [{"role": "user", "content": "Hi"}, ...]'
_FIX = "mend it, or convert the records with --transform"


class ChatEncoder:
    def __init__(self, tokenizer: Pretrained, template: ChatTemplate) -> None:
        settings = json.loads(tokenizer.json)
        added = [token["content"] for token in settings["added_tokens"] if token["content"].strip()]
        self._tokenizer = tokenizer
        self._pieces = PieceTokenizer(tokenizer, settings) if can_cut(settings) else None
        self._renderer = Renderer(template)
        self._roles = {*_ROLES, *re.findall(r"""["'](\w+)["']""", template.source)}
        self._escaped = added if template.escapes_tokens else []
        try:
            self._turns = TurnFinder(self._renderer, added)
        except DataError as error:
            raise ConfigError(
                f"--chat: the tokenizer's chat template fails on a question and an answer: {error}"
            ) from None

    def encode(self, records: pa.Array) -> tuple[RaggedColumn, RaggedColumn]:
        """The ids and the mask of chats that are given as JSON."""
        chats = list(map(self._parse, records.to_pylist()))
        texts = self._renderer.render(chats)
        spans = list(map(self._turns.spans, chats, texts))
        try:
            ids, turns = self._tokenize(texts, spans)
        except UnicodeEncodeError:
            raise DataError(
                "it holds half of a surrogate pair, which is no character; mend the \\u escape"
            ) from None
        mask = np.zeros(len(ids.values), np.uint8)
        for first, last in turns:
            mask[first:last] = 1
        return ids, RaggedColumn(mask, ids.offsets)

    def _tokenize(self, texts: list[str], spans: list[Spans]) -> tuple[RaggedColumn, Spans]:
        """The ids, and for each span of characters, the places of the ids that overlap it."""
        spans = [[(start, stop) for start, stop in own if start < stop] for own in spans]
        if self._pieces and (ids := self._pieces.encode(texts)) is not None:
            return ids, self._pieces.token_spans(ids, texts, spans)
        encodings = self._tokenizer.encode_with_offsets(pa.array(texts, pa.large_string()))
        ids = ids_of(encodings)
        return ids, [
            _token_span(encoding, base, *span)
            for encoding, base, own in zip(encodings, ids.offsets.tolist(), spans, strict=False)
            for span in own
        ]

    def _parse(self, record: str) -> Messages:
        try:
            messages = json.loads(record)
        except (ValueError, RecursionError):
            raise DataError(f"it is {shown(record)}, and {_SHAPE} in JSON; {_FIX}") from None
        if not isinstance(messages, list):
            raise DataError(f"it is {shown(messages)}, and {_SHAPE}; {_FIX}")
        for number, message in enumerate(messages, 1):
            role = message.get("role") if isinstance(message, dict) else None
            if not isinstance(role, str):
                raise DataError(f"message {number} is {shown(message)}, and {_SHAPE}; {_FIX}")
            if role not in self._roles:
                raise DataError(
                    f"message {number} has the role {shown(role)}, which is none of "
                    f"{listing(_ROLES)}; {_FIX}"
                )
            content = message.get("content")
            if not (isinstance(content, str) or (content is None and message.get("tool_calls"))):
                found = "missing" if content is None else f"{shown(content)}, and not text"
                raise DataError(f"the content of message {number} is {found}; {_FIX}")
        if not any(message["role"] == "assistant" for message in messages):
            raise DataError(
                "it has no message from the assistant, so none of it would count; mend it, or "
                "drop such records with --transform"
            )
        for token in self._escaped:
            if token in record:
                raise DataError(
                    f"it spells the token {token!r}, which this tokenizer would escape and prep "
                    f"cannot; {_FIX}"
                )
        return messages


def _token_span(encoding: Any, base: int, start: int, stop: int) -> tuple[int, int]:
    tokens, characters = range(len(encoding)), encoding.token_to_chars
    first = bisect_right(tokens, start, key=lambda token: characters(token)[1])
    return base + first, base + bisect_left(tokens, stop, key=lambda token: characters(token)[0])
