"""Tells the reasoning that a chat reply may begin with from its answer."""

from collections.abc import Sequence
from typing import NamedTuple

# Of reasoning, by its opener.
CLOSERS = {"<think>": "</think>", "[THINK]": "[/THINK]", "<|channel>thought": "<channel|>"}
# Granite 3.2's. Any model might say these, so they count only if its template does.
PHRASES = {"Here is my thought process:": "Here is my response:"}
WRAPPER = "<response>", "</response>"  # Granite 3.3 puts these around what follows its reasoning.


class ReasoningFormat(NamedTuple):
    tags: tuple[str, str] | None = None  # If the reply is expected to begin with reasoning.
    begun: bool = False  # Whether the prompt has written the opener.
    wraps: bool = False  # Whether the content after it may come in a `WRAPPER`.
    possible: bool = True  # Under a grammar that has no reasoning, a tag is content.

    @classmethod
    def after(cls, prompt: str, template: str) -> "ReasoningFormat":
        """A template that is told not to think closes the reasoning in the prompt."""
        for opener, closer in (CLOSERS | PHRASES).items():
            if (opener in template or closer in template) and not prompt.rstrip().endswith(closer):
                begun = prompt.rstrip().endswith(opener)
                return cls((opener, closer), begun, WRAPPER[0] in template)
        return cls()


class ReasoningReader:
    """The parts add up to the same, however the text is cut. Space beside a tag is in neither."""

    def __init__(self, reasoning: ReasoningFormat) -> None:
        self.closers = CLOSERS | dict([reasoning.tags] if reasoning.tags else [])
        self._closer = reasoning.tags[1] if reasoning.tags and reasoning.begun else None
        self.undecided = reasoning.possible and not self._closer  # Whether it may yet begin.
        self.closed = False
        self._text, self._after_tag = "", bool(self._closer)

    @property
    def within(self) -> bool:
        """Whether the reasoning has begun, and not yet ended."""
        return self._closer is not None

    def push(self, text: str, last: bool) -> tuple[str, str]:
        """What is now known to be reasoning, and to be the answer."""
        self._text += text
        if self.undecided and not self._decide(last):
            return "", ""
        reasoning = ""
        if self._closer:
            reasoning, found = self._take([self._closer], last)
            if not found:
                return reasoning, ""
            self._text = self._text.lstrip().removeprefix(self._closer)
            self._closer, self._after_tag, self.closed = None, True, True
        return reasoning, self._take([], last)[0]

    def _decide(self, last: bool) -> bool:
        start = self._text.lstrip()
        if opener := next((x for x in self.closers if start.startswith(x)), None):
            self._text, self._closer = start.removeprefix(opener), self.closers[opener]
            self._after_tag = True
        self.undecided = not (opener or last) and any(x.startswith(start) for x in self.closers)
        return not self.undecided

    def _take(self, tags: Sequence[str], last: bool) -> tuple[str, bool]:
        text = self._text.lstrip() if self._after_tag else self._text
        taken, found = before(text, tags, last)
        self._text, self._after_tag = text[len(taken) :], self._after_tag and not taken
        return taken, found


def before(text: str, tags: Sequence[str], last: bool) -> tuple[str, bool]:
    """What is sure to come before any of `tags` and the space by it, and whether one follows."""
    if found := [text.index(tag) for tag in tags if tag in text]:
        return text[: min(found)].rstrip(), True
    return text[: settled(text, tags)].rstrip() if tags and not last else text, False


def settled(text: str, marks: Sequence[str]) -> int:
    """How much of `text` comes before an ending that may be the start of one of `marks`."""
    places = range(max(len(text) - max(map(len, marks), default=0), 0), len(text))
    return next((i for i in places if any(x.startswith(text[i:]) for x in marks)), len(text))
