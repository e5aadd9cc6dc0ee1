"""What the readers of every format share: records, lines and limits."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple

from selfspec.errors import SelfspecError

LONGEST = 2**24  # Characters in a record.
DEEPEST = 100  # Levels of nesting.
TOO_LONG = f"a record is longer than the limit of {LONGEST:,} characters"
TOO_DEEP = f"the JSON is nested deeper than the limit of {DEEPEST} levels"
NOT_TEXT = "not UTF-8 or UTF-16 text; save it as UTF-8 (in Excel, as CSV UTF-8)"
UNDECODED = re.compile("[\0\udc80-\udcff]")


class Record(NamedTuple):
    place: str  # Such as "line 3".
    value: Any  # Text, a list or a dict; or a SelfspecError, if it could not be read.


def as_text(file: IO[bytes]) -> io.TextIOWrapper:
    """Bytes that are not text are kept as surrogates, so that they spoil one record only."""
    encoding = json.detect_encoding(file.read(4))
    file.seek(0)
    return io.TextIOWrapper(file, encoding, errors="surrogateescape")


def read_text(file: IO[bytes], name: str) -> str:
    """A whole stream as one prompt."""
    try:
        text = as_text(io.BytesIO(file.read(4 * LONGEST + 8))).read()
    except UnicodeError as error:
        raise SelfspecError(f"{name}: {NOT_TEXT}") from error
    if problem := fault(text):
        raise SelfspecError(f"{name}: {problem}")
    return text


def lines(text: IO[str]) -> Iterator[str]:
    """From the start. One that is too long is cut short, a little past the limit."""
    text.seek(0)
    while line := text.readline(LONGEST + 2):
        yield line.lstrip("\ufeff").removesuffix("\x1a")  # Files joined by cat, or by DOS's copy.
        while line and not line.endswith("\n"):
            line = text.readline(LONGEST)


def fault(text: str) -> SelfspecError | None:
    """Why this cannot be a record, in any format."""
    if UNDECODED.search(text):
        return SelfspecError(NOT_TEXT)
    return SelfspecError(TOO_LONG) if len(text.removesuffix("\n")) > LONGEST else None


def text_records(source: Iterable[str], first: int = 1) -> Iterator[Record]:
    for number, line in enumerate(source, first):
        if value := fault(line) or line.strip():
            yield Record(f"line {number}", value)
