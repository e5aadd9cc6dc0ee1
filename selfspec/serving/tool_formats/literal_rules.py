"""Spells a function's schema in Lark, for a model whose literals are not JSON's.

What these rules cannot enforce, such as a text's pattern, is enforced as JSON. See
`literal_reader`, which takes either.
"""

import json
import re
from abc import ABC, abstractmethod
from typing import Any

from selfspec.errors import SelfspecError
from selfspec.sampling.keywords import assertions
from selfspec.serving.tool_formats.base import OBJECT_KEYWORDS, Quote, Rules, part_rule, until
from selfspec.serving.tool_formats.literal_reader import BARE_KEY
from selfspec.text.schemas import Schema, referred

TYPES = "string", "number", "boolean", "null", "array", "object"
ARRAY_KEYWORDS = {"type", "items", "minItems", "maxItems"}
KEY = r"/[A-Za-z_][A-Za-z0-9_.-]*/"


class LiteralRules(ABC):
    """Each distinct part of the schema gets one rule, so a schema may refer to itself."""

    comma: str  # As a term.
    colon: str
    bare_keys: bool  # Whether an object within the arguments has them too.

    def __init__(self, name: str, schema: Schema, strict: bool, quote: Quote) -> None:
        self._name, self._root, self._strict, self._quote = name, schema, strict, quote
        self._names: dict[str, str] = {}
        self._rules = Rules(name)

    @abstractmethod
    def _any_text(self) -> str: ...

    @abstractmethod
    def _constant(self, value: str | bool | None) -> str: ...

    def _order(self, keys: list[str]) -> list[str]:
        return keys

    def call(self, head: str, sign: str, tail: str) -> str:
        """`sign` stands between an argument's name and its value."""
        root = self._root
        if not _has_plain_properties(root) or (self._strict and assertions(root) - OBJECT_KEYWORDS):
            raise SelfspecError(
                f"for this model, {self._name} must have plain properties as parameters"
            )
        try:
            members = self._members(root, sign, bare=True)
        except RecursionError as error:
            raise SelfspecError(f"the parameters of {self._name} are too deep") from error
        return "\n".join([f"{_term(head)} {members} {_term(tail)}", *self._rules.lines])

    def _value(self, schema: Any) -> str:
        key = json.dumps(schema := {} if schema is True else schema)
        if key not in self._names:
            name = self._names[key] = f"{self._rules.prefix}_value{len(self._names)}"
            own = self._own(schema) if isinstance(schema, dict) else None
            self._rules.add(f"{name}: {own or part_rule(schema, self._root, self._strict)}")
        return self._names[key]

    def _own(self, schema: Schema) -> str | None:
        """In the model's own way of writing, if that can be enforced."""
        keys, kind = assertions(schema), schema.get("type", TYPES)
        if keys == {"$ref"}:
            target = referred(self._root, schema["$ref"])
            return None if target is None else self._value(target)
        if keys == {"anyOf"} and isinstance(schema["anyOf"], list):
            return " | ".join(self._value(x) for x in schema["anyOf"] if x is not False)
        if keys - {"type"} in ({"enum"}, {"const"}):
            return self._choices(schema.get("enum", [schema.get("const")]), kind)
        if isinstance(kind, list | tuple) and ("type" in keys or not keys):
            return " | ".join(self._value({**schema, "type": x}) for x in kind)
        if kind == "string" and keys == {"type"}:
            return self._any_text()
        if kind == "boolean" and keys == {"type"}:
            return self._choices([True, False], kind)
        if kind == "null" and keys <= ARRAY_KEYWORDS | OBJECT_KEYWORDS:
            return self._constant(None)
        if kind == "array" and keys <= ARRAY_KEYWORDS:
            return self._array(schema)
        if kind == "object" and keys <= OBJECT_KEYWORDS and _has_plain_properties(schema):
            return f'"{{" {self._members(schema, self.colon, self.bare_keys)} "}}"'
        return None

    def _choices(self, values: Any, kind: Any) -> str | None:
        kinds = {str: "string", bool: "boolean", type(None): "null"}
        allowed = kind if isinstance(kind, list | tuple) else [kind]
        if isinstance(values, list) and all(kinds.get(type(x), "") in allowed for x in values):
            return " | ".join(map(self._constant, values))
        return None

    def _array(self, schema: Schema) -> str | None:
        fewest, most = schema.get("minItems", 0), schema.get("maxItems")
        if type(fewest) is not int or not isinstance(schema.get("items", {}), dict):
            return None
        if most is not None and (type(most) is not int or most < max(fewest, 1)):
            return None
        item = self._value(schema.get("items", {}))
        count = f"{{{max(fewest - 1, 0)},{'' if most is None else most - 1}}}"
        others = "" if most == 1 else f"({self.comma} {item}){count}"
        return f'"[" ({item} {others}){"" if fewest > 0 else "?"} "]"'

    def _members(self, schema: Schema, sign: str, bare: bool) -> str:
        """Only those listed, if any are."""
        properties, others = schema.get("properties"), schema.get("additionalProperties", True)
        if not properties and others is not False:
            member = f"{KEY if bare else self._any_text()} {_term(sign)} {self._value(others)}"
            return f"({member} ({self.comma} {member})*)?"
        # From the last back: what is left to write if none is written yet, and if one is.
        first = later = '""'
        for key in reversed(self._order(list(properties or ()))):
            if bare and re.fullmatch(BARE_KEY, key):
                head = _term(key + sign)
            else:
                head = f"{self._constant(key)} {_term(sign)}"
            member = f"{head} {self._value(schema['properties'][key])}"
            optional = key not in schema.get("required", ())
            first = self._rules.named(f"{member} {later}{f' | {first}' if optional else ''}")
            later = self._rules.named(f"({self.comma} {member}){'?' if optional else ''} {later}")
        return first


class GemmaRules(LiteralRules):
    comma, colon, bare_keys = '","', ":", True
    MARK = '<|"|>'

    def _any_text(self) -> str:
        mark, name = self._quote(self.MARK), f"{self._rules.prefix}_text"
        if (rule := until(name, [self.MARK], self._quote)) not in self._rules.lines:
            self._rules.add(rule)
        return f"{mark} {name}"

    def _constant(self, value: str | bool | None) -> str:
        if not isinstance(value, str) or self.MARK in value:
            return _term(json.dumps(value))
        return f"{self._quote(self.MARK)} {_term(value)} {self._quote(self.MARK)}"

    def _order(self, keys: list[str]) -> list[str]:
        """Its template sorts them, so the model has learnt to."""
        return sorted(keys, key=str.lower)


class PythonRules(LiteralRules):
    comma, colon, bare_keys = '", "', ": ", False

    def _any_text(self) -> str:
        return r"""(/"([^"\\]|\\[\\'"nrt])*"/ | /'([^'\\]|\\[\\'"nrt])*'/)"""

    def _constant(self, value: str | bool | None) -> str:
        return f"({_term(repr(value))} | {_term(json.dumps(value, ensure_ascii=False))})"


def _term(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _has_plain_properties(schema: Schema) -> bool:
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list):
        return False
    return all(isinstance(key, str) and key in properties for key in required)
