"""Parts a chat reply, as it comes, into reasoning, content and tool calls."""

import re
from typing import NamedTuple

from selfspec.serving.events import End
from selfspec.serving.tool_formats.base import Call
from selfspec.serving.tools import Tools
from selfspec.text.reasoning import WRAPPER, ReasoningFormat, ReasoningReader, before, settled

MOST_FAILURES = 64  # Each try at a call may read all the rest of the reply.


class Parts(NamedTuple):
    reasoning: str
    content: str
    calls: list[Call]


class ReplyParser:
    """The parts add up to the same, however the text is cut.

    Calls are given at the end: until then one may turn out to be malformed, and so be content.
    """

    def __init__(self, reasoning: ReasoningFormat, tools: Tools | None) -> None:
        self._reader, self._tools = ReasoningReader(reasoning), tools
        self._thought, self._answer = HeldText(tools), HeldText(tools, answer=True)
        self._unwrapper = Unwrapper() if reasoning.wraps else None
        self._answered = False

    def push(self, text: str, end: End | None) -> Parts:
        """The last text comes with its `end`."""
        last = end is not None
        thought, answer = self._reader.push(text, last)
        self._answered |= bool(answer)
        reasoning = self._thought.push(thought, last or self._answered)
        content, calls = self._answer.push(answer, last), list[Call]()
        drafted = self._answered or (end and self._tools and _cut_off(end, self._tools))
        if drafted:  # Any call in the reasoning was only a draft.
            reasoning += self._thought.take()
        if self._tools and last and self._answered:
            rest, calls = _all_calls(self._answer.take(), self._tools)
            content += rest
        elif self._tools and last and not drafted:
            rest, calls = _last_calls(self._thought.take(), self._tools)
            reasoning += rest
        if self._unwrapper and self._reader.closed:
            content = self._unwrapper.push(content, last)
        return Parts(reasoning, content, calls)


class HeldText:
    """Lets text through up to where a call may begin, and holds the rest."""

    def __init__(self, tools: Tools | None, answer: bool = False) -> None:
        self._text, self._calling = "", False
        # What begins a call at the start of the text, and anywhere.
        self._first = tools.starts if tools and answer else ()
        self._anywhere = tools.format.openers if tools and not (answer and tools.shaped) else ()

    def push(self, text: str, last: bool) -> str:
        self._text += text
        if self._calling:
            return ""
        start = self._text.lstrip()
        possible = any(x.startswith(start) or start.startswith(x) for x in self._first)
        taken, self._calling = before(self._text, self._first if possible else self._anywhere, last)
        self._text, self._first = self._text[len(taken) :], () if taken else self._first
        return taken

    def take(self) -> str:
        text, self._text = self._text, ""
        return text


class Unwrapper:
    """Takes the `WRAPPER` off a content that begins with it."""

    def __init__(self) -> None:
        self._text = ""
        self._wrapped: bool | None = None

    def push(self, text: str, last: bool) -> str:
        (opener, closer), text = WRAPPER, self._text + text
        if self._wrapped is None and (last or not opener.startswith(text)):
            self._wrapped, text = text.startswith(opener), text.removeprefix(opener)
        if self._wrapped and last:
            return text.rstrip().removesuffix(closer)
        if self._wrapped:
            end = settled(text.rstrip(), [closer])
        else:
            end = 0 if self._wrapped is None else len(text)
        self._text = text[end:]
        return text[:end]


class Found(NamedTuple):
    start: int
    end: int
    calls: list[Call]


def _cut_off(end: End, tools: Tools) -> bool:
    """Whether the model had more to say. A stop string that closes a call is its proper end."""
    if end.stop is None:
        return end.reason == "length"
    return end.stop.strip() not in tools.format.after[-1:]


def _all_calls(text: str, tools: Tools) -> tuple[str, list[Call]]:
    """The text around the calls, and the calls."""
    prose, calls, at = "", list[Call](), 0
    for found in _find_calls(text, tools):
        prose, calls, at = prose + text[at : found.start].rstrip(), calls + found.calls, found.end
    return prose + (text[at:].rstrip() if calls else text), calls


def _last_calls(text: str, tools: Tools) -> tuple[str, list[Call]]:
    """The text before the calls that end it, and those calls."""
    calls: list[Call] = []
    for found in reversed(_find_calls(text, tools)):
        if text[found.end :].strip():
            break
        text, calls = text[: found.start].rstrip(), found.calls + calls
    return text, calls if tools.several else calls[:1]


def _find_calls(text: str, tools: Tools) -> list[Found]:
    """One that is malformed, cut short or of an unknown tool is passed over."""
    starts = re.compile("|".join(map(re.escape, tools.starts)))
    found, at, failures = list[Found](), 0, 0
    while failures < MOST_FAILURES and (start := starts.search(text, at)):
        try:
            calls, rest = tools.format.read(text[start.start() :], tools.parameters)
        except (ValueError, RecursionError):
            at, failures = start.end(), failures + 1
            if not found and start[0] == tools.format.bare:  # It is an answer in JSON.
                break
            continue
        at = len(text) - len(rest)
        if all(call.name in tools.parameters for call in calls):
            found.append(Found(start.start(), at, calls))
    return found
