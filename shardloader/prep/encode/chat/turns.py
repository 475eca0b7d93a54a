"""Where the assistant's turns are in the text that a chat template gives.

A turn is what the model would generate. It starts where the text stops following the template's
generation prompt, and it ends with the token on which generation stops.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import cache, cached_property
from typing import NamedTuple

from shardloader.errors import DataError
from shardloader.prep.encode.chat.contents import ContentFinder, Places, not_found
from shardloader.prep.encode.chat.forms import ANSWER, ARGUMENT, OTHER, QUESTION, Forms
from shardloader.prep.encode.chat.messages import Messages, text_of

Spans = list[tuple[int, int]]


class Turn(NamedTuple):
    message: int
    start: int
    stop: int


class TurnFinder:
    """Learns from a few short chats how the template opens and ends a turn."""

    def __init__(self, forms: Forms, added_tokens: re.Pattern[str], stops: list[str]) -> None:
        self._forms, self._added, self._stops = forms, added_tokens, any_of(stops)
        self._contents = ContentFinder(forms)
        self._lead = cache(self._learn_lead)
        chat = forms.sample("assistant")
        if ANSWER not in (answered := forms.renderer.render(chat, forms.tools)):
            raise DataError("it leaves out the assistant's messages")
        # What follows the last answer, and what follows an earlier one up to the next question.
        self._last = answered.rpartition(ANSWER)[2]
        self._earlier = self._between([*chat, forms.message("user", OTHER)], ANSWER, OTHER)
        self._answer_ends = [*stops, *self._other_ends()]
        self._ends = any_of(self._answer_ends)

    def turns(self, messages: Messages, tools: Messages | None, text: str) -> list[Turn]:
        """The characters of each of the assistant's turns in `text`, end token included."""
        places = self._contents.places(messages, tools, text)
        turns = list(self._find(messages, text, places))
        if not turns:
            raise DataError("the chat template leaves out all the assistant's messages; mend it")
        return turns

    def missing_stop(self, messages: Messages) -> str:
        """The token to end a last answer with, for a model that stops on the next role's marker."""
        if messages[-1]["role"] != "assistant" or self._ends.search(self._last):
            return ""
        gap = self._after_call if "tool_calls" in messages[-1] else self._earlier
        return found[0] if (found := self._stops.search(gap)) else ""

    def _find(self, messages: Messages, text: str, places: Places) -> Iterator[Turn]:
        others = sorted(places[n][0] for n in places if messages[n]["role"] != "assistant")
        limits = [*others, len(text)]
        at, role = 0, ""  # the end and the role of the message before
        joined, weight = 0, 1  # the start and the weight of the latest answers that come in a row
        for number, message in enumerate(messages):
            place, calls = places.get(number), message.get("tool_calls", [])
            if not (place or calls) and text_of(message).strip():  # the template leaves it out
                continue
            if message["role"] != "assistant":
                if not (place and place[1] < at and role == "assistant"):  # or it was moved up
                    at, role = place[1] if place else at, message["role"]
                continue
            limit = limits[bisect_right(others, at)]
            if place and not calls and not at <= place[1] <= limit:  # the one before was moved
                at, role, limit = 0, "", limits[bisect_left(others, place[1])]
            following = messages[number + 1]["role"] if number + 1 < len(messages) else None
            if following == "assistant" and number + 1 in places:
                limit = min(limit, places[number + 1][0])
            # Some templates put the words of a message after the results of its calls.
            late, words = (place, None) if place and place[1] > limit else (None, place)
            if (start := self._start(text, role, at, words[1] if words else limit)) is None:
                if not words or words[0] == words[1]:
                    raise not_found()
                start = words[0]
            said = max(start, words[1] if words else 0)
            ends = (self._call_ends if calls else self._ends).finditer(text, said, limit)
            stops = [end.end() for end in ends] or [limit if calls and not following else said]
            # A turn with calls may have several parts, each with an end token.
            at = stops[-1 if not following or (calls and following != "assistant") else 0]
            # A template may join the messages that come in a row, and end only the last of them.
            if role != "assistant" or message.get("weight", 1) != weight:
                joined, weight = start, message.get("weight", 1)
            self._forms.check_calls(calls, text[joined:at])
            yield Turn(number, start, at)
            role = "assistant"
            if late:
                at = end.end() if (end := self._ends.match(text, late[1])) else late[1]
                yield Turn(number, late[0], at)

    def _start(self, text: str, role: str, at: int, limit: int) -> int | None:
        """Where the text stops following the generation prompt, after a message of this role."""
        lead = self._lead(role) if role in ("user", "assistant", "tool") else None
        if lead is not None and (role == "assistant" or not lead):  # it can only come next
            after_space = at + len(text[at:limit]) - len(text[at:limit].lstrip())
            return _followed(text, lead, after_space, limit)
        if lead and (found := text.find(lead[0], at, limit)) >= 0:
            return _followed(text, lead, found, limit)
        # After a system message, or at the start of a chat, only the header shows the turn.
        header = self._lead("assistant") or self._lead("user") or []
        for count in range(len(header), 0, -1):
            part = "".join(header[:count])
            if (found := (text.find if role else text.rfind)(part, at, limit)) >= 0:
                return found + len(part)
        return None

    def _learn_lead(self, role: str) -> list[str] | None:
        """The tokens and words between a message of this role and the answer to it."""
        chat = self._forms.sample(role)
        word = {"user": QUESTION, "assistant": ANSWER}.get(role, OTHER)
        plain, prompted = self._between(chat, word), self._between(chat, word, prompt=True)
        answered = self._between([*chat, self._forms.message("assistant", "qzz")], word, "qzz")
        if not (prompted or answered):
            return None
        # Some templates have no generation prompt. A space belongs to the word after it.
        lead = answered.rstrip(" ") if answered and plain == prompted else prompted
        if role == "assistant" and (end := self._ends.search(lead)):
            lead = lead[end.end() :]
        if role == "tool" and (token := self._added.search(lead)):  # the call's id may come first
            lead = lead[token.start() :]
        return re.findall(rf"{self._added.pattern}|<[^<>\s]*>|\w+|(?s:.)", lead.lstrip())

    def _other_ends(self) -> Iterator[str]:
        """What ends an answer where no stop token does, as without a generation config."""
        last, earlier = self._last.strip(), self._earlier.strip()
        for closing in (last, earlier):
            if last and not self._stops.search(closing):
                first = self._added.search(closing) or re.search(r"\S+", closing)
                yield last if earlier.startswith(last) or not first else first[0]

    @cached_property
    def _after_call(self) -> str:
        return self._between(self._forms.sample("tool"), ARGUMENT, OTHER)

    @cached_property
    def _call_ends(self) -> re.Pattern[str]:
        """The ends of an answer, and the last token of a call if that has none of them."""
        if self._ends.search(self._after_call):
            return self._ends
        last = self._between(self._forms.sample("tool")[:-1], ARGUMENT)
        return any_of([*self._answer_ends, *(self._added.findall(last) or last.split())[-1:]])

    def _between(self, chat: Messages, first: str, second: str = "", prompt: bool = False) -> str:
        """A sample's text after one word, up to another or to its end. Empty if it lacks them."""
        text = self._forms.renderer.attempt(chat, self._forms.tools, prompt)
        match = re.match(f"(?s).*{first}(.*?){second}" if second else f"(?s).*{first}(.*)", text)
        return match[1] if match else ""


def _followed(text: str, pieces: list[str], at: int, limit: int) -> int:
    """The place after as many of these pieces as come next in the text."""
    for piece in pieces:
        if not text.startswith(piece, at, limit):
            break
        at += len(piece)
    return at


def any_of(texts: list[str]) -> re.Pattern[str]:
    """A pattern for these texts that prefers the longest. Without any, it never matches."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
