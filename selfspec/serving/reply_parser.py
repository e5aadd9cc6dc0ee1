"""Parts a chat reply, as it comes, into reasoning, content and tool calls."""

from collections.abc import Sequence
from typing import NamedTuple

from selfspec.serving.tool_formats.base import Call
from selfspec.serving.tools import Tools
from selfspec.text.stream import settled

# Of reasoning, by its opener.
CLOSERS = {"<think>": "</think>", "[THINK]": "[/THINK]", "<|channel>thought": "<channel|>"}
# Granite 3.2's. Any model might say these, so they count only if its template does.
PHRASES = {"Here is my thought process:": "Here is my response:"}
WRAPPER = "<response>", "</response>"  # Granite 3.3 puts these around what follows its reasoning.


class Reasoning(NamedTuple):
    tags: tuple[str, str] | None = None  # If the reply is expected to begin with reasoning.
    begun: bool = False  # Whether the prompt has written the opener.
    wraps: bool = False  # Whether the content after it may come in a `WRAPPER`.

    @classmethod
    def after(cls, prompt: str, template: str) -> "Reasoning":
        """A template that is told not to think closes the reasoning in the prompt."""
        for opener, closer in (CLOSERS | PHRASES).items():
            if (opener in template or closer in template) and not prompt.rstrip().endswith(closer):
                begun = prompt.rstrip().endswith(opener)
                return cls((opener, closer), begun, WRAPPER[0] in template)
        return cls()


class Parts(NamedTuple):
    reasoning: str
    content: str
    calls: list[Call]


class ReplyParser:
    """The parts add up to the same, however the text is cut.

    Calls are given at the end: until then one may turn out to be malformed, and so be content.
    """

    def __init__(self, reasoning: Reasoning, tools: Tools | None, constrained: bool) -> None:
        self._tools, self._text = tools, ""
        self._closer = reasoning.tags[1] if reasoning.tags and reasoning.begun else None
        # Whether reasoning may yet begin. Under a grammar that has none, a tag is content.
        self._undecided = not self._closer and bool(reasoning.tags or not constrained)
        self._after_tag = bool(self._closer)  # The white space there belongs to no part.
        self._has_content = self._calling = self._has_reasoned = False
        self._closers = CLOSERS | dict([reasoning.tags] if reasoning.tags else [])
        self._unwrapper = Unwrapper() if reasoning.wraps else None

    def push(self, text: str, last: bool) -> Parts:
        parts = self._parts(text, last)
        if self._unwrapper and self._has_reasoned:
            return parts._replace(content=self._unwrapper.push(parts.content, last))
        return parts

    def _parts(self, text: str, last: bool) -> Parts:
        self._text += text
        if self._undecided and not self._decide(last):
            return Parts("", "", [])
        reasoning = self._reasoning(self._closer, last) if self._closer else ""
        content = "" if self._closer or self._calling else self._content(last)
        if self._tools and self._calling and last:
            calls, rest = _read_calls(self._text, self._tools)
            return Parts(reasoning, content + rest, calls)
        return Parts(reasoning, content, [])

    def _decide(self, last: bool) -> bool:
        start = self._text.lstrip()
        if opener := next((x for x in self._closers if start.startswith(x)), None):
            self._text, self._closer = start.removeprefix(opener), self._closers[opener]
            self._after_tag = True
        self._undecided = not (opener or last) and any(x.startswith(start) for x in self._closers)
        return not self._undecided

    def _reasoning(self, closer: str, last: bool) -> str:
        taken, found = self._take([closer], last)
        if found:
            self._text = self._text.lstrip().removeprefix(closer)
            self._closer, self._after_tag, self._has_reasoned = None, True, True
        return taken

    def _content(self, last: bool) -> str:
        form = self._tools and self._tools.format
        openers = form.openers if form else ()
        if form and form.leading:
            start = self._text.lstrip()
            possible = any(x.startswith(start) or start.startswith(x) for x in openers)
            openers = openers if possible and not self._has_content else ()
        taken, self._calling = self._take(openers, last)
        self._has_content |= bool(taken)
        return taken

    def _take(self, tags: Sequence[str], last: bool) -> tuple[str, bool]:
        """The text that is sure to come before any of `tags`, and whether one follows it."""
        text = self._text.lstrip() if self._after_tag else self._text
        found = [text.index(tag) for tag in tags if tag in text]
        if found or (tags and not last):
            taken = text[: min(found) if found else settled(text, tags)].rstrip()
        else:
            taken = text
        self._text, self._after_tag = text[len(taken) :], self._after_tag and not taken
        return taken, bool(found)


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


def _read_calls(text: str, tools: Tools) -> tuple[list[Call], str]:
    """From the first that is malformed, cut short or of an unknown tool, the text is content."""
    schemas = {name: function.parameters for name, function in tools.functions.items()}
    calls: list[Call] = []
    while text.lstrip().startswith(tools.format.openers):
        try:
            found, rest = tools.format.read(text.lstrip(), schemas)
        except (ValueError, RecursionError):
            break
        if any(call.name not in schemas for call in found):
            break
        calls, text = calls + found, rest
    return calls, text.rstrip() if calls else text
