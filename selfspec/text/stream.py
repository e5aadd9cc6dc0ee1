"""A reply's text as it comes, up to the first stop string."""

from collections.abc import Sequence
from typing import Any

from selfspec.text.detokenizer import Detokenizer
from selfspec.text.reasoning import ReasoningFormat, ReasoningReader, settled


class TextStream:
    """Holds back whatever may turn out to begin a stop string. With no tokenizer it is empty."""

    def __init__(
        self,
        tokenizer: Any,
        stops: Sequence[str],
        prompt: Sequence[int] = (),
        reasoning: ReasoningFormat | None = None,
    ) -> None:
        """`prompt` is the text that this one continues; a chat reply continues none.

        With `reasoning`, stop strings count only after it, unless one holds its closing tag.
        """
        self.stops = stops
        self.stop: str | None = None  # The one that ended the text.
        self._source = None if tokenizer is None else Detokenizer(tokenizer, prompt)
        self._held = ""
        self._reader = ReasoningReader(reasoning) if reasoning else None  # Until the answer begins.
        closers = self._reader.closers.values() if self._reader else ()
        self._waits = not any(closer in stop for closer in closers for stop in stops)

    @property
    def awaits_answer(self) -> bool:
        """Whether the answer may begin with the next token."""
        return bool(self._reader and not self._reader.within)

    @property
    def in_reasoning(self) -> bool:
        """Whether all the text so far is reasoning, with its tags and the space by them."""
        return bool(self._reader and (self._reader.within or self._reader.closed))

    @property
    def stopped(self) -> bool:
        return self.stop is not None

    def push(self, token: int) -> str:
        if not self._source:
            return ""
        if not self._source.drops(token):
            return self._release(self._source.push(token), last=False)
        if (name := self._source.name(token)) not in self.stops:
            return ""
        rest = self.close()
        self.stop = self.stop or name
        return rest

    def close(self) -> str:
        if self.stopped or not self._source:
            return ""
        return self._release(self._source.close(), last=True)

    def _release(self, new: str, last: bool) -> str:
        text, thought = self._held + new, ""
        if reader := self._reader:
            _, answer = reader.push(new, last)
            self._reader = None if answer else reader
            if self.stops and self._waits:
                if reader.undecided:
                    self._held = text
                    return ""
                thought, text = text.removesuffix(answer), answer
        if found := [stop for stop in self.stops if stop in text]:
            self.stop = min(found, key=text.index)
            return thought + text[: text.index(self.stop)]
        end = len(text) if last else settled(text, self.stops)
        self._held = text[end:]
        return thought + text[:end]
