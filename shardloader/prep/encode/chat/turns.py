"""Where the assistant's turns are in the text that a chat template gives.

Templates trim and rewrite what the assistant said, so its words cannot be searched for. Instead a
chat is rendered a second time, as an outline with a placeholder for each of the assistant's
messages. The text between the placeholders is everyone else's. It is the same in both renderings,
and the turns are what lies between those parts.
"""

import re
from functools import lru_cache
from itertools import count
from os.path import commonprefix
from typing import NamedTuple

from shardloader.errors import DataError
from shardloader.prep.encode.chat.template import Messages, Renderer

_QUESTION, _ANSWER = "\ufdd0", "\ufdd1"  # Unicode sets these aside for a program's own use
_NUMBERED = 0x10000  # from here on, a character for each message of a chat
_SPACE = re.compile(r"\s*")
Spans = list[tuple[int, int]]


class _Gap(NamedTuple):
    """The text between the contents of two messages."""

    text: str
    end: int  # how much of it would end an assistant's turn before it
    lead: int  # how much of it would start one after it


class TurnFinder:
    """Learns from a chat of two messages how the template opens and ends a turn."""

    def __init__(self, renderer: Renderer, added_tokens: list[str]) -> None:
        self._renderer = renderer
        self._frame = lru_cache(1024)(self._make_frame)
        question = [{"role": "user", "content": _QUESTION}]
        (prompted,) = renderer.render([question], prompt=True)
        asked, answered = renderer.render(
            [question, [*question, {"role": "assistant", "content": _ANSWER}]]
        )
        before, found, after = answered.partition(_ANSWER)
        if not found:
            raise DataError("it leaves out the assistant's messages")
        # What the model must write itself before its words, such as an empty <think> block.
        has_prompt = prompted != asked and before.startswith(prompted)
        self._lead = before[len(prompted) :] if has_prompt else ""
        # What stands there only in a turn without reasoning.
        thought = {"role": "assistant", "content": _ANSWER, "reasoning_content": "Hmm"}
        (reasoned,) = renderer.render([[*question, thought]])
        self._unreasoned = before[len(commonprefix([before, reasoned])) :]  # noqa: RUF071
        # Some templates end the last answer with one token, and all other turns with another.
        closings = [after, asked.partition(_QUESTION)[2]]
        ends = {end for closing in closings for end in _possible_ends(closing, added_tokens)}
        self._ends = sorted(ends, key=len, reverse=True)

    def spans(self, messages: Messages, text: str) -> Spans:
        """The characters of each of the assistant's turns in `text`, end token included."""
        wrapped = self._wrapped(messages, text)
        return wrapped or self._match(messages, text, self._outline(messages, text))

    def _outline(self, messages: Messages, text: str) -> list[str]:
        """The text before, between and after the assistant's words, reasoning and tool calls."""
        mark = next(mark for mark in map(chr, count(ord(_ANSWER))) if mark not in text)
        outline = [
            {"role": "assistant", "name": message.get("name"), "content": mark}
            if message["role"] == "assistant"
            else message
            for message in messages
        ]
        (outlined,) = self._renderer.render([outline])
        # A template may put a tool's result inside the turn that called it.
        for result in (m.get("content") or "" for m in messages if m["role"] == "tool"):
            if result in text and result not in outlined:
                raise _not_found()
        return outlined.split(mark)

    def _wrapped(self, messages: Messages, text: str) -> Spans:
        """The spans without a second rendering. Empty unless the template kept each content."""
        frame = self._frame(tuple([message["role"] for message in messages]))
        if len(frame) != len(messages) + 1:
            return []
        parts, spans, at = [frame[0].text], [], len(frame[0].text)
        for message, before, after in zip(messages, frame, frame[1:], strict=False):
            content = message.get("content") or ""
            if message["role"] == "assistant":
                spans.append((at - before.lead, at + len(content) + after.end))
            parts += content, after.text
            at += len(content) + len(after.text)
        return spans if "".join(parts) == text else []

    def _make_frame(self, roles: tuple[str, ...]) -> list[_Gap]:
        """The text round the contents of messages with these roles."""
        messages = [{"role": role, "content": chr(_NUMBERED + n)} for n, role in enumerate(roles)]
        try:
            (text,) = self._renderer.render([messages])
        except DataError:  # as for a tool's result with no call before it
            return []
        marks = f"[{chr(_NUMBERED)}-{chr(_NUMBERED + len(roles))}]"
        if re.findall(marks, text) != [message["content"] for message in messages]:
            return []
        return [
            _Gap(part, len(self._end_of(part)), len(self._lead) * part.endswith(self._lead))
            for part in re.split(marks, text)
        ]

    def _end_of(self, gap: str) -> str:
        """The end-of-turn text with which `gap` starts, or "" if there is none."""
        return next((end for end in self._ends if gap.startswith(end)), "")

    def _match(self, messages: Messages, text: str, outline: list[str]) -> Spans:
        first, *gaps = outline
        if not gaps:
            raise DataError("the chat template leaves out all the assistant's messages; mend it")
        said = [m.get("content") or "" for m in messages if m["role"] == "assistant"]
        # A template that shortens a chat leaves out the earliest turns.
        said = ([""] * len(gaps) + said)[-len(gaps) :]
        at, start = self._find(text, first, 0)
        if at:
            raise _not_found()
        spans = []
        for number, (gap, words) in enumerate(zip(gaps, said, strict=True), 1):
            end = self._end_of(gap)
            others = gap[len(end) :]
            if number < len(gaps):
                # The answer may itself quote the text that follows it.
                past = _past(text, _past(text, start, words), end)
                stop, following = self._find(text, others, past)
            elif text.endswith(others, start):
                stop, following = len(text) - len(others), len(text)
            else:
                raise _not_found()
            spans.append((start, stop))
            start = following
        return spans

    def _find(self, text: str, others: str, position: int) -> tuple[int, int]:
        """Search for `others`, the text before a turn. Returns its start, and the turn's."""
        whole = others.removesuffix(self._lead)
        least = min(whole, others.removesuffix(self._unreasoned), key=len)
        # The space after a header may be missing, as before a tool call.
        forms = [whole, whole.rstrip(), least, least.rstrip()]
        if (at := text.find(forms[-1], position)) < 0:
            raise _not_found()
        return at, at + len(next(form for form in forms if text.startswith(form, at)))


def _possible_ends(closing: str, tokens: list[str]) -> list[str]:
    """The prefixes of `closing`, the text after a last message, that could end a turn.

    One reaches to the first added token, and the other to the first space.
    """
    found = [(closing.find(token), -len(token)) for token in tokens if token in closing]
    at, minus_length = min(found, default=(0, 0))
    stop = at - minus_length
    word = re.match(r"\s*\S+", closing[:stop] or closing)
    return [closing[:stop], word[0] if word else ""]


def _past(text: str, position: int, words: str) -> int:
    """The position after these words, if they come next."""
    words, space = words.strip(), _SPACE.match(text, position)
    is_next = words and space and text.startswith(words, space.end())
    return space.end() + len(words) if space and is_next else position


def _not_found() -> DataError:
    return DataError(
        "the chat template changes the other turns with what the assistant says, so its tokens "
        "cannot be told apart; remove the record, or use --prompt and --completion"
    )
