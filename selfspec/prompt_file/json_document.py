"""The values in JSON text of any length. The standard library parses each one."""

import json
import re
import sys
from collections.abc import Iterator
from typing import IO, Any

from selfspec.errors import SelfspecError
from selfspec.prompt_file.records import LONGEST, NOT_TEXT, TOO_DEEP, TOO_LONG, UNDECODED, Record
from selfspec.prompt_file.shapes import key

CUT_SHORT = "it is cut short"
_DECODER = json.JSONDecoder()
_GAP = re.compile(r"[\s\ufeff\x1a]*")  # The last two are left where files were joined.


class _TooLong(SelfspecError):
    pass


class Document:
    """Holds little more of the text than the longest record would fill."""

    def __init__(self, text: IO[str]) -> None:
        text.seek(0)
        self._text, self._held, self._at, self._line = text, "", 0, 1

    def __iter__(self) -> Iterator[Record]:
        """Values one after another, as `jq` prints them. Most files hold just one."""
        while first := self._peek():
            if first == ",":
                self._take(",")
                continue
            try:
                yield Record(f"line {self._line}", self._value())
            except _TooLong:
                if first not in "[{":
                    raise
                yield from self._items() if first == "[" else self._prompts()

    def _items(self) -> Iterator[Record]:
        """Those of a list that is too long to parse whole."""
        line = self._line
        for number in self._members("[", "]"):
            yield Record(f"line {line}, record {number}", self._value())

    def _prompts(self) -> Iterator[Record]:
        """An object may be too long to parse whole only if it has a list of "prompts"."""
        line, found = self._line, False
        for _ in self._members("{", "}"):
            name = self._value()
            self._take(":")
            if self._peek() == "[" and key(str(name)) == "prompts":
                found = True
                yield from self._items()
            else:
                self._value()
        if not found:
            raise SelfspecError(f"line {line}: {TOO_LONG}")

    def _members(self, opening: str, closing: str) -> Iterator[int]:
        """Stops before each one, for the caller to read it, and gives its number."""
        self._take(opening)
        number = 0
        while self._peek() != closing:
            if number:
                self._take(",")
            yield (number := number + 1)
        self._take(closing)

    def _value(self) -> Any:
        self._peek()
        try:
            value, end = _DECODER.raw_decode(self._held, self._at)
        except (ValueError, RecursionError) as error:
            place = getattr(error, "pos", self._at)
            self._check_length(len(self._held) if "Unterminated" in str(error) else place)
            line = self._line_of(min(place, len(self._held.rstrip())))
            raise SelfspecError(f"line {line}: {reason(error)}") from error
        self._check_length(end)
        self._move(end)
        return value

    def _check_length(self, end: int) -> None:
        if end - self._at > LONGEST:
            raise _TooLong(f"line {self._line}: {TOO_LONG}")

    def _take(self, mark: str) -> None:
        if (found := self._peek()) != mark:
            cause = f"Expecting {mark!r}" if found else CUT_SHORT
            raise SelfspecError(f"line {self._line}: invalid JSON ({cause})")
        self._at += 1

    def _peek(self) -> str:
        """Goes to the next value or mark, and gives its first character. "" is the end."""
        while True:
            self._move(_GAP.match(self._held, self._at).end())  # type: ignore[union-attr]
            slack = LONGEST // 16
            if len(self._held) - self._at > LONGEST + slack or not (more := self._text.read(slack)):
                return self._held[self._at : self._at + 1]
            self._held, self._at = self._held[self._at :] + more, 0
            if bad := UNDECODED.search(self._held, len(self._held) - len(more)):
                raise SelfspecError(f"line {self._line_of(bad.start())}: {NOT_TEXT}")

    def _move(self, to: int) -> None:
        self._line, self._at = self._line_of(to), to

    def _line_of(self, position: int) -> int:
        return self._line + self._held.count("\n", self._at, position)


def reason(error: ValueError | RecursionError) -> str:
    """Why `json` could not parse a value."""
    if isinstance(error, RecursionError):
        return TOO_DEEP
    if not isinstance(error, json.JSONDecodeError):
        return f"a number has more than {sys.get_int_max_str_digits()} digits"
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos : error.pos + 20]
    if before.endswith(",") and after.startswith(("]", "}")):
        return f"invalid JSON (remove the comma before {after[0]})"
    cause = f"{error.msg.removesuffix(' at')} at {after!r}" if after else CUT_SHORT
    return f"invalid JSON ({cause})"
