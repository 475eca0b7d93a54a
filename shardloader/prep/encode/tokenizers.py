"""Tokenizers that need no look at the corpus: bytes, and Hugging Face's."""

import json
import os
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from shardloader.columns.column import RaggedColumn, offsets_of
from shardloader.errors import ConfigError, DataError
from shardloader.prep.encode.token_rows import without_repeated_opening
from shardloader.prep.read.chunk import string_buffers
from shardloader.wording import install_hint


class Tokenizer(Protocol):
    size: int  # ids are below this
    opening: int  # how many special tokens start a row
    closing: list[int]  # the special tokens that end a row, which truncation keeps

    def encode(self, texts: pa.Array) -> RaggedColumn:
        """int32 ids, which every framework's embedding takes."""

    def id_of(self, token: str) -> int | None: ...


class Bytes:
    def __init__(self) -> None:
        self.size, self.opening, self.closing = 256, 0, list[int]()

    def id_of(self, token: str) -> int | None:
        return ord(token) if len(token) == 1 and token.isascii() else None

    def encode(self, texts: pa.Array) -> RaggedColumn:
        data, offsets = string_buffers(texts)
        return RaggedColumn(data.astype(np.int32), offsets)


class Pretrained:
    """A `tokenizer.json`, a folder that holds one, or a name on the Hugging Face Hub."""

    def __init__(self, name: str, saved: str | None = None, exact: bool = False) -> None:
        """With `exact`, the scores of a `saved` Unigram model are read as transformers reads them.

        The library rounds them in another way, which changes its choice among equally good tokens.
        """
        tokenizer = _load(name, saved)
        if exact and saved and type(tokenizer.model).__name__ == "Unigram":
            model = json.loads(saved)["model"]
            scores, falls_back = list(map(tuple, model["vocab"])), model.get("byte_fallback", False)
            tokenizer.model = type(tokenizer.model)(scores, model["unk_id"], falls_back)
        padding = tokenizer.padding
        #: The id with which the file itself would pad.
        self.pad: int | None = (
            padding["pad_id"] if isinstance(padding, dict) else getattr(padding, "pad_id", None)
        )
        # Padding and truncation that the file asks for would change rows without a word.
        if hasattr(tokenizer, "compile"):  # tokenizers 1.x
            tokenizer.padding = tokenizer.truncation = None
            self.json: str = tokenizer.to_str()
            tokenizer = tokenizer.compile()
        else:
            tokenizer.no_padding()
            tokenizer.no_truncation()
            self.json = tokenizer.to_str()
        self._tokenizer = tokenizer
        self._encode = getattr(tokenizer, "encode_batch_fast", tokenizer.encode_batch)
        self.size: int = tokenizer.get_vocab_size()
        specials: list[int] = list(tokenizer.encode("").ids)
        self.opening = _opening_tokens(tokenizer, specials) if specials else 0
        self.closing = specials[self.opening :]

    def id_of(self, token: str) -> int | None:
        found: int | None = self._tokenizer.token_to_id(token)
        return found

    def encode(self, texts: pa.Array, specials: bool = True) -> RaggedColumn:
        """Without `specials`, no special tokens are added. Nor are those that a text opens with."""
        ids = ids_of(_encodings(self._encode, texts, specials))
        if specials and self.opening:
            return without_repeated_opening(ids, self.opening, len(self.closing))
        return ids

    def encode_with_offsets(self, texts: pa.Array) -> list[Any]:
        """Encodings that know each token's characters. No special tokens are added."""
        return _encodings(self._tokenizer.encode_batch, texts, specials=False)


def _encodings(encode: Callable[..., list[Any]], texts: pa.Array, specials: bool) -> list[Any]:
    try:
        return encode(texts.to_pylist(), add_special_tokens=specials)
    except Exception as error:  # the library raises no narrower type
        raise DataError(f"the tokenizer cannot encode it ({error})") from None


def ids_of(encodings: list[Any]) -> RaggedColumn:
    offsets = offsets_of(list(map(len, encodings)))
    # An array costs more to make than a short list, and far less than a long one.
    if offsets[-1] > 32 * len(encodings) and hasattr(encodings[0], "ids_dlpack"):
        rows = [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]
        return RaggedColumn(np.concatenate(rows, dtype=np.int32), offsets)
    ids = chain.from_iterable(encoding.ids for encoding in encodings)
    return RaggedColumn(np.fromiter(ids, np.int32, offsets[-1]), offsets)


def token_span(encoding: Any, base: int, start: int, stop: int) -> tuple[int, int]:
    """The tokens that overlap these characters, as places that count from `base`."""
    tokens, characters = range(len(encoding)), encoding.token_to_chars
    first = bisect_right(tokens, start, key=lambda token: characters(token)[1])
    return base + first, base + bisect_left(tokens, stop, key=lambda token: characters(token)[0])


def model_settings(name: str, file: str) -> Any:
    """One of the JSON files that are saved beside a tokenizer. Empty if there is none."""
    if tokenizer := local_file(name):
        path = tokenizer.with_name(file)
        return json.loads(path.read_bytes()) if path.exists() else {}
    from huggingface_hub import errors, hf_hub_download

    try:
        return json.loads(Path(hf_hub_download(name, file)).read_bytes())
    except errors.EntryNotFoundError:
        return {}


def local_file(name: str) -> Path | None:
    """The tokenizer.json that a name stands for. None for a name on the Hub."""
    path = Path(os.path.expanduser(name))
    if not (path.exists() or name.endswith(".json") or name.startswith((".", "~", os.sep))):
        return None
    file = path / "tokenizer.json" if path.is_dir() else path
    if not file.is_file():
        raise ConfigError(f"--tokenizer: there is no file {file}; check the path")
    return file


def reason_of(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _load(name: str, saved: str | None) -> Any:
    file = None if saved else local_file(name)
    try:
        import tokenizers
    except ImportError:
        raise ConfigError(
            f"--tokenizer {name} is not 'words' or 'bytes', so it needs the tokenizers package; "
            f"{install_hint('text')}"
        ) from None
    try:
        if saved or file:
            return tokenizers.Tokenizer.from_str(file.read_text("utf-8-sig") if file else saved)
        return tokenizers.Tokenizer.from_pretrained(name)
    except Exception as error:  # the library and the Hub's client raise many unrelated types
        raise ConfigError(
            f"--tokenizer {name} cannot be loaded ({reason_of(error)}); give words, bytes, the "
            "path of a tokenizer.json, or a name on the Hugging Face Hub"
        ) from None


def _opening_tokens(tokenizer: Any, specials: list[int]) -> int:
    """How many of the special tokens of an empty text come before the words of another."""
    # A closed vocabulary may lack any word but its own.
    for word in ("a", tokenizer.id_to_token(tokenizer.get_vocab_size() - 1)):
        with suppress(Exception):
            if len(sample := tokenizer.encode(word).ids) > len(specials):
                pairs = enumerate(zip(specials, sample, strict=False))
                return next((at for at, (a, b) in pairs if a != b), len(specials))
    return len(specials)
