"""Versions 1 and 2 of prep.json, which releases 0.1.0 and 0.2.0 wrote and can read."""

import json
from typing import Any

#: What tokenizers call their padding. `prepare` also looks for these where none is named.
PAD_TOKENS = "<pad>", "[PAD]", "<|pad|>", "<|padding|>"
_ADDED = '"added_tokens":'
_SINCE_VERSION_2 = {"prompt", "completion", "chat", "eos", "stratify", "group", "transform"}


def older_form(settings: dict[str, Any], has_template: bool) -> tuple[int, dict[str, Any]] | None:
    """The first of these versions that can hold the settings, and its form of them."""
    if has_template or isinstance(completion := settings["completion"], list):
        return None
    if settings["prompt"] and not completion:
        return None
    kept = {k: v for k, v in settings.items() if k not in _SINCE_VERSION_2 or v is not None}
    return 2 if kept.keys() & _SINCE_VERSION_2 else 1, kept


def pad_id(record: dict[str, Any], tokenizer: str) -> int | None:
    """The pad id, which those releases did not record, from the contents of prep.json and of
    tokenizer.json. The vocabulary, which takes long to parse, is passed over."""
    added, _ = json.JSONDecoder().raw_decode(tokenizer.partition(_ADDED)[2].lstrip() or "[]")
    ids = {token["content"]: token["id"] for token in added}
    named = record.get("chat_template", {}).get("special_tokens", {}).get("pad_token")
    return next((ids[token] for token in (named, *PAD_TOKENS) if token in ids), None)
