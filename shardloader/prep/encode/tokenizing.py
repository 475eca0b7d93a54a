"""A run's tokenizer, with the end token and the chat template that were asked for."""

from dataclasses import dataclass

import pyarrow as pa

from shardloader.columns import RaggedColumn
from shardloader.errors import ConfigError
from shardloader.prep.encode.chat.encoder import ChatEncoder
from shardloader.prep.encode.chat.template import load_chat_tokenizer
from shardloader.prep.encode.end_token import end_id
from shardloader.prep.encode.joining import append
from shardloader.prep.encode.tokenizers import Bytes, Pretrained, Tokenizer
from shardloader.prep.encode.words import END, WordCounts, Words
from shardloader.prep.request import Request
from shardloader.prep.saved import ChatTemplate


@dataclass(frozen=True)
class Tokenizing:
    tokenizer: Tokenizer
    end: int | None
    template: ChatTemplate | None = None
    chats: ChatEncoder | None = None

    @property
    def size(self) -> int:
        """Ids are below this."""
        return max(self.tokenizer.size, (self.end or 0) + 1)

    @property
    def closing(self) -> int:
        """How many special tokens end each row that `encode` gives."""
        return len(self.tokenizer.closing) + self._appends

    @property
    def closing_masked(self) -> int:
        """The same for rows with a loss mask. A chat has the special tokens of its template."""
        return int(self.end is not None) if self.chats else self.closing

    @property
    def _appends(self) -> bool:
        return self.end is not None and self.tokenizer.closing[-1:] != [self.end]

    def encode(self, texts: pa.Array) -> RaggedColumn:
        ids = self.tokenizer.encode(texts)
        return append(ids, self.end or 0) if self._appends else ids


def ready_made(request: Request) -> Tokenizing | None:
    """None if nothing is tokenized, or if the vocabulary is to be built from the corpus."""
    encoding, like = request.encoding, request.like
    if not request.encoded or request.counts_words:
        return None
    if like and like.vocabulary:
        return _checked(request, Words(like.vocabulary))
    if encoding.tokenizer == "bytes":
        return _checked(request, Bytes())
    name = str(encoding.tokenizer)
    content, template = (like.tokenizer, like.template) if like else (None, None)
    if encoding.chat and not template:
        content, template = load_chat_tokenizer(name)
    return _checked(request, Pretrained(name, content), template)


def from_counts(request: Request, counts: WordCounts) -> Tokenizing:
    """The commonest words. An end token that is given by name is among them in any case."""
    eos = request.encoding.eos
    kept = [END] if eos is True else [eos] if isinstance(eos, str) else []
    return _checked(request, Words(counts.vocabulary(kept)))


def _checked(
    request: Request, tokenizer: Tokenizer, template: ChatTemplate | None = None
) -> Tokenizing:
    encoding, chats = request.encoding, None
    if encoding.chat and template and isinstance(tokenizer, Pretrained):
        chats = ChatEncoder(tokenizer, template)
    name = encoding.tokenizer or "words"
    end = None if encoding.eos is None else end_id(tokenizer, name, encoding.eos)
    tokenizing = Tokenizing(tokenizer, end, template, chats)
    specials = tokenizer.opening + tokenizing.closing
    if encoding.max_length and encoding.max_length <= specials:
        raise ConfigError(
            f"--max-length {encoding.max_length} leaves no room beside the tokenizer's "
            f"{specials} special tokens; raise it"
        )
    return tokenizing
