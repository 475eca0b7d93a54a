"""Which id `--eos` stands for."""

import json
from pathlib import Path
from typing import Any

from shardloader.errors import ConfigError
from shardloader.prep.encode.tokenizers import Pretrained, Tokenizer, local_file, reason_of
from shardloader.prep.encode.words import END, Words

# Where Hugging Face models name their end token, in the order in which transformers looks.
_SETTINGS = [
    ("tokenizer_config.json", "eos_token"),
    ("special_tokens_map.json", "eos_token"),
    ("config.json", "eos_token_id"),
]


def end_id(tokenizer: Tokenizer, name: str, eos: bool | str | int) -> int:
    """The id of a token or of an id, or with True, that of the tokenizer's own end token."""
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
    for file, key in _SETTINGS:
        try:
            token = _settings(name, file).get(key)
        except Exception as error:  # the Hub's client raises many unrelated types
            raise ConfigError(
                f"--eos: {file} of the tokenizer {name} cannot be read ({reason_of(error)}); give "
                "the token or its id"
            ) from None
        token = token.get("content") if isinstance(token, dict) else token
        if isinstance(token, str | int):
            return token
    raise ConfigError(
        f"--eos: the tokenizer {name} names no end token; give a token or an id, as in --eos '</s>'"
    )


def _settings(name: str, file: str) -> Any:
    """One of the files that are saved beside a tokenizer. Empty if there is none."""
    if tokenizer := local_file(name):
        path = tokenizer.with_name(file)
        return json.loads(path.read_bytes()) if path.exists() else {}
    from huggingface_hub import errors, hf_hub_download

    try:
        return json.loads(Path(hf_hub_download(name, file)).read_bytes())
    except errors.EntryNotFoundError:
        return {}
