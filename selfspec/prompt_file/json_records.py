"""Records from JSON. `json` reads a file that is small, or a line at a time; ijson any other."""

import json
import re
import sys
from collections.abc import Iterable, Iterator
from decimal import Decimal
from itertools import islice
from typing import IO, Any

import ijson

from selfspec.errors import SelfspecError
from selfspec.prompt_file.records import DEEPEST, LONGEST, TOO_DEEP, TOO_LONG, Record, fault, lines
from selfspec.prompt_file.shapes import fields, is_conversation

GLANCE = 20  # Lines that show how a file is laid out.
NOT_STRICT = "invalid, or not strict, as a document this large must be; save it as JSON Lines"
_BETWEEN = re.compile(r"[\s,\ufeff\x1a]*")
_WRAPPED = re.compile(r'"(prompts)"\s*:\s*\[', re.IGNORECASE)
_NO_WORDS = re.compile(r'([][{}:,\s\deE.+-]|"(\\.|[^"\\])*+"?|true|false|null|NaN|Infinity)*+')
# A number that Python refuses to read would crash ijson.
_HUGE_NUMBER = re.compile(r"[\s:,[-](\d{4301}|\d[\d.]*+[eE][+-]?\d{18})", re.ASCII)


def looks_like_json(text: IO[str]) -> bool:
    """A line of prose may quote some JSON, so more lines must be JSON alone than begin in words."""
    top = _top(text)
    if not re.match(r'(\[\s*)*\{\s*"|\[\s*"', "".join(top)):
        return False
    others = [line for line in top if not _NO_WORDS.fullmatch(line)]
    return len(top) - len(others) > sum(line[0] not in "[{" for line in others)


def json_records(text: IO[str]) -> Iterator[Record]:
    """JSON Lines are read apart from each other, so that a broken one spoils no other."""
    text.seek(0)
    head = text.read(LONGEST + 1)
    whole = _values(head) if len(head) <= LONGEST else None
    if whole is not None and not _is_broken(whole):
        return _opened(whole)
    if _one_a_line(text):
        return _opened(x for n, line in enumerate(lines(text), 1) for x in _values(line, n))
    if whole:
        raise SelfspecError(f"{whole[0].place}: {whole[0].value}")
    return _opened(_Stream(text).records(head))


def _top(text: IO[str]) -> list[str]:
    return list(islice(filter(None, map(str.strip, lines(text))), GLANCE))


def _one_a_line(text: IO[str]) -> bool:
    """Whether the first line is a whole value, or is broken and has whole objects after it."""
    first, *others = _top(text) or [""]
    if not _is_broken(_values(first)):
        return True
    opens = first.startswith("[") or first == "{" or _WRAPPED.search(first)
    return not opens and any(x[0] == "{" and not _is_broken(_values(x)) for x in others)


def _values(text: str, line: int = 1) -> list[Record]:
    """One after another, as `jq` prints them. If any is broken, there is only its error."""
    for number, part in enumerate(text.split("\n"), line):
        if problem := fault(part):
            return [Record(f"line {number}", problem)]
    found, decoder, start, end = list[Record](), json.JSONDecoder(), 0, 0
    while (at := _BETWEEN.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, start = line + text.count("\n", start, at), at
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            line += text.rstrip().count("\n", start, getattr(error, "pos", start))
            return [Record(f"line {line}", SelfspecError(_reason(error)))]
        found.append(Record(f"line {line}", value))
    return found


def _is_broken(values: list[Record]) -> bool:
    return any(isinstance(x.value, SelfspecError) for x in values)


class _Stream:
    """A document too large to hold. ijson reads it through this, which keeps it to the limits."""

    def __init__(self, text: IO[str]) -> None:
        self.text, self.unused, self.recent = text, 0, ""

    def records(self, head: str) -> Iterator[Record]:
        wrapped, number = _WRAPPED.search(head), 1
        path = "item" if head.lstrip()[:1] == "[" else f"{wrapped[1]}.item" if wrapped else ""
        self.text.seek(0)
        try:
            for value in ijson.items(ijson.parse(self._events()), path):
                yield Record(f"record {number}", value)
                self.unused, number = 0, number + 1
        except SelfspecError as error:
            raise SelfspecError(f"record {number}: {error}") from error
        except (ijson.JSONError, UnicodeError) as error:
            cause = "cut short" if "premature EOF" in str(error) else NOT_STRICT
            raise SelfspecError(f"record {number}: the JSON is {cause}") from error

    def read(self, size: int) -> bytes:
        piece = self.text.read(size)
        self.unused += len(piece)
        if error := SelfspecError(TOO_LONG) if self.unused > LONGEST + size else fault(piece):
            raise error
        self.recent = self.recent[-4400:] + piece  # A number may span pieces.
        if _HUGE_NUMBER.search(self.recent):
            raise SelfspecError("a number has more digits than can be read")
        return piece.encode()

    def _events(self) -> Iterator[tuple[str, Any]]:
        """ijson's own `use_float` would refuse whole numbers of over 63 bits."""
        depth = 0
        for event, value in ijson.basic_parse(self, multiple_values=True, buf_size=LONGEST // 32):
            depth += event.startswith("start_") - event.startswith("end_")
            if depth > DEEPEST:
                raise SelfspecError(TOO_DEEP)
            yield event, float(value) if isinstance(value, Decimal) else value


def _opened(records: Iterable[Record], levels: int = DEEPEST) -> Iterator[Record]:
    """The prompts in a list, or under "prompts"; or else the record itself."""
    for place, value in records:
        if isinstance(value, dict) and isinstance(prompts := fields(value).get("prompts"), list):
            value = prompts
        if levels and isinstance(value, list) and not is_conversation(value):
            items = (Record(f"{place}, record {n}", item) for n, item in enumerate(value, 1))
            yield from _opened(items, levels - 1)
        else:
            yield Record(place, SelfspecError(TOO_DEEP) if _nests(value, levels) else value)


def _nests(value: Any, levels: int) -> bool:
    if not isinstance(value, list | dict):
        return False
    inner = value.values() if isinstance(value, dict) else value
    return not levels or any(_nests(item, levels - 1) for item in inner)


def _reason(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return TOO_DEEP
    if isinstance(error, json.JSONDecodeError):
        before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :][:20]
        if before.endswith(",") and after.startswith(("]", "}")):
            return f"invalid JSON (remove the comma before {after[0]})"
        return f"invalid JSON ({error.msg.removesuffix(' at')} at {after!r})"
    return f"a number has more than {sys.get_int_max_str_digits()} digits"
