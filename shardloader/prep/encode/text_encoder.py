"""A run's tokenizer, with the end token and the chat template that were asked for."""

from collections.abc import Iterator

import pyarrow as pa

from shardloader.columns.column import RaggedColumn
from shardloader.errors import ConfigError
from shardloader.legacy.prepared import PAD_TOKENS
from shardloader.prep.encode.chat.encoder import ChatEncoder
from shardloader.prep.encode.chat.template import load_chat_tokenizer
from shardloader.prep.encode.token_rows import append
from shardloader.prep.encode.tokenizers import (
    Bytes,
    Pretrained,
    Tokenizer,
    model_settings,
    reason_of,
)
from shardloader.prep.encode.words import END, WordCounts, Words
from shardloader.prep.request import PrepRequest
from shardloader.prep.saved import ChatTemplate

# Where Hugging Face models name their special tokens, in the order in which transformers looks.
_SETTINGS = [
    ("tokenizer_config.json", "{}_token"),
    ("special_tokens_map.json", "{}_token"),
    ("config.json", "{}_token_id"),
]


class TextEncoder:
    """Tokenizes text, and appends the end token if one was asked for."""

    def __init__(
        self, request: PrepRequest, tokenizer: Tokenizer, template: ChatTemplate | None = None
    ) -> None:
        encoding = request.encoding
        self.tokenizer, self.template, self.chats = tokenizer, template, None
        if template and isinstance(tokenizer, Pretrained):
            self.chats = ChatEncoder(tokenizer, template)
        self.name = encoding.tokenizer or "words"
        # What is saved beside the shards.
        self.vocabulary = tokenizer.vocabulary if isinstance(tokenizer, Words) else None
        self.json = tokenizer.json if isinstance(tokenizer, Pretrained) else None
        self.end = None if encoding.eos is None else _end_id(tokenizer, self.name, encoding.eos)
        self.pad = None
        if isinstance(tokenizer, Pretrained):
            tokens = _pad_tokens(request, tokenizer, template)
            ids = (tokenizer.id_of(token) if isinstance(token, str) else token for token in tokens)
            self.pad = next((n for n in ids if n is not None and 0 <= n < tokenizer.size), None)
        self._appends = self.end is not None and tokenizer.closing[-1:] != [self.end]
        #: Ids are below this.
        self.size = max(tokenizer.size, (self.end or 0) + 1)
        #: How many special tokens end each row that `encode` gives.
        self.closing = len(tokenizer.closing) + int(self._appends)
        #: The same for rows with a loss mask. A chat has the special tokens of its template.
        self.closing_masked = int(self.end is not None) if self.chats else self.closing
        specials = tokenizer.opening + self.closing
        if encoding.max_length and encoding.max_length <= specials:
            raise ConfigError(
                f"--max-length {encoding.max_length} leaves no room beside the tokenizer's "
                f"{specials} special tokens; raise it"
            )

    def encode(self, texts: pa.Array) -> RaggedColumn:
        ids = self.tokenizer.encode(texts)
        return append(ids, self.end or 0) if self._appends else ids


def load_text_encoder(request: PrepRequest, chats: bool) -> TextEncoder | None:
    """The run's encoder, with the chat template if the input has `chats`.

    None if nothing is tokenized, or if the words must be counted first.
    """
    encoding, like = request.encoding, request.like
    if chats and encoding.tokenizer in (None, "words", "bytes"):
        raise ConfigError(
            "a field of messages needs a tokenizer with a chat template; give --tokenizer a chat "
            "model's folder, or its name on the Hugging Face Hub"
        )
    if not request.encoded or request.counts_words:
        return None
    if like and like.vocabulary:
        return TextEncoder(request, Words(like.vocabulary))
    if encoding.tokenizer == "bytes":
        return TextEncoder(request, Bytes())
    name = str(encoding.tokenizer)
    content, template = (like.tokenizer, like.template) if like else (None, None)
    if chats and not template:
        content, template = load_chat_tokenizer(name)
    return TextEncoder(request, Pretrained(name, content, chats), template if chats else None)


def word_encoder(request: PrepRequest, counts: WordCounts) -> TextEncoder:
    """An encoder for the commonest words. Its vocabulary always has a named end token."""
    eos = request.encoding.eos
    kept = [END] if eos is True else [eos] if isinstance(eos, str) else []
    return TextEncoder(request, Words(counts.vocabulary(kept)))


def _end_id(tokenizer: Tokenizer, name: str, eos: bool | str | int) -> int:
    """The id that `--eos` stands for: a token, an id, or True for the tokenizer's end token."""
    token = _own_end_token(tokenizer, name) if eos is True else eos
    found = token if isinstance(token, int) else tokenizer.id_of(token)
    if found is None and isinstance(tokenizer, Words):
        raise ConfigError(
            f"--eos: the vocabulary that --like reuses has no token {token!r}; prepare the first "
            "corpus with --eos too"
        )
    # Only a ready-made tokenizer has a model whose size is fixed.
    if found is None or (isinstance(tokenizer, Pretrained) and found >= tokenizer.size):
        raise ConfigError(
            f"--eos: the tokenizer {name} has no token {token!r}; give one of its tokens, or an id "
            f"below {tokenizer.size:,}"
        )
    return found


def _own_end_token(tokenizer: Tokenizer, name: str) -> str | int:
    if not isinstance(tokenizer, Pretrained):
        return END if isinstance(tokenizer, Words) else tokenizer.size
    if (token := _named_token(name, "eos", "give --eos the token or its id")) is None:
        raise ConfigError(
            f"--eos: the tokenizer {name} names no end token; give a token or an id, as in "
            "--eos '</s>'"
        )
    return token


def _pad_tokens(
    request: PrepRequest, tokenizer: Pretrained, template: ChatTemplate | None
) -> Iterator[str | int | None]:
    """The tokens or ids that may be the tokenizer's padding. The first that it has counts."""
    if request.like and request.like.tokenizer:  # the tokenizer's own folder may be gone
        yield request.like.pad
        template = template or request.like.template
    elif not template:
        yield _named_token(str(request.encoding.tokenizer), "pad", "mend it, or try again")
    yield template.special_tokens.get("pad_token") if template else None
    yield tokenizer.pad
    yield from PAD_TOKENS


def _named_token(name: str, kind: str, remedy: str) -> str | int | None:
    """The "eos" or "pad" token, or its id, as the files beside a tokenizer give it."""
    for file, key in _SETTINGS:
        try:
            token = model_settings(name, file).get(key.format(kind))
        except Exception as error:  # the Hub's client raises many unrelated types
            raise ConfigError(
                f"{file} of the tokenizer {name} cannot be read ({reason_of(error)}); {remedy}"
            ) from None
        token = token.get("content") if isinstance(token, dict) else token
        if isinstance(token, str | int):
            return token
    return None
