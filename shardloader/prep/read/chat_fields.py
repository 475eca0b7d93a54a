"""The fields of a chat. Every reader gives them as JSON text, so that a chat is the same in all."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

TOOLS, VARIABLES = "tools", "chat_template_kwargs"
#: These go to the chat template if a record has them.
TEMPLATE_FIELDS = TOOLS, VARIABLES


def as_json(value: Any) -> str | None:
    return None if value is None else _ENCODER.encode(value)


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)


_ENCODER = json.JSONEncoder(ensure_ascii=False, default=_plain)


def decoded(value: Any) -> Any:
    """What a text of JSON stands for. Any other text or value is returned as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def as_messages(value: Any) -> list[Any] | None:
    """The items of a list of messages, each of which may be JSON text, or of one message."""
    items = list(map(decoded, value)) if isinstance(value, list | tuple) else [value]
    if not (items and isinstance(items[0], dict) and "role" in items[0]):
        return None
    return items if {"content", "tool_calls"} & items[0].keys() else None


def holds_messages(text: str) -> bool:
    """Whether a prompt or completion is a list of messages as JSON, and not text."""
    return text.lstrip().startswith("[") and bool(as_messages(decoded(text)))


def chat_json(key: str, value: Any) -> Any:
    """A value of a chat's field as JSON, unless it is text already or no part of a chat."""
    if not isinstance(value, list | tuple | dict):
        return value
    if key in TEMPLATE_FIELDS or not value:
        return as_json(value)
    return as_json(as_messages(value)) or value


def chat_column(key: str, column: pa.ChunkedArray) -> pa.Array | None:
    """An Arrow column as `chat_json` gives its values. None if they are not all text then."""
    if not (pa.types.is_nested(column.type) or _is_json(column.type)):
        return None
    values = [chat_json(key, value) for value in map(_restorer(column.type), column.to_pylist())]
    is_text = all(isinstance(value, str | None) for value in values)
    return pa.array(values, pa.large_string()) if is_text else None


def _is_json(kind: pa.DataType) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"


def _restorer(kind: pa.DataType) -> Callable[[Any], Any]:
    """A function from a value of this type to the one that was saved.

    A struct has the keys of all its rows, with nulls for those that a row lacked.
    """
    if _is_json(kind):
        return decoded
    if pa.types.is_struct(kind):
        members = {field.name: _restorer(field.type) for field in kind}
        return lambda row: row and {k: members[k](v) for k, v in row.items() if v is not None}
    if pa.types.is_map(kind):
        item = _restorer(kind.item_type)
        return lambda pairs: None if pairs is None else {k: item(v) for k, v in pairs}
    if pa.types.is_nested(kind) and hasattr(kind, "value_type"):
        item = _restorer(kind.value_type)
        return lambda items: items and list(map(item, items))
    return lambda value: value
