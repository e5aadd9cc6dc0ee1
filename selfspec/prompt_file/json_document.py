"""The values in JSON text of any length. The standard library parses each one."""

import json
import re
import sys
from collections.abc import Iterator
from typing import IO, Any

from selfspec.errors import SelfspecError
from selfspec.prompt_file.records import LONGEST, NOT_TEXT, TOO_DEEP, TOO_LONG, UNDECODED, Record
from selfspec.prompt_file.shapes import key

_DECODER = json.JSONDecoder()
_GAP = re.compile(r"[\s,\ufeff\x1a]*")  # The last two are left where files were joined.


class BrokenJson(SelfspecError):
    def __init__(self, line: int, reason: str) -> None:
        super().__init__(f"line {line}: {reason}")
        self.reason = reason


class Document:
    """Holds little more of the text than the longest record would fill."""

    def __init__(self, text: IO[str], line: int = 1) -> None:
        text.seek(0)
        self._text, self._held, self._at, self._line = text, "", 0, line

    def __iter__(self) -> Iterator[Record]:
        """Values one after another, as `jq` prints them. Most files hold just one."""
        while first := self._peek():
            try:
                yield Record(f"line {self._line}", self._value())
            except BrokenJson as error:
                if error.reason != TOO_LONG or first not in "[{":
                    raise
                yield from self._items() if first == "[" else self._prompts()

    def _items(self) -> Iterator[Record]:
        """Those of a list that is too long to parse whole."""
        self._take("[")
        line, number = self._line, 1
        while self._peek() != "]":
            yield Record(f"line {line}, record {number}", self._value())
            number += 1
        self._take("]")

    def _prompts(self) -> Iterator[Record]:
        """An object may be too long to parse whole only if it has a list of "prompts"."""
        self._take("{")
        line, found = self._line, False
        while self._peek() != "}":
            name = self._value()
            self._take(":")
            if self._peek() == "[" and key(str(name)) == "prompts":
                found = True
                yield from self._items()
            else:
                self._value()
        self._take("}")
        if not found:
            raise BrokenJson(line, TOO_LONG)

    def _value(self) -> Any:
        try:
            value, end = _DECODER.raw_decode(self._held, self._at)
        except json.JSONDecodeError as error:
            reached = len(self._held) if error.msg.startswith("Unterminated") else error.pos
            self._check_length(reached)
            line = self._line_of(min(error.pos, len(self._held.rstrip())))
            raise BrokenJson(line, f"invalid JSON ({_reason(error)})") from error
        except RecursionError as error:
            raise BrokenJson(self._line, TOO_DEEP) from error
        except ValueError as error:
            digits = sys.get_int_max_str_digits()
            raise BrokenJson(self._line, f"a number has more than {digits} digits") from error
        self._check_length(end)
        self._move(end)
        return value

    def _check_length(self, end: int) -> None:
        if end - self._at > LONGEST:
            raise BrokenJson(self._line, TOO_LONG)

    def _take(self, mark: str) -> None:
        if self._peek() != mark:
            raise BrokenJson(self._line, f"invalid JSON (Expecting {mark!r})")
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
                raise BrokenJson(self._line_of(bad.start()), NOT_TEXT)

    def _move(self, to: int) -> None:
        self._line, self._at = self._line_of(to), to

    def _line_of(self, position: int) -> int:
        return self._line + self._held.count("\n", self._at, position)


def _reason(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos : error.pos + 20]
    if before.endswith(",") and after.startswith(("]", "}")):
        return f"remove the comma before {after[0]}"
    return f"{error.msg.removesuffix(' at')} at {after!r}" if after else "it is cut short"
