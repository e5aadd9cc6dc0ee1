"""Turns tokens into text as they come, and finds stop strings."""

from collections.abc import Sequence
from typing import Any

INCOMPLETE = "\ufffd"  # What a tokenizer gives for part of a character.


class TextStream:
    """Holds back half-written characters, and whatever may turn out to begin a stop string."""

    def __init__(self, tokenizer: Any, stops: Sequence[str]) -> None:
        self.tokenizer, self.stops = tokenizer, stops
        self.stopped = False
        special = tokenizer.added_tokens_decoder if stops else {}  # These leave no text.
        self._stop_ids = {id for id, x in special.items() if x.special and x.content in stops}
        self._window: list[int] = []  # A token's text can depend on the tokens just before it.
        self._settled = 0  # Tokens of the window that are there only for that reason.
        self._taken = 0  # Characters of the window's text that have moved on to `_held`.
        self._held = ""

    def push(self, token: int) -> str:
        if token in self._stop_ids:
            rest, self.stopped = self.close(), True
            return rest
        self._window.append(token)
        text = self._decode()
        new = text.rstrip(INCOMPLETE)[self._taken :]
        self._taken += len(new)
        if new and self._taken == len(text):
            del self._window[: self._settled]
            self._settled, self._taken = len(self._window), len(self._decode())
        return self._release(new, last=False)

    def close(self) -> str:
        return "" if self.stopped else self._release(self._decode()[self._taken :], last=True)

    def _decode(self) -> str:
        if self.tokenizer is None:
            return ""
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return str(self.tokenizer.decode(self._window, **options))

    def _release(self, new: str, last: bool) -> str:
        text = self._held + new
        if found := [text.index(stop) for stop in self.stops if stop in text]:
            self.stopped = True
            return text[: min(found)]
        end = len(text)
        if not last:
            open_ends = (i for i in range(end) if any(s.startswith(text[i:]) for s in self.stops))
            end = next(open_ends, end)
        self._held = text[end:]
        return text[:end]
