"""Where the content of each message is in the text that a chat template gives.

Templates trim, escape, move and drop contents, so these cannot be searched for. Instead a chat is
rendered a second time with marks in its contents. If that gives the same text apart from the marks,
they tell the places.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import accumulate, count

from shardloader.errors import DataError
from shardloader.prep.encode.chat.forms import Forms
from shardloader.prep.encode.chat.messages import Message, Messages, text_of

#: By the number of each message that the template shows: the start and end of its content, without
#: the white space round it. For the assistant, whose reasoning may be cut off, both can be the end.
Places = dict[int, tuple[int, int]]

_Part = Callable[[Message, str], tuple[int, int] | None]  # what to put marks round in a content
_FIRST_WORD = re.compile(r"(?:<[^<>]*>|/\w+|\W)*+(\w+)")  # that is not a tag or a command


class ContentFinder:
    def __init__(self, forms: Forms) -> None:
        self._forms = forms
        self._frame = lru_cache(1024)(self._make_frame)

    def places(self, messages: Messages, tools: Messages | None, text: str) -> Places:
        found = (
            (not tools and self._framed(messages, text))
            or self._marked(messages, tools, text, _trimmed, range(len(messages)))
            # A template may look at how a content begins or ends, or compare two messages.
            or self._marked(messages, tools, text, _first_word, map(messages.index, messages))
        )
        if not found:
            raise not_found()
        return found

    def _framed(self, messages: Messages, text: str) -> Places:
        """The places without a second rendering, if the text is only the contents in a frame."""
        frame = self._frame(tuple([message["role"] for message in messages]))
        if not frame or not text.startswith(frame[0]):
            return {}
        places, at = {}, len(frame[0])
        for number, (message, gap) in enumerate(zip(messages, frame[1:], strict=True)):
            content = text_of(message)
            words = content.strip()
            if text.startswith(content + gap, at):
                start, at = at + len(content) - len(content.lstrip()), at + len(content)
            elif text.startswith(words + gap, at):
                start, at = at, at + len(words)
            else:
                return {}
            places[number] = start, start + len(words)
            at += len(gap)
        return places if at == len(text) else {}

    def _make_frame(self, roles: tuple[str, ...]) -> list[str]:
        """The text round the contents of messages with these roles."""
        marks = [f"qz{number}qz" for number in range(len(roles))]
        messages = list(map(self._forms.message, roles, marks))
        parts = re.split(r"(qz\d+qz)", self._forms.renderer.attempt(messages, None))
        return parts[::2] if parts[1::2] == marks else []

    def _marked(
        self,
        messages: Messages,
        tools: Messages | None,
        text: str,
        part: _Part,
        keys: Iterable[int],
    ) -> Places:
        """The places by marks. Messages with one key share their marks, and take them in turn."""
        tag = next(tag for n in count() if (tag := f"qz{n}x") not in text)
        numbers, marked = defaultdict(list), []
        for number, key in enumerate(keys):
            numbers[key].append(number)
            marked.append(_mark(messages[number], f"{tag}{key}x", part))
        pieces = re.split(rf"{tag}(\d+)x", self._forms.renderer.attempt(marked, tools))
        if "".join(pieces[::2]) != text:
            return {}
        found, places = defaultdict(list), {}
        for at, key in zip(accumulate(map(len, pieces[::2])), map(int, pieces[1::2]), strict=False):
            found[key].append(at)
        for key, marks in found.items():
            each, rest = divmod(len(marks), len(numbers[key]))
            if rest:
                return {}
            for number, start, stop in zip(
                numbers[key], marks[::each], marks[each - 1 :: each], strict=True
            ):
                places[number] = _whole(text, messages[number], part, stop) or (start, stop)
        return places


def _trimmed(message: Message, content: str) -> tuple[int, int] | None:
    if message["role"] == "assistant" and not content.strip():
        return None  # a template may hide the calls that stand beside a text
    stop = len(content.rstrip())
    return stop - len(content.strip()), stop


def _first_word(message: Message, content: str) -> tuple[int, int] | None:
    if message["role"] == "system" and not content.strip():
        return None
    return match.span(1) if (match := _FIRST_WORD.match(content)) else _trimmed(message, content)


def _mark(message: Message, mark: str, part: _Part) -> Message:
    """The message with a mark after a part of its content, and unless it is an answer, before."""
    opening = "" if message["role"] == "assistant" else mark

    def marked(content: str) -> str:
        if (span := part(message, content)) is None:
            return content
        return content[: span[0]] + opening + content[span[0] : span[1]] + mark + content[span[1] :]

    if isinstance(content := message.get("content"), list):
        return message | {"content": [own | {"text": marked(own["text"])} for own in content]}
    return message if content is None else message | {"content": marked(content)}


def _whole(text: str, message: Message, part: _Part, stop: int) -> tuple[int, int] | None:
    """The place of the whole content, if the text has it unchanged round the last mark."""
    words = text_of(message).strip()
    start = stop - span[1] if (span := part(message, words)) else -1
    return (start, start + len(words)) if start >= 0 and text.startswith(words, start) else None


def not_found() -> DataError:
    return DataError(
        "the chat template rewrites it so that the assistant's tokens cannot be told from the "
        "others; remove the record, or use --prompt and --completion on fields of text"
    )
