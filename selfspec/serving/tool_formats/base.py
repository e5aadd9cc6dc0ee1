"""What a format must do, and what the formats share in doing it."""

import json
import math
import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from selfspec.errors import SelfspecError
from selfspec.sampling.grammars import json_rule
from selfspec.serving.request import Json
from selfspec.text.schemas import Schema

OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
LONGEST = 4 << 20  # Characters. Each part that is JSON may hold a copy of the whole schema.
Quote = Callable[[str], str]  # From text to a term of Lark. See `Grammars.literal`.


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


class Parameters(NamedTuple):
    schema: Schema
    enforced: bool = False  # Whether a grammar holds the arguments to it.


class ToolFormat(ABC):
    openers: tuple[str, ...]  # The ways to begin a call.
    bare = ""  # How one begins that has no opener. That counts only at the start of the content.
    # What a grammar writes after the opener, between two calls, and after the last.
    before: tuple[str, ...] = ()
    between: tuple[str, ...] = ()
    after: tuple[str, ...] = ()

    @abstractmethod
    def read(self, text: str, known: Mapping[str, Parameters]) -> tuple[list[Call], str]:
        """The calls that `text` begins with, and the rest of it. Raises ValueError if none."""

    @abstractmethod
    def rule(self, name: str, schema: Schema, strict: bool, quote: Quote) -> str:
        """One call, in Lark. Rules that only it refers to may follow, each on its own line.

        Unless it is `strict`, what cannot be enforced is passed over.
        """

    def write(self, functions: list[Json]) -> str:
        """Past calls as text. Only a format with a template that leaves them out needs this."""
        return ""

    def history(self, messages: list[Json]) -> list[Json]:
        """A conversation as this format's templates insist on having it."""
        return messages


class Rules:
    """Those of Lark that one function's call refers to. Their names begin with the `prefix`."""

    def __init__(self, function: str) -> None:
        self.prefix, self.lines = f"of_{zlib.crc32(function.encode()):x}", list[str]()
        self._function, self._length = function, 0

    def named(self, term: str, terminal: bool = False) -> str:
        name = f"{self.prefix}_part{len(self.lines)}"
        name = name.upper() if terminal else name
        self.add(f"{name}: {term}")
        return name

    def add(self, rule: str) -> None:
        self.lines.append(rule)
        self._length += len(rule)
        if self._length > LONGEST:
            raise SelfspecError(f"the parameters of {self._function} are too large for this model")


def spelled(tags: Sequence[str]) -> str:
    """A term for any of `tags` as ordinary text."""
    return f"({' | '.join(json.dumps(tag, ensure_ascii=False) for tag in tags)})"


def until(name: str, tags: Sequence[str], quote: Quote) -> str:
    """Rules for any text up to the first of `tags`.

    A model may spell out a tag that has a special token, and the reply's text is then the same.
    """
    tokens = [f"TEXT {term}" for term in map(quote, tags) if term.startswith("<")]
    cases = " | ".join([*tokens, f"{name}_spelled"])
    return f"{name}: {cases}\n{name}_spelled[lazy]: TEXT {spelled(tags)}"


def part_rule(schema: Any, root: Schema, strict: bool) -> str:
    """JSON for a `schema` whose references point into `root`."""
    whole = {"allOf": [schema]}
    if '"$ref"' in json.dumps(schema):
        text = json.dumps(whole | {"$defs": {"root": root}})
        whole = json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/root'))
    return json_rule(whole, strict)


def match(pattern: str, text: str) -> re.Match[str]:
    if found := re.match(pattern, text):
        return found
    raise ValueError("this is no call")


def closed(rest: str, tag: str) -> str:
    """What follows the closing tag, which may be missing or cut short."""
    start = rest.lstrip()
    if start.startswith(tag):
        return start.removeprefix(tag)
    return "" if tag.startswith(start) else rest


def json_prefix(text: str) -> tuple[Any, str]:
    """The value that `text` begins with, and the rest of it."""
    decoder = json.JSONDecoder(parse_float=_finite, parse_constant=_finite)
    value, end = decoder.raw_decode(text := text.lstrip())
    return value, text[end:]


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError("JSON has no such number")
    return number
