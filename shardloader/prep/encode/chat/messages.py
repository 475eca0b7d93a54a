"""Reads and checks the messages, tools and template variables of a record."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from shardloader.errors import DataError
from shardloader.prep.read.chat_fields import as_messages, decoded
from shardloader.prep.read.chunk import listing, shown

Message = dict[str, Any]
Messages = list[Message]

ROLES = ("system", "user", "assistant", "tool", "developer")
FIX = "mend it, or convert the records with --transform"
_SHAPE = 'a chat is a list like [{"role": "user", "content": "Hi"}, ...]'


@dataclass(frozen=True)
class Chat:
    messages: Messages
    tools: Messages | None
    variables: str  # for the template, as JSON
    prompt: int = 0  # how many of the messages are a prompt, and so do not count

    def counts(self, number: int) -> bool:
        """Whether this message counts in the loss."""
        message = self.messages[number]
        is_answer = number >= self.prompt and message["role"] == "assistant"
        return is_answer and message.get("weight") != 0


def parse_messages(record: str, roles: Collection[str]) -> Messages:
    """The messages of a field, which is given as JSON."""
    value = decoded(record)
    items = as_messages(value) or value
    if not isinstance(items, list):
        raise DataError(f"it is {shown(value)}, and {_SHAPE}; {FIX}")
    for number, message in enumerate(items, 1):
        _check_message(message, number, roles)
    return items


def _check_message(message: Any, number: int, roles: Collection[str]) -> None:
    role = message.get("role") if isinstance(message, dict) else None
    if not isinstance(role, str):
        raise DataError(f"message {number} is {shown(message)}, and {_SHAPE}; {FIX}")
    if role not in roles:
        raise DataError(
            f"message {number} has the role {shown(role)}, which is none of {listing(ROLES)}; {FIX}"
        )
    if (calls := message.pop("tool_calls", None)) and (calls := _records(calls)) != []:
        if calls is None or not all(map(function_name, calls)):
            raise DataError(
                f"the tool_calls of message {number} are not a list like "
                f'[{{"function": {{"name": "add", "arguments": {{}}}}}}]; {FIX}'
            )
        message["tool_calls"] = calls
    content = message.get("content")
    is_text = isinstance(content, str) or (
        isinstance(content, list) and all(map(_is_text, content))
    )
    if not (is_text or (content is None and calls)):
        found = "missing" if content is None else f"{shown(content)}, and not text"
        raise DataError(f"the content of message {number} is {found}; {FIX}")
    if message.get("weight") not in (None, 0, 1):
        raise DataError(
            f"message {number} has the weight {shown(message['weight'])}, and a turn either "
            f"counts (1) or does not (0); {FIX}"
        )


def _is_text(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and type(part.get("text")) is str


def parse_tools(record: Any) -> Messages | None:
    """The tool definitions. An empty list is None, since some templates would announce it."""
    tools = _records(decoded(record) or [])
    if tools is None:
        raise DataError(f"it is {shown(record)}, and tools are a list of JSON schemas; {FIX}")
    return tools or None


def parse_variables(record: Any) -> str:
    if not (variables := decoded(record)):
        return "{}"
    if not isinstance(variables, dict):
        raise DataError(f'it is {shown(record)}, and not like {{"enable_thinking": false}}; {FIX}')
    return json.dumps(variables)


def _records(value: Any) -> Messages | None:
    """A list of objects. Published data may hold the list, or each object, as JSON text."""
    listed = decoded(value)
    if not isinstance(listed, list):
        return None
    items = list(map(decoded, listed))
    return items if all(isinstance(item, dict) for item in items) else None


def function_of(entry: Message) -> Message:
    """The function of a tool call or of a tool's definition. Either may be the function itself."""
    inner = entry.get("function")
    return inner if isinstance(inner, dict) else entry


def function_name(entry: Message) -> str:
    return str(function_of(entry).get("name") or "")


def text_of(message: Message) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def join_answers(prompt: Messages | None, answers: list[Messages]) -> list[tuple[Messages, int]]:
    """For each answer the whole chat, and how many of its messages are the prompt.

    Preference data often repeats the prompt in each answer, or has it only there.
    """
    if prompt is not None:
        found = [(answer, _end_of_prompt(answer, prompt)) for answer in answers]
        joined = [(own, end) if end else ([*prompt, *own], len(prompt)) for own, end in found]
        if not all(end for _, end in found) or len(answers) == 1:
            return joined
    last = min(max((n for n, m in enumerate(own) if _is_answer(m)), default=0) for own in answers)
    heads = [[json.dumps(message, sort_keys=True) for message in own[:last]] for own in answers]
    shared = len(commonprefix(heads))  # noqa: RUF071
    return [(answer, shared) for answer in answers]


def _end_of_prompt(answer: Messages, prompt: Messages) -> int:
    """How many messages of an answer repeat the prompt and what came before it; 0 for none."""
    if not answer or (_is_answer(answer[0]) and answer[0] not in prompt[:1]):
        return 0
    said, asked = ([(m["role"], text_of(m).strip()) for m in own] for own in (answer, prompt))
    for end in reversed(range(len(asked), len(said))):
        if said[end - len(asked) : end] == asked:
            return end
    if prompt and not _is_answer(prompt[-1]):
        raise DataError(
            "it begins with neither the assistant's answer nor the prompt; if it is a whole chat, "
            "leave out --prompt, and use --chat unless there are two completions"
        )
    return 0


def _is_answer(message: Message) -> bool:
    return bool(message["role"] == "assistant")
