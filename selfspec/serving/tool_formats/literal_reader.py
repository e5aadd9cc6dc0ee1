"""Reads values as JSON, Python or Gemma 4 writes them. Nothing is ever evaluated.

Python's own parser would refuse a function named `get-time`, and an argument named `from`.
"""

import codecs
import re
from collections.abc import Callable
from typing import Any, TypeVar

from selfspec.serving.tool_formats.base import json_prefix

Item = TypeVar("Item")
WORDS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
MARKED = r'<\|"\|>(.*?)<\|"\|>'
# Some templates escape nothing, so a quote ends a text only where the text could end.
QUOTED = r"""('{3}|"{3}|["'])((?:\\.|[^\\])*?)\1(?=\s*[,:=)\]}])"""
ESCAPE = re.compile(r"""\\([\\'"/abfnrtv]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})""")
BARE_KEY = r"[\w$@.-]+( [\w$@.-]+)*"


class LiteralReader:
    """It raises ValueError at anything else."""

    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0

    @property
    def rest(self) -> str:
        return self._text[self._at :]

    def need(self, pattern: str) -> re.Match[str]:
        if found := self._take(pattern):
            return found
        raise ValueError("this is no call")

    def items(self, read: Callable[[], Item], closer: str) -> list[Item]:
        """Those up to the closing bracket, with commas between them."""
        found, end = [], re.escape(closer)
        while not self._take(end):
            found.append(read())
            self.need(f",|(?={end})")
        return found

    def members(self, sign: str, closer: str) -> dict[str, Any]:
        def member() -> tuple[str, Any]:
            if (key := self._string()) is None:
                key = self.need(f"({BARE_KEY})")[1]
            self.need(sign)
            return key, self.value()

        return dict(self.items(member, closer))

    def value(self) -> Any:
        if (text := self._string()) is not None:
            return text
        if self._take(r"\{"):
            return self.members(":", "}")
        if bracket := self._take(r"([\[(])"):
            return self.items(self.value, "]" if bracket[1] == "[" else ")")
        word = self.need(r"([\w.+-]+)")[1]
        value, rest = (WORDS[word], "") if word in WORDS else json_prefix(word)
        if rest:
            raise ValueError("this is no number")
        return value

    def _string(self) -> str | None:
        if found := self._take(MARKED):
            return found[1]
        if found := self._take(QUOTED):
            text = ESCAPE.sub(_unescaped, found[2])
            return text.encode("utf-16", "surrogatepass").decode("utf-16")  # JSON writes pairs.
        return None

    def _take(self, pattern: str) -> re.Match[str] | None:
        if found := re.compile(rf"\s*(?:{pattern})", re.DOTALL).match(self._text, self._at):
            self._at = found.end()
        return found


def _unescaped(found: re.Match[str]) -> str:
    return "/" if found[1] == "/" else codecs.decode(found[0], "unicode_escape")
