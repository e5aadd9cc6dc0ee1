"""Calls with a tag for each argument."""

import re
from collections.abc import Mapping

from selfspec.errors import SelfspecError
from selfspec.serving.tool_formats import bare_values
from selfspec.serving.tool_formats.base import (
    DEFINITIONS,
    NOTES,
    OBJECT_KEYWORDS,
    Call,
    Quote,
    Schema,
    closed,
    match,
)
from selfspec.serving.tool_formats.json_calls import Hermes


class Qwen(Hermes):
    """Qwen3.5 and Qwen3-Coder. See `bare_values`.

    <tool_call>\\n<function=f>\\n<parameter=x>\\nvalue\\n</parameter>\\n</function>\\n</tool_call>
    """

    rules = 'free_parameter[lazy]: /(?s:.)*/ "</parameter>"'

    def read(self, text: str, schemas: Mapping[str, Schema]) -> tuple[list[Call], str]:
        head = match(r"<tool_call>\s*<function=([^>\n]+)>", text)
        schema, arguments, at = schemas.get(head[1], {}), {}, head.end()
        parameter = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
        while found := parameter.match(text, at):
            own = _properties(schema).get(found[1], {})
            arguments[found[1]], at = bare_values.read(found[2], own), found.end()
        tail = match(r"\s*</function>", text[at:])
        return [Call(head[1], arguments)], closed(text[at + tail.end() :], "</tool_call>")

    def rule(self, name: str, schema: Schema, strict: bool, quote: Quote) -> str:
        properties, required = _properties(schema), schema.get("required", [])
        plain = isinstance(required, list) and all(x in list(properties) for x in required)
        plain &= all(re.fullmatch(r"[^>\n]+", key) for key in properties)
        if not plain or (strict and schema.keys() - OBJECT_KEYWORDS - NOTES):
            raise SelfspecError(f"for this model, {name} must have plain properties as parameters")
        terms = [quote(f"<function={name}>\n")]
        for key, own in properties.items():
            value = bare_values.rule(own, strict)
            ended = f'({value}) "\\n</parameter>"' if value else "free_parameter"
            head = quote(f"<parameter={key}>\n")
            terms.append(f'({head} {ended} "\\n"){"" if key in required else "?"}')
        return " ".join([*terms, '"</function>"'])

    def any_arguments(self, schema: Schema) -> Schema:
        return {"properties": {key: {"type": "string"} for key in _properties(schema)}}


def _properties(schema: Schema) -> dict[str, Schema]:
    """Each with the definitions that it may refer to."""
    shared = {key: schema[key] for key in DEFINITIONS if key in schema}
    found = schema.get("properties")
    items = found.items() if isinstance(found, dict) else ()
    return {key: (own if isinstance(own, dict) else {}) | shared for key, own in items}
