"""Records from JSON, however they are laid out."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import IO, Any

from selfspec.errors import SelfspecError
from selfspec.prompt_file.json_document import Document, reason
from selfspec.prompt_file.records import DEEPEST, LONGEST, TOO_DEEP, Record, fault, lines
from selfspec.prompt_file.shapes import PROMPTS, fields, is_conversation

GLANCE = 20  # Lines that show how a file is laid out.
_BEGINNING = re.compile(r'(\[\s*)*\{\s*"|\[\s*"')
_OPENS_DOCUMENT = re.compile(r'^\[|^\{$|"prompts"\s*:\s*\[', re.IGNORECASE)
_NO_WORDS = re.compile(r'([][{}:,\s\deE.+-]|"(\\.|[^"\\])*+"?|true|false|null|NaN|Infinity)*+')
_HOLDS_PROMPTS = re.compile(rf'^[\[{{]+$|"(prompts|{"|".join(PROMPTS)})"\s*:', re.IGNORECASE)


def looks_like_json(text: IO[str]) -> bool:
    """Prose may begin like JSON, so broken JSON counts only if it is laid out as records."""
    top = _top(text)
    if not _BEGINNING.match("".join(top)):
        return False
    wordless = [line for line in top if _NO_WORDS.fullmatch(line)]
    prose = [line for line in top if line not in wordless and line[0] not in "[{"]
    if len(wordless) <= len(prose):
        return False
    if not prose and sum(map(_is_object, top)) > len(top) / 2:
        return True
    return any(map(_HOLDS_PROMPTS.search, wordless)) or _is_valid(islice(Document(text), GLANCE))


def json_records(text: IO[str]) -> Iterator[Record]:
    text.seek(0)
    if len(text.read(LONGEST + 1)) <= LONGEST:
        with suppress(SelfspecError):  # Reading it again below will say where the fault is.
            return _opened(list(Document(text)))
    return _opened(_by_line(text) if _one_a_line(text) else Document(text))


def _by_line(text: IO[str]) -> Iterator[Record]:
    """JSON Lines are read apart from each other, so that a broken one spoils no other."""
    for number, line in enumerate(lines(text), 1):
        if line.strip():
            yield Record(f"line {number}", _parsed(line))


def _parsed(line: str) -> Any:
    """Its value, or the error that says why it has none."""
    try:
        return fault(line) or json.loads(line.strip().rstrip(","))
    except (ValueError, RecursionError) as error:
        return SelfspecError(reason(error))


def _one_a_line(text: IO[str]) -> bool:
    """Whether the first line is a whole value, or is broken and has whole objects after it."""
    first, *others = _top(text) or [""]
    if not isinstance(_parsed(first), SelfspecError):
        return True
    return not _OPENS_DOCUMENT.search(first) and any(map(_is_object, others))


def _top(text: IO[str]) -> list[str]:
    return list(islice(filter(None, map(str.strip, lines(text))), GLANCE))


def _is_object(line: str) -> bool:
    return isinstance(_parsed(line), dict)


def _is_valid(values: Iterable[Record]) -> bool:
    try:
        list(values)
    except SelfspecError:
        return False
    return True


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
