"""A reply's text as it comes, up to the first stop string."""

from collections.abc import Sequence
from typing import Any

from selfspec.text.detokenizer import Detokenizer


class TextStream:
    """Holds back whatever may turn out to begin a stop string. With no tokenizer it is empty."""

    def __init__(self, tokenizer: Any, stops: Sequence[str], prompt: Sequence[int] = ()) -> None:
        """`prompt` is the text that this one continues; a chat reply continues none."""
        self.stops, self.stopped = stops, False
        self._source = None if tokenizer is None else Detokenizer(tokenizer, prompt)
        self._held = ""

    def push(self, token: int) -> str:
        if not self._source:
            return ""
        if not self._source.drops(token):
            return self._release(self._source.push(token), last=False)
        if self._source.name(token) not in self.stops:
            return ""
        rest, self.stopped = self.close(), True
        return rest

    def close(self) -> str:
        if self.stopped or not self._source:
            return ""
        return self._release(self._source.close(), last=True)

    def _release(self, new: str, last: bool) -> str:
        if not self.stops:
            return new
        text = self._held + new
        if found := [text.index(stop) for stop in self.stops if stop in text]:
            self.stopped = True
            return text[: min(found)]
        end = len(text) if last else settled(text, self.stops)
        self._held = text[end:]
        return text[:end]


def settled(text: str, marks: Sequence[str]) -> int:
    """How much of `text` comes before an ending that may be the start of one of `marks`."""
    places = range(max(len(text) - max(map(len, marks), default=0), 0), len(text))
    return next((i for i in places if any(x.startswith(text[i:]) for x in marks)), len(text))
