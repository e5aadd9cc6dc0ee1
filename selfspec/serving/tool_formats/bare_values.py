"""Arguments as Qwen3.5 writes them: text has no quotes, so only a schema can tell 1 from "1".

A grammar cannot hold bare text to a pattern, a format or a greatest length, so it has such text
written as JSON.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from pydantic_core import SchemaError, SchemaValidator, core_schema

from selfspec.sampling.keywords import assertions, without_redundant
from selfspec.serving.tool_formats.base import json_prefix, part_rule
from selfspec.serving.tool_formats.literal_reader import WORDS, LiteralReader
from selfspec.text.schemas import Schema, referred, type_of, types_of, values_of

MOST_STEPS = 64  # Through unions and references, which may have no end.
MIN_LENGTHS = range(256)  # Of bare text. The work for each token grows with it.
BRACKETS = {"array": "[", "object": "{"}


class BareValue:
    def __init__(self, schema: Any, root: Schema) -> None:
        """Its references point into `root`."""
        self._schema, self._root = schema if isinstance(schema, Mapping) else {}, root
        self._cases = list(_cases(self._schema, root))
        self._types = [case.get("type") for case in self._cases]  # None is for any.
        self._words = [x for case in self._cases for x in values_of(case) if isinstance(x, str)]
        self._any = any(assertions(x) == {"type"} and x["type"] is None for x in self._cases)
        self._texts = [x for x in self._cases if x.get("type") == "string" and not values_of(x)]

    def read(self, text: str, enforced: bool) -> Any:
        """It is the text as it stands, unless the schema asks for the value that it spells."""
        if text in self._words:
            return text
        try:
            value = _literal(text)
        except (ValueError, RecursionError):
            return text
        kind = type_of(value)
        kinds = [kind, "number"] if kind == "integer" else [kind]
        wanted = [x for x in self._cases if x.get("type") in (*kinds, None)]
        if not self._may_be(text, enforced):
            textual = all(x in ("string", "null") for x in self._types)
            return value if wanted or not (textual or value is None) else text
        if enforced and kind not in BRACKETS:  # It may have passed as text, and be out of bounds.
            wanted = [x for x in wanted if assertions(x) <= {"type"}]
        return value if wanted and kind != "string" else text

    def text_term(self) -> str | None:
        """In Lark, with its line break: the bare text that a grammar allows, if any."""
        if self._any:
            return "/(?s:.*)/"
        if (case := self._bare_case()) is None:
            return None
        if assertions(case) == {"type"}:
            taken = "".join(f"\\{x}" for kind, x in BRACKETS.items() if self._allows(kind))
            return rf"(/(?s:.*)/ & ~/\s*[{taken}](?s:.*)/)" if taken else "/(?s:.*)/"
        null = "|null|None" if "null" in self._types else ""
        return rf"/((?s:.){{{int(case['minLength'])},}}{null})\n/"

    def json_term(self, strict: bool) -> str | None:
        """In Lark: whatever else is allowed."""
        any_text = self._schema.get("type") == "string" and assertions(self._schema) == {"type"}
        if any_text or not assertions(self._schema):
            return None
        words = (json.dumps(word, ensure_ascii=False) for word in self._words if word)
        return " | ".join([*words, part_rule(self._schema, self._root, strict)])

    def _allows(self, kind: str) -> bool:
        return kind in self._types or None in self._types

    def _bare_case(self) -> Schema | None:
        """Text with a length would hide a number that is shorter, so it may only stand by null."""
        alone = len(self._cases) - self._types.count("null") == 1
        for case in self._texts:
            bounded = alone and case.get("minLength") in MIN_LENGTHS
            if assertions(case) == ({"type", "minLength"} if bounded else {"type"}):
                return case
        return None

    def _may_be(self, text: str, enforced: bool) -> bool:
        """Whether it fits as text, with any quotes that it has."""
        cases = [self._bare_case()] if enforced else self._texts
        return any(case and _fits(text, case) for case in cases)


def _cases(schema: Schema, root: Schema) -> Iterator[Schema]:
    """Its alternatives, each of one type. One that cannot be followed has none."""
    waiting: list[Any] = [schema]
    for _ in range(MOST_STEPS):
        if not waiting:
            return
        if (case := waiting.pop(0)) is False:
            continue
        case = case if isinstance(case, Mapping) else {}
        if (inner := _alternatives(case, root)) is not None:
            waiting += inner
        else:
            yield from (without_redundant({**case, "type": x}) for x in types_of(case) or [None])
    if waiting:
        yield {"$ref": "#"}


def _alternatives(schema: Schema, root: Schema) -> list[Any] | None:
    """If it is nothing but a reference or a union."""
    if assertions(schema) == {"$ref"}:
        target = referred(root, schema["$ref"])
        return None if target is None else [target]
    for key in "anyOf", "oneOf", "allOf":
        if assertions(schema) == {key} and isinstance(cases := schema[key], list):
            return cases if key != "allOf" or len(cases) == 1 else None
    return None


def _literal(text: str) -> Any:
    """In JSON, or as Python prints it, which is how some templates write a past call."""
    if (text := text.strip()) in WORDS:
        return WORDS[text]
    with suppress(ValueError):
        value, rest = json_prefix(text)
        if not rest:
            return value
    if text.startswith(("[", "{")):
        value = (reader := LiteralReader(text)).value()
        if not reader.rest:
            return value
    raise ValueError("this is no literal")


def _fits(text: str, case: Schema) -> bool:
    """pydantic's patterns take linear time, where Python's could hang on a client's."""
    if "format" in case:  # Only text that spells a literal comes here, and no format is like that.
        return False
    bounds = core_schema.str_schema(
        pattern=case.get("pattern"),
        min_length=case.get("minLength"),
        max_length=case.get("maxLength"),
    )
    try:
        return SchemaValidator(bounds).isinstance_python(text)
    except SchemaError:
        return True
