"""Tokenizers that need no look at the corpus: bytes, and Hugging Face's."""

import os
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardloader.columns import RaggedColumn, offsets_of
from shardloader.errors import ConfigError, DataError


class Tokenizer(Protocol):
    size: int  # ids are below this
    closing: int  # special tokens at the end of a row, which truncation keeps

    def encode(self, texts: pa.Array) -> RaggedColumn:
        """int32 ids, which every framework's embedding takes."""


class Bytes:
    size, closing = 256, 0

    def encode(self, texts: pa.Array) -> RaggedColumn:
        offsets = offsets_of(pc.binary_length(texts).to_numpy())
        start = int(np.frombuffer(texts.buffers()[1], np.int64)[texts.offset])
        data = np.frombuffer(texts.buffers()[2] or b"", np.uint8)[start : start + offsets[-1]]
        return RaggedColumn(data.astype(np.int32), offsets)


class Pretrained:
    """A `tokenizer.json`, a folder that holds one, or a name on the Hugging Face Hub."""

    def __init__(self, name: str, saved: str | None = None) -> None:
        tokenizer = _load(name, saved)
        # Padding and truncation that the file asks for would change rows without a word.
        if hasattr(tokenizer, "compile"):  # tokenizers 1.x
            tokenizer.padding = tokenizer.truncation = None
            self.json: str = tokenizer.to_str()
            tokenizer = tokenizer.compile()
        else:
            tokenizer.no_padding()
            tokenizer.no_truncation()
            self.json = tokenizer.to_str()
        self._encode = getattr(tokenizer, "encode_batch_fast", tokenizer.encode_batch)
        self.size: int = tokenizer.get_vocab_size()
        self.specials = len(tokenizer.encode("").ids)
        self.closing = _closing_tokens(tokenizer)

    def encode(self, texts: pa.Array) -> RaggedColumn:
        try:
            encodings = self._encode(texts.to_pylist())
        except Exception as error:  # the library raises no narrower type
            raise DataError(f"the tokenizer cannot encode it ({error})") from None
        offsets = offsets_of(list(map(len, encodings)))
        # An array costs more to make than a short list, and far less than a long one.
        if offsets[-1] > 32 * len(encodings) and hasattr(encodings[0], "ids_dlpack"):
            rows = [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]
            return RaggedColumn(np.concatenate(rows, dtype=np.int32), offsets)
        ids = chain.from_iterable(encoding.ids for encoding in encodings)
        return RaggedColumn(np.fromiter(ids, np.int32, offsets[-1]), offsets)


def _load(name: str, saved: str | None) -> Any:
    path = Path(os.path.expanduser(name))
    is_local = path.exists() or name.endswith(".json") or name.startswith((".", "~", os.sep))
    file = path / "tokenizer.json" if path.is_dir() else path
    if is_local and not saved and not file.is_file():
        raise ConfigError(f"--tokenizer: there is no file {file}; check the path")
    try:
        import tokenizers
    except ImportError:
        raise ConfigError(
            f"--tokenizer {name} is not 'words' or 'bytes', so it needs the tokenizers package: "
            "pip install 'shardloader[text]'"
        ) from None
    try:
        if saved or is_local:
            return tokenizers.Tokenizer.from_str(saved or file.read_text("utf-8-sig"))
        return tokenizers.Tokenizer.from_pretrained(name)
    except Exception as error:  # the library and the Hub's client raise many unrelated types
        reason = str(error).strip().partition("\n")[0]
        raise ConfigError(
            f"--tokenizer {name} cannot be loaded ({reason}); give words, bytes, the path of a "
            "tokenizer.json, or a name on the Hugging Face Hub"
        ) from None


def _closing_tokens(tokenizer: Any) -> int:
    """Specials that an empty text gets, less those that come before the words of another."""
    specials = tokenizer.encode("").ids
    try:
        sample = tokenizer.encode("a").ids
    except Exception:  # a closed vocabulary without that word
        return 0
    pairs = enumerate(zip(specials, sample, strict=False))
    return len(specials) - next((at for at, (a, b) in pairs if a != b), len(specials))
