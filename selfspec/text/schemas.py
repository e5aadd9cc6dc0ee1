"""Finds the parts of a JSON schema. It is a client's, so any of them may be malformed."""

from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import unquote

Schema = Mapping[str, Any]
DEFINITIONS = "$defs", "definitions"
# Keywords whose value is a schema, a list of them, or an object of them.
SINGLE = "items", "additionalItems", "additionalProperties"
LISTED = "anyOf", "oneOf", "allOf", "prefixItems"
NAMED = "properties", "patternProperties", *DEFINITIONS


def with_parts(schema: Schema, change: Callable[[Any], Any]) -> dict[str, Any]:
    """A copy in which each schema directly within it has gone through `change`."""
    changed = dict(schema)
    for key, value in schema.items():
        if key in NAMED and isinstance(value, Mapping):
            changed[key] = {name: change(part) for name, part in value.items()}
        elif key in (*LISTED, "items") and isinstance(value, list):
            changed[key] = [change(part) for part in value]
        elif key in SINGLE:
            changed[key] = change(value)
    return changed


def referred(root: Schema, pointer: Any) -> Schema | None:
    """What a `$ref` points to, if that is a schema within `root`."""
    if not isinstance(pointer, str) or pointer.split("/")[0] != "#":
        return None
    found: Any = root
    try:
        for step in unquote(pointer).split("/")[1:]:
            step = step.replace("~1", "/").replace("~0", "~")
            found = found[int(step) if isinstance(found, list) else step]
    except (LookupError, TypeError, ValueError):
        return None
    return found if isinstance(found, Mapping) else None


def types_of(schema: Schema) -> list[Any]:
    """Those that it names, or else those of the values that it lists."""
    if "type" in schema:
        named = schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
        return [x.lower() if isinstance(x, str) else x for x in named]  # Gemini has capitals.
    return list(dict.fromkeys(map(type_of, values_of(schema))))


def values_of(schema: Schema) -> list[Any]:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else []


def type_of(value: Any) -> str:
    names = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}
    return "null" if value is None else names.get(type(value), "object")
