"""The pad id of a corpus from releases 0.1.0 and 0.2.0, whose prep.json does not record it."""

import json
from typing import Any

#: What tokenizers call their padding. `prepare` also looks for these where none is named.
PAD_TOKENS = "<pad>", "[PAD]", "<|pad|>", "<|padding|>"
_ADDED = '"added_tokens":'


def pad_id(record: dict[str, Any], tokenizer: str) -> int | None:
    """From the contents of prep.json and of tokenizer.json. The vocabulary, which takes long to
    parse, is passed over."""
    added, _ = json.JSONDecoder().raw_decode(tokenizer.partition(_ADDED)[2].lstrip() or "[]")
    ids = {token["content"]: token["id"] for token in added}
    named = record.get("chat_template", {}).get("special_tokens", {}).get("pad_token")
    return next((ids[token] for token in (named, *PAD_TOKENS) if token in ids), None)
