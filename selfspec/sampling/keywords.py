"""Which keywords of a JSON schema rule values out, and which of those a grammar can enforce."""

import json
import sys
from collections.abc import Mapping
from functools import cache
from typing import Any

from llguidance import LLMatcher

from selfspec.text.schemas import LISTED, NAMED, SINGLE, Schema, referred, types_of, with_parts

_BY_TYPE = {
    "string": "pattern format minLength maxLength",
    "number": "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf",
    "array": "items prefixItems additionalItems unevaluatedItems minItems maxItems uniqueItems "
    "contains minContains maxContains",
    "object": "properties patternProperties additionalProperties unevaluatedProperties required "
    "propertyNames minProperties maxProperties dependencies dependentRequired dependentSchemas",
}
_TYPES = *_BY_TYPE, "boolean", "null"
_FOR_ANY = "type enum const $ref $dynamicRef $recursiveRef anyOf oneOf allOf not if then else"
TYPE_OF = {keyword: kind for kind, keywords in _BY_TYPE.items() for keyword in keywords.split()}
ASSERTIONS = {*TYPE_OF, *_FOR_ANY.split()}  # Any other keyword is only a note.
# The standard's. It takes any other format, such as pydantic's "path", as a note.
_FORMATS = (
    "date date-time time duration email idn-email hostname idn-hostname ipv4 ipv6 uri iri uuid "
    "uri-reference iri-reference uri-template json-pointer relative-json-pointer regex"
)
_STRUCTURAL = {*SINGLE, *LISTED, "properties", "required", "$ref"}
MOST_PATTERN_PROPERTIES = 32  # llguidance compares each with each.


def assertions(schema: Schema) -> set[str]:
    return schema.keys() & ASSERTIONS


def without_redundant(schema: Any) -> Any:
    """The same values fit it, but it has no keyword that rules nothing out."""
    if not isinstance(schema, Mapping):
        return schema
    kept = {key: value for key, value in schema.items() if not _is_redundant(key, value, schema)}
    if isinstance(kept.get("anyOf"), list):  # zod writes this case for a value that is left out.
        kept["anyOf"] = [False if case == {"not": {}} else case for case in kept["anyOf"]]
    return with_parts(kept, without_redundant)


def _is_redundant(key: str, value: Any, schema: Schema) -> bool:
    types = ["number" if kind == "integer" else kind for kind in types_of(schema)]
    known = types and all(kind in _TYPES for kind in types)  # Some write "dict".
    if key in TYPE_OF and known and TYPE_OF[key] not in types:
        return True
    match key:
        case "format":
            return value not in _FORMATS.split()
        case "propertyNames" if isinstance(value, Mapping):
            own = without_redundant(value)
            return assertions(own) <= {"type"} and own.get("type", "string") == "string"
        case "propertyNames" | "unevaluatedProperties" | "unevaluatedItems":
            return value is True or (isinstance(value, Mapping) and not assertions(value))
        case "uniqueItems":
            return value is False or schema.get("maxItems") in (0, 1)
        case "not":
            return value is False
        case "if" | "then" | "else":
            return "if" not in schema or not schema.keys() & {"then", "else"}
        case "minContains" | "maxContains":
            return "contains" not in schema
        case "dependencies" | "dependentRequired" | "dependentSchemas":
            return isinstance(value, Mapping) and all(x in (True, [], {}) for x in value.values())
        case "minLength" | "minItems" | "minProperties":
            return bool(value == 0)
        case "minimum" | "maximum":
            return bool(value == sys.float_info.max * (1 if key == "maximum" else -1))
    return False


def enforceable(root: Schema) -> Schema:
    """Without each keyword that is malformed, or that llguidance refuses beside the others."""

    @cache
    def compiles(text: str) -> bool:
        return not LLMatcher.validate_grammar(f"start: %json {text}")

    def part(schema: Any) -> Any:
        if not isinstance(schema, Mapping):
            return schema if isinstance(schema, bool) else {}
        sound = {key: value for key, value in schema.items() if _is_sound(key, value, root)}
        # A part is tried without the schemas within it, since a deep one could crash llguidance.
        own = {key: sound[key] for key in sound if key in ASSERTIONS and key not in _STRUCTURAL}
        if "patternProperties" in own:
            own["patternProperties"] = dict.fromkeys(own["patternProperties"], True)
        accepted: dict[str, Any] = {}
        for key in sorted(own, key=lambda key: key != "type"):
            if compiles(json.dumps(accepted | {key: own[key]})):
                accepted[key] = own[key]
            else:
                del sound[key]
        if "patternProperties" in schema.keys() - sound.keys():
            sound.pop("additionalProperties", None)  # It would apply to those properties too.
        return with_parts(sound, part)

    return dict(part(root))


def _is_sound(key: str, value: Any, root: Schema) -> bool:
    if key == "$ref":
        return referred(root, value) is not None
    if key == "required":
        return isinstance(value, list) and all(isinstance(name, str) for name in value)
    if key == "patternProperties":
        return isinstance(value, Mapping) and len(value) <= MOST_PATTERN_PROPERTIES
    if key in LISTED:
        return isinstance(value, list) and bool(value)
    return key not in NAMED or isinstance(value, Mapping)
