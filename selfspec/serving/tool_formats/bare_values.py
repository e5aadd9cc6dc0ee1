"""Arguments as Qwen3.5 writes them: text has no quotes, so only a schema can tell 1 from "1".

A grammar has no way to bound text without quotes. So text with a pattern or a length keeps them.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from selfspec.sampling.grammars import json_rule
from selfspec.serving.tool_formats.base import NOTES, Schema, json_prefix

PYTHONS = {"True": "true", "False": "false", "None": "null"}  # Templates write these.


class Kinds(NamedTuple):
    free: bool  # Whether any text will do.
    words: list[str]  # The texts among its enums.
    types: list[Any]  # Of all its cases. None is one that names no type.


def read(text: str, schema: Schema) -> Any:
    free, words, types = _kinds(schema)
    if text not in words:
        with suppress(ValueError):
            value, rest = json_prefix(PYTHONS.get(text, text))
            if value is None:
                meant = "null" in types or None in types
            else:
                textual = all(kind in ("string", "null") for kind in types)
                meant = not free and (isinstance(value, str) or not textual)
            if meant and not rest.strip():
                return value
    return text


def rule(schema: Schema, strict: bool) -> str | None:
    """In Lark, or None for any text."""
    free, words, _ = _kinds(schema)
    bare = (json.dumps(word, ensure_ascii=False) for word in words if word)
    return None if free else " | ".join([*bare, json_rule(schema, strict)])


def _kinds(schema: Schema) -> Kinds:
    cases = list(_cases(schema))
    free = any(x.get("type") == "string" and not x.keys() - NOTES - {"type"} for x in cases)
    listed = (x.get("enum", [x.get("const")]) for x in cases)
    words = [word for x in listed if isinstance(x, list) for word in x if isinstance(word, str)]
    return Kinds(free, words, [case.get("type") for case in cases])


def _cases(schema: Schema) -> Iterator[Schema]:
    """Its alternatives, each of one type. They go as deep as pydantic's optional enum does."""
    union = schema.get("anyOf") if schema.keys() - NOTES == {"anyOf"} else None
    for case in union if isinstance(union, list) else [schema]:
        with suppress(AttributeError, KeyError, TypeError, ValueError):  # It is malformed.
            if case.keys() - NOTES == {"$ref"}:
                _, group, name = case["$ref"].split("/")
                case = schema[group][name]
            types = case.get("type")
            yield from ({**case, "type": x} for x in (types if type(types) is list else [types]))
