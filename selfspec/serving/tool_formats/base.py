"""What a format must do, and what the formats share in doing it."""

import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from selfspec.serving.request import Json

Schema = Mapping[str, Any]
DEFINITIONS = "$defs", "definitions"
NOTES = {"title", "description", "default", "examples", "$schema", "$comment", *DEFINITIONS}
OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
Quote = Callable[[str], str]  # From text to a term of Lark. See `Grammars.literal`.


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


class ToolFormat(ABC):
    openers: tuple[str, ...]  # A grammar writes the first.
    leading = False  # Whether an opener counts only at the start of the content.
    # What a grammar writes after the opener, between two calls, and after the last.
    before: tuple[str, ...] = ()
    between: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    rules = ""  # In Lark: any that all calls share.

    @abstractmethod
    def read(self, text: str, schemas: Mapping[str, Schema]) -> tuple[list[Call], str]:
        """The calls that `text` begins with, and the rest of it. Raises ValueError if none."""

    @abstractmethod
    def rule(self, name: str, schema: Schema, strict: bool, quote: Quote) -> str:
        """One call, in Lark. Rules that only it refers to may follow, each on its own line.

        Unless it is `strict`, what cannot be enforced is passed over.
        """

    def any_arguments(self, schema: Schema) -> Schema:
        """The schema that `rule` gets for a function whose own is not to be enforced."""
        return {"type": "object"}

    def write(self, functions: list[Json]) -> str:
        """Past calls, for a template that would leave them out. Most formats have no such one."""
        return ""

    def history(self, messages: list[Json]) -> list[Json]:
        """A conversation as this format's templates insist on having it."""
        return messages


def until(name: str, term: str) -> str:
    """A rule for any text up to the first `term`. No text holds a special token."""
    return f"{name}{'' if term.startswith('<') else '[lazy]'}: TEXT {term}"


def match(pattern: str, text: str) -> re.Match[str]:
    if found := re.match(pattern, text):
        return found
    raise ValueError("this is no call")


def closed(rest: str, tag: str) -> str:
    """What follows the closing tag, which may be missing or cut short."""
    rest = rest.lstrip()
    return "" if tag.startswith(rest) else rest.removeprefix(tag)


def json_prefix(text: str) -> tuple[Any, str]:
    """The value that `text` begins with, and the rest of it."""
    decoder = json.JSONDecoder(parse_float=_finite, parse_constant=_finite)
    value, end = decoder.raw_decode(text := text.lstrip())
    return value, text[end:]


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError("JSON has no such number")
    return number
