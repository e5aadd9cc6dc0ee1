"""Turns tokens into text one at a time, in constant time for each."""

import codecs
import re
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

from selfspec.text.markers import TAG

MARK = "\ufffd"  # Stands for bytes that are no character, or not yet one.
WINDOW = 4  # A character has at most four bytes, and so at most four tokens.
# A byte that a SentencePiece vocabulary falls back on.
BYTE = re.compile(r"<0x([0-9A-F]{2})>")


class Detokenizer:
    """A token's text is what it adds to that of the few tokens before it.

    Those decide whether it keeps its leading space, so a continuation needs its `prompt`.
    """

    def __init__(self, tokenizer: Any, prompt: Sequence[int] = ()) -> None:
        self.tokenizer = tokenizer
        self._window: deque[int] = deque(maxlen=WINDOW)
        # A tokenizer spoils a whole run of fallback bytes if one is invalid, so we decode those.
        self._bytes = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""  # A last MARK, which the next token may turn into a character.
        self._inherited = ""  # A MARK that is the prompt's, if it ends inside a character.
        last = islice((token for token in reversed(prompt) if not self.drops(token)), WINDOW)
        for token in reversed(list(last)):
            self.push(token)
        self._inherited = MARK if self._held or self._bytes.getstate()[0] else ""

    def name(self, token: int) -> str:
        """Empty for the ids that pad a model's vocabulary beyond its tokenizer's."""
        return self.tokenizer.convert_ids_to_tokens(token) or ""

    def drops(self, token: int) -> bool:
        """Special tokens leave no text, except for the tags of reasoning and tool calls."""
        if self._decode([token], skip_special_tokens=True):
            return False
        name = self.name(token)
        return not name or (self._decode([token]) == name and not TAG.match(name))

    def push(self, token: int) -> str:
        """The characters that `token` completes. It must not be one that is dropped."""
        if byte := BYTE.fullmatch(self.name(token)):
            text, self._held = self._held + self._bytes.decode(bytes.fromhex(byte[1])), ""
        else:
            settled = len(self._decode(self._window)) - len(self._held)
            text = self._bytes.decode(b"", final=True)
            new = self._decode([*self._window, token])[settled:]
            self._held = MARK if new.endswith(MARK) else ""
            text += new.removesuffix(MARK)
        self._window.append(token)
        return self._own(text)

    def close(self) -> str:
        """One MARK if the text ends inside a character."""
        return self._own(self._held + self._bytes.decode(b"", final=True))

    def _own(self, text: str) -> str:
        if text:
            text, self._inherited = text.removeprefix(self._inherited), ""
        return text

    def _decode(self, tokens: Iterable[int], **more: bool) -> str:
        return str(self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False, **more))
