"""Gives messages the form that a template takes, which is found by rendering small samples.

Content is published as text or as a list of parts, and the arguments of a call as an object or as
JSON text. A template that expects one form may fail on the other, or print it as Python would.
"""

import json
from functools import cache, cached_property
from itertools import product
from typing import Any

from shardloader.errors import DataError
from shardloader.prep.encode.chat.messages import (
    Chat,
    Message,
    Messages,
    function_name,
    function_of,
    text_of,
)
from shardloader.prep.encode.chat.template import Renderer
from shardloader.prep.read.chat_fields import decoded

# The words of the samples, which no template has of its own.
QUESTION, ANSWER, ARGUMENT, OTHER = "qzquestion", "qzanswer", "qzargument", "qzother"
_NAME, _ABOUT, _CALL_ID = "qzfunction", "qzabout", "qz1234567"  # Mistral wants ids of this length
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}}
_FUNCTION = {"name": _NAME, "description": _ABOUT, "parameters": _PARAMETERS | {"required": ["x"]}}

_CallForm = tuple[bool, bool]  # whether an empty content is "" and not absent; arguments are text


class Forms:
    """What one template takes."""

    def __init__(self, renderer: Renderer, has_tools: bool) -> None:
        self.renderer = renderer
        self.tools = [{"type": "function", "function": _FUNCTION}] if has_tools else None
        self._takes_parts = cache(self._try_parts)
        self._takes_text = True
        if not self._shows(self.sample("assistant"), QUESTION, ANSWER):
            self._takes_text = False
            self._takes_text = not self._shows(self.sample("assistant"), ANSWER)

    def sample(self, role: str) -> Messages:
        """A short chat whose last message has this role."""
        question = self.message("user", QUESTION)
        if role == "tool":
            result = self.message(role, OTHER) | {"name": _NAME, "tool_call_id": _CALL_ID}
            return [question, self._call(next(iter(self._call_forms), (True, False))), result]
        if role == "assistant":
            return [question, self.message(role, ANSWER)]
        return [question] if role == "user" else [self.message(role, OTHER)]

    def message(self, role: str, text: str) -> Message:
        return {"role": role, "content": text if self._takes_text else [_part(text)]}

    def fit(self, chat: Chat) -> Messages:
        """The messages in forms that the template takes. Those that have one are not changed."""
        if chat.tools and not self._shows_tools:
            said = "".join(text_of(m) for m in chat.messages if m["role"] != "assistant")
            if not all(function_name(tool) in said for tool in chat.tools):
                raise DataError(
                    "the chat template leaves out the definitions in the field 'tools'; use a "
                    "model whose template takes tools, or remove the field with --transform"
                )
        return list(map(self._fit, chat.messages))

    def _fit(self, message: Message) -> Message:
        content = message.get("content")
        if isinstance(content, list) and not self._takes_parts(message["role"]):
            message = message | {"content": text_of(message)}
        if "tool_calls" in message:
            message = self._fit_calls(message)
        if isinstance(message.get("content"), str) and not self._takes_text:
            message = message | {"content": [_part(message["content"])]}
        return message

    def _fit_calls(self, message: Message) -> Message:
        calls = message["tool_calls"]
        if not self._call_forms:
            raise _dropped(calls[0])
        is_text = isinstance(function_of(calls[0]).get("arguments"), str)
        has_content = message.get("content") is not None
        given = self._call_forms[0][0] if text_of(message) else has_content, is_text
        needs_content, as_text = given if given in self._call_forms else self._call_forms[0]
        fitted = message | {"tool_calls": [_fit_call(call, as_text) for call in calls]}
        return fitted if text_of(message) else fitted | {"content": "" if needs_content else None}

    @cached_property
    def _call_forms(self) -> list[_CallForm]:
        """The forms of a call that the template shows properly."""
        texts = {
            form: self.renderer.attempt([*self.sample("user"), self._call(form)], self.tools)
            for form in product((True, False), (False, True))
        }
        shown = {form: text for form, text in texts.items() if ARGUMENT in text}
        proper = [text for text in shown.values() if str({"x": ARGUMENT}) not in text]
        best = (proper or [*shown.values(), ""])[0]
        return [form for form, text in shown.items() if text == best]

    def _call(self, form: _CallForm) -> Message:
        call = {"id": _CALL_ID, "function": {"name": _NAME, "arguments": {"x": ARGUMENT}}}
        message = self.message("assistant", "") if form[0] else {"role": "assistant"}
        return message | {"tool_calls": [_fit_call({"type": "function"} | call, form[1])]}

    def check_calls(self, calls: Messages, turn: str) -> None:
        """Refuse a turn that lacks a call, as when a template shows only the first."""
        for call in calls:
            if function_name(call) not in turn and self._shows_names:
                raise _dropped(call)

    @cached_property
    def _shows_names(self) -> bool:
        samples = self.sample("tool")[:-1], self.sample("assistant")
        called, answered = (self.renderer.attempt(chat, self.tools) for chat in samples)
        return called.count(_NAME) > answered.count(_NAME)

    @cached_property
    def _shows_tools(self) -> bool:
        return self._shows(self.sample("assistant"), _ABOUT)

    def _try_parts(self, role: str) -> bool:
        *before, last = self.sample(role)
        after = [] if before or role == "user" else self.sample("user")
        parted = last | {"content": [_part("qzfirst"), _part("qzsecond")]}
        text = self.renderer.attempt([*before, parted, *after], self.tools)
        between = text.partition("qzfirst")[2].rpartition("qzsecond")
        return bool(between[1]) and "type" not in between[0]

    def _shows(self, messages: Messages, *words: str) -> bool:
        text = self.renderer.attempt(messages, self.tools)
        return all(word in text for word in words)


def _dropped(call: Message) -> DataError:
    return DataError(
        f"the chat template leaves out the call of the tool {function_name(call)!r}; use a model "
        "whose template shows such calls, or drop these records with --transform"
    )


def _part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def _fit_call(call: Message, as_text: bool) -> Message:
    function = function_of(call)
    arguments = function.get("arguments")
    if not as_text:
        arguments = decoded(arguments) or {}
    elif not isinstance(arguments, str):
        arguments = json.dumps(arguments or {}, ensure_ascii=False)
    fitted = function | {"arguments": arguments}
    return call | {"function": fitted} if function is not call else fitted
