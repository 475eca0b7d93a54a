"""Renders chats, and makes their ids and their loss mask."""

import json
import re
from functools import lru_cache

import numpy as np
import pyarrow as pa

from shardloader.columns.column import RaggedColumn
from shardloader.errors import ConfigError, DataError
from shardloader.prep.encode.chat.forms import Forms
from shardloader.prep.encode.chat.messages import FIX, ROLES, Chat
from shardloader.prep.encode.chat.pieces import PieceTokenizer, can_cut
from shardloader.prep.encode.chat.spaced_pieces import SpacedPieceTokenizer, can_cut_at_spaces
from shardloader.prep.encode.chat.template import Renderer
from shardloader.prep.encode.chat.turns import Spans, TurnFinder, any_of
from shardloader.prep.encode.tokenizers import Pretrained, ids_of, token_span
from shardloader.prep.saved import ChatTemplate


class ChatEncoder:
    def __init__(self, tokenizer: Pretrained, template: ChatTemplate) -> None:
        settings = json.loads(tokenizer.json)
        added = [token["content"] for token in settings["added_tokens"] if token["content"].strip()]
        sources = template.source + (template.tool_source or "")
        #: The usual roles, and any word that the template may compare a role with.
        self.roles = {*ROLES, *re.findall(r"""["'](\w+)["']""", sources)}
        self._tokenizer, self._template, self._added = tokenizer, template, any_of(added)
        self._pieces: PieceTokenizer | SpacedPieceTokenizer | None = None
        if can_cut(settings):
            self._pieces = PieceTokenizer(tokenizer, settings)
        elif can_cut_at_spaces(settings):
            named = json.dumps(template.special_tokens, ensure_ascii=False)
            self._pieces = SpacedPieceTokenizer(tokenizer, settings, sources + named)
        self._learnt = lru_cache(256)(self._learn)
        try:
            self._learnt("{}", False)
        except DataError as error:
            raise ConfigError(
                f"the tokenizer's chat template fails on a question and an answer: {error}"
            ) from None

    def encode(self, chats: list[Chat]) -> tuple[RaggedColumn, RaggedColumn]:
        """The ids and the mask."""
        rendered = list(map(self._answered, chats))
        ids, turns = self._tokenize([text for text, _ in rendered], [own for _, own in rendered])
        mask = np.zeros(len(ids.values), np.uint8)
        for first, last in turns:
            mask[first:last] = 1
        return ids, RaggedColumn(mask, ids.offsets)

    def encode_prompts(self, chats: list[Chat]) -> RaggedColumn:
        """The ids, which end with the header of the next answer."""
        return self._tokenize(list(map(self._prompted, chats)), [[] for _ in chats])[0]

    def _learn(self, variables: str, has_tools: bool) -> tuple[Forms, TurnFinder]:
        forms = Forms(Renderer(self._template, json.loads(variables), has_tools), has_tools)
        eos = self._template.special_tokens.get("eos_token")
        stops = [*self._template.stop_tokens, *([eos] if eos else [])]
        return forms, TurnFinder(forms, self._added, stops)

    def _prompted(self, chat: Chat) -> str:
        if not chat.messages or chat.messages[-1]["role"] == "assistant":
            raise DataError(f"it does not end with a message for the assistant to answer; {FIX}")
        forms, _ = self._checked(chat)
        return forms.renderer.render(forms.fit(chat), chat.tools, prompt=True)

    def _answered(self, chat: Chat) -> tuple[str, Spans]:
        """The text of a chat, and the spans of its characters that count."""
        if not any(message["role"] == "assistant" for message in chat.messages[chat.prompt :]):
            raise DataError(
                "it has no message from the assistant, so none of it would count; mend it, or "
                "drop such records with --transform"
            )
        forms, finder = self._checked(chat)
        messages = forms.fit(chat)
        text = forms.renderer.render(messages, chat.tools)
        turns = finder.turns(messages, chat.tools, text)
        if stop := finder.missing_stop(messages):
            text += stop
            turns[-1] = turns[-1]._replace(stop=len(text))
        return text, [(a, b) for number, a, b in turns if a < b and chat.counts(number)]

    def _checked(self, chat: Chat) -> tuple[Forms, TurnFinder]:
        if self._template.escapes_tokens:
            said = json.dumps([chat.messages, chat.tools], ensure_ascii=False)
            if token := self._added.search(said):
                raise DataError(
                    f"it spells the token {token[0]!r}, which this tokenizer would escape and "
                    f"prep cannot; {FIX}"
                )
        return self._learnt(chat.variables, bool(chat.tools))

    def _tokenize(self, texts: list[str], spans: list[Spans]) -> tuple[RaggedColumn, Spans]:
        """The ids, and for each span of characters, the places of the ids that overlap it."""
        try:
            array = pa.array(texts, pa.large_string())
        except UnicodeEncodeError:
            raise DataError(
                "it holds half of a surrogate pair, which is no character; mend the \\u escape"
            ) from None
        if self._pieces and (found := self._pieces.tokenize(array, spans)):
            return found
        encodings = self._tokenizer.encode_with_offsets(array)
        ids = ids_of(encodings)
        return ids, [
            token_span(encoding, base, *span)
            for encoding, base, own in zip(encodings, ids.offsets.tolist(), spans, strict=False)
            for span in own
        ]
