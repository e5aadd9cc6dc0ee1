"""How models write tool calls. Each format can read its calls, and spell them as a grammar."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

from selfspec.decoding.grammars import json_rule
from selfspec.errors import SelfspecError

Schema = Mapping[str, Any]
Literal = Callable[[str], str]  # See `Grammars.literal`.
NOTES = {"title", "description", "default", "examples", "$schema", "$comment"}  # In a schema.


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


class ToolFormat:
    """Hermes, Qwen2.5, Qwen3, Falcon-H1, Granite 4, and models that were taught no format:

    <tool_call>\\n{"name": "f", "arguments": {...}}\\n</tool_call>
    """

    openers: tuple[str, ...] = ("<tool_call>",)  # A grammar writes the first.
    closer = "</tool_call>"
    rules = ""  # In Lark: any that `rule` refers to.
    leading = False  # Whether an opener counts only at the start of the content.
    # What a grammar writes after the opener, between two calls, and after the last.
    before: tuple[str, ...] = ("\n",)
    between: tuple[str, ...] = ("\n", closer, "\n", openers[0], "\n")
    after: tuple[str, ...] = ("\n", closer)

    def read(self, text: str, schemas: Mapping[str, Schema]) -> tuple[list[Call], str]:
        """The calls that `text` begins with, and the rest of it. Raises ValueError if none."""
        value, rest = _json_prefix(text.removeprefix(self.openers[0]))
        calls = [_call(x) for x in (value if isinstance(value, list) and value else [value])]
        return calls, rest.lstrip().removeprefix(self.closer)

    def rule(self, name: str, schema: Schema, literal: Literal) -> str:
        """One call, in Lark."""
        head = json.dumps(f'{{"name": "{name}", "arguments": ')
        return f'{head} {json_rule(schema)} "}}"'

    def any_arguments(self, schema: Schema) -> Schema:
        """The schema that `rule` gets for a function whose own is not to be enforced."""
        return {"type": "object"}


class Listed(ToolFormat):
    """Mistral 7B and Nemo: [TOOL_CALLS][{"name": "f", "arguments": {...}}, ...]"""

    openers, closer = ("[TOOL_CALLS]",), ""
    before, between, after = ("[",), (", ",), ("]",)


class Named(ToolFormat):
    """Mistral Small 3.2 and later: [TOOL_CALLS]f[ARGS]{...}, some with [CALL_ID] and an id."""

    openers = between = ("[TOOL_CALLS]",)
    before = after = ()

    def read(self, text: str, schemas: Mapping[str, Schema]) -> tuple[list[Call], str]:
        head = _match(r"\[TOOL_CALLS\]\s*([^\s\[]+)\s*(\[CALL_ID\]\w*)?\[ARGS\]", text)
        arguments, rest = _json_prefix(text[head.end() :])
        return [_call({"name": head[1], "arguments": arguments})], rest

    def rule(self, name: str, schema: Schema, literal: Literal) -> str:
        call_id = f"({literal('[CALL_ID]')} /[A-Za-z0-9]{{9}}/)?"
        return f"{json.dumps(name)} {call_id} {literal('[ARGS]')} {json_rule(schema)}"


class Bare(ToolFormat):
    """Llama 3: the whole reply is {"name": "f", "parameters": {...}}."""

    openers, leading = ("{", "<|python_tag|>"), True
    before, between, after = (), ("; ", "{"), ()

    def read(self, text: str, schemas: Mapping[str, Schema]) -> tuple[list[Call], str]:
        value, rest = _json_prefix(text.removeprefix("<|python_tag|>"))
        return [_call(value)], rest.removeprefix(";")

    def rule(self, name: str, schema: Schema, literal: Literal) -> str:
        head = json.dumps(f'"name": "{name}", "parameters": ')
        return f'{head} {json_rule(schema)} "}}"'


class Tagged(ToolFormat):
    """Qwen3.5 and Qwen3-Coder. Text has no quotes here, so only a schema can tell 1 from "1".

    <tool_call>\\n<function=f>\\n<parameter=x>\\nvalue\\n</parameter>\\n</function>\\n</tool_call>
    """

    rules = 'until_end_of_parameter[lazy]: TEXT "</parameter>"'
    ENFORCED = frozenset({"type", "properties", "required", "additionalProperties"})

    def read(self, text: str, schemas: Mapping[str, Schema]) -> tuple[list[Call], str]:
        head = _match(r"<tool_call>\s*<function=([^>\n]+)>", text)
        properties, arguments, at = _properties(schemas.get(head[1], {})), {}, head.end()
        parameter = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
        while found := parameter.match(text, at):
            arguments[found[1]], at = _value(found[2], properties.get(found[1], {})), found.end()
        tail = _match(r"\s*</function>\s*(</tool_call>)?", text[at:])
        return [Call(head[1], arguments)], text[at + tail.end() :]

    def rule(self, name: str, schema: Schema, literal: Literal) -> str:
        shared = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
        properties, required = _properties(schema), schema.get("required", [])
        named = isinstance(required, list) and all(x in list(properties) for x in required)
        if not named or schema.keys() - self.ENFORCED - NOTES - shared.keys():
            raise SelfspecError(
                f"for this model, the parameters of {name} must be plain properties"
            )
        terms = [json.dumps(f"<function={name}>\n")]
        for key, own in properties.items():
            if not re.fullmatch(r"[^>\n]+", key):
                raise SelfspecError(f"this model cannot write the parameter name {key!r}")
            closed = f'{json_rule(own | shared)} "\\n</parameter>"'
            value = "until_end_of_parameter" if _is_free_text(own) else closed
            head = json.dumps(f"<parameter={key}>\n", ensure_ascii=False)
            terms.append(f'({head} {value} "\\n"){"" if key in required else "?"}')
        return " ".join([*terms, '"</function>"'])

    def any_arguments(self, schema: Schema) -> Schema:
        return {"properties": {key: {"type": "string"} for key in _properties(schema)}}


def format_of(template: str) -> ToolFormat:
    """Fine-tuners change the format, so it goes by the chat template and not by the family."""
    if "<function=" in template and "<parameter=" in template:
        return Tagged()
    if "[TOOL_CALLS]" in template:
        return Named() if "[ARGS]" in template else Listed()
    if "ipython" in template and "<tool_call>" not in template:
        return Bare()
    return ToolFormat()


def _match(pattern: str, text: str) -> re.Match[str]:
    if found := re.match(pattern, text):
        return found
    raise ValueError("this is no call")


def _json_prefix(text: str) -> tuple[Any, str]:
    value, end = json.JSONDecoder(parse_constant=_refuse).raw_decode(text := text.lstrip())
    return value, text[end:]


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


def _call(value: Any) -> Call:
    if isinstance(value, dict) and isinstance(value.get("name"), str):
        arguments = value.get("arguments", value.get("parameters"))
        if isinstance(arguments, str):
            arguments = _json_prefix(arguments)[0]
        if isinstance(arguments, dict) or value.keys() == {"name"}:
            return Call(value["name"], arguments or {})
    raise ValueError("this is no call")


def _properties(schema: Schema) -> dict[str, dict[str, Any]]:
    found = schema.get("properties")
    items = found.items() if isinstance(found, dict) else ()
    return {key: own if isinstance(own, dict) else {} for key, own in items}


def _is_free_text(schema: Schema) -> bool:
    return schema.get("type") == "string" and not schema.keys() - NOTES - {"type"}


def _value(text: str, schema: Schema) -> Any:
    """Templates write truth values as Python does. A grammar writes all but free text as JSON."""
    with suppress(ValueError):
        value, rest = _json_prefix(text.lower() if text in ("True", "False") else text)
        quoted = isinstance(value, str) and not _is_free_text(schema)
        if not rest.strip() and (quoted or schema.get("type") != "string"):
            return value
    return text
