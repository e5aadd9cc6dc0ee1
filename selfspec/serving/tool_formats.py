"""How models write tool calls. Each format can read its calls, and spell them as a grammar."""

import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from selfspec.decoding.grammars import json_rule
from selfspec.errors import SelfspecError
from selfspec.serving import bare_values
from selfspec.serving.bare_values import Schema, json_prefix
from selfspec.serving.protocol import Json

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
    rules = ""  # In Lark: any that `rule` refers to.

    @abstractmethod
    def read(self, text: str, schemas: Mapping[str, Schema]) -> tuple[list[Call], str]:
        """The calls that `text` begins with, and the rest of it. Raises ValueError if none."""

    @abstractmethod
    def rule(self, name: str, schema: Schema, strict: bool, quote: Quote) -> str:
        """One call, in Lark. Unless it is `strict`, what cannot be enforced is passed over."""

    def any_arguments(self, schema: Schema) -> Schema:
        """The schema that `rule` gets for a function whose own is not to be enforced."""
        return {"type": "object"}

    def history(self, messages: list[Json]) -> list[Json]:
        """A conversation as this format's templates insist on having it."""
        return messages


class Hermes(ToolFormat):
    """Also Qwen2.5, Qwen3, Falcon-H1, Granite 4, and models that were taught no format:

    <tool_call>\\n{"name": "f", "arguments": {...}}\\n</tool_call>
    """

    openers = ("<tool_call>",)
    before, after = ("\n",), ("\n", "</tool_call>")
    between = *after, "\n", *openers, *before

    def read(self, text: str, schemas: Mapping[str, Schema]) -> tuple[list[Call], str]:
        calls, rest = _calls(text.removeprefix("<tool_call>"))
        return calls, _closed(rest)

    def rule(self, name: str, schema: Schema, strict: bool, quote: Quote) -> str:
        return _object_rule(f'{{"name": "{name}", "arguments": ', schema, strict)


class Qwen(Hermes):
    """Qwen3.5 and Qwen3-Coder. See `bare_values`.

    <tool_call>\\n<function=f>\\n<parameter=x>\\nvalue\\n</parameter>\\n</function>\\n</tool_call>
    """

    rules = 'free_parameter[lazy]: /(?s:.)*/ "</parameter>"'
    ENFORCED = frozenset({"type", "properties", "required", "additionalProperties"})

    def read(self, text: str, schemas: Mapping[str, Schema]) -> tuple[list[Call], str]:
        head = _match(r"<tool_call>\s*<function=([^>\n]+)>", text)
        schema, arguments, at = schemas.get(head[1], {}), {}, head.end()
        parameter = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
        while found := parameter.match(text, at):
            own = _properties(schema).get(found[1], {})
            arguments[found[1]], at = bare_values.read(found[2], own), found.end()
        tail = _match(r"\s*</function>", text[at:])
        return [Call(head[1], arguments)], _closed(text[at + tail.end() :])

    def rule(self, name: str, schema: Schema, strict: bool, quote: Quote) -> str:
        properties, required = _properties(schema), schema.get("required", [])
        plain = isinstance(required, list) and all(x in list(properties) for x in required)
        plain &= all(re.fullmatch(r"[^>\n]+", key) for key in properties)
        if not plain or (strict and schema.keys() - self.ENFORCED - bare_values.NOTES):
            raise SelfspecError(f"for this model, {name} must have plain properties as parameters")
        terms = [quote(f"<function={name}>\n")]
        for key, own in properties.items():
            value = bare_values.rule(own, strict)
            closed = f'({value}) "\\n</parameter>"' if value else "free_parameter"
            head = quote(f"<parameter={key}>\n")
            terms.append(f'({head} {closed} "\\n"){"" if key in required else "?"}')
        return " ".join([*terms, '"</function>"'])

    def any_arguments(self, schema: Schema) -> Schema:
        return {"properties": {key: {"type": "string"} for key in _properties(schema)}}


class Mistral(ToolFormat):
    """Mistral 7B and Nemo: [TOOL_CALLS][{"name": "f", "arguments": {...}}, ...]"""

    openers = ("[TOOL_CALLS]",)
    before: tuple[str, ...] = ("[",)
    between: tuple[str, ...] = (", ",)
    after: tuple[str, ...] = ("]",)

    def read(self, text: str, schemas: Mapping[str, Schema]) -> tuple[list[Call], str]:
        return _calls(text.removeprefix("[TOOL_CALLS]"))

    def rule(self, name: str, schema: Schema, strict: bool, quote: Quote) -> str:
        return _object_rule(f'{{"name": "{name}", "arguments": ', schema, strict)

    def history(self, messages: list[Json]) -> list[Json]:
        """An id must be nine letters and digits."""

        def short(holder: Json, key: str) -> Json:
            if key not in holder:
                return holder
            return holder | {key: hashlib.sha256(holder[key].encode()).hexdigest()[:9]}

        return [
            x | {"tool_calls": [short(call, "id") for call in x["tool_calls"]]}
            if x.get("tool_calls")
            else short(x, "tool_call_id")
            for x in messages
        ]


class MistralSmall(Mistral):
    """From version 3.2 on: [TOOL_CALLS]f[ARGS]{...}, some with [CALL_ID] and an id."""

    before, between, after = (), Mistral.openers, ()

    def read(self, text: str, schemas: Mapping[str, Schema]) -> tuple[list[Call], str]:
        head = _match(r"\[TOOL_CALLS\]\s*([^\s\[]+)\s*(\[CALL_ID\]\w*)?\[ARGS\]", text)
        arguments, rest = json_prefix(text[head.end() :])
        return [_call({"name": head[1], "arguments": arguments})], rest

    def rule(self, name: str, schema: Schema, strict: bool, quote: Quote) -> str:
        call_id = f"({quote('[CALL_ID]')} /[A-Za-z0-9]{{9}}/)?"
        return f"{quote(name)} {call_id} {quote('[ARGS]')} {json_rule(schema, strict)}"


class Llama(ToolFormat):
    """Llama 3: the whole reply is {"name": "f", "parameters": {...}}."""

    openers, leading, between = ("{", "<|python_tag|>"), True, ("; ", "{")

    def read(self, text: str, schemas: Mapping[str, Schema]) -> tuple[list[Call], str]:
        calls, rest = _calls(text.removeprefix("<|python_tag|>"))
        return calls, rest.removeprefix(";")

    def rule(self, name: str, schema: Schema, strict: bool, quote: Quote) -> str:
        return _object_rule(f'"name": "{name}", "parameters": ', schema, strict)

    def history(self, messages: list[Json]) -> list[Json]:
        """A message may have only one call."""
        parts = (
            [x | {"tool_calls": [y]} for y in x.get("tool_calls", ())] or [x] for x in messages
        )
        return [message for part in parts for message in part]


def format_of(template: str) -> ToolFormat:
    """Fine-tuners change the format, so it goes by the chat template and not by the family."""
    if "<function=" in template and "<parameter=" in template:
        return Qwen()
    if "[TOOL_CALLS]" in template:
        return MistralSmall() if "[ARGS]" in template else Mistral()
    if "ipython" in template and "<tool_call>" not in template:
        return Llama()
    return Hermes()


def _object_rule(head: str, schema: Schema, strict: bool) -> str:
    return f'{json.dumps(head)} {json_rule(schema, strict)} "}}"'


def _match(pattern: str, text: str) -> re.Match[str]:
    if found := re.match(pattern, text):
        return found
    raise ValueError("this is no call")


def _closed(rest: str) -> str:
    """What follows the closing tag, which may be missing or cut short."""
    rest = rest.lstrip()
    return "" if "</tool_call>".startswith(rest) else rest.removeprefix("</tool_call>")


def _calls(text: str) -> tuple[list[Call], str]:
    """From JSON for one call, or for a list of them."""
    value, rest = json_prefix(text)
    return [_call(x) for x in (value if isinstance(value, list) and value else [value])], rest


def _call(value: Any) -> Call:
    if isinstance(value, dict) and isinstance(value.get("name"), str):
        arguments = value.get("arguments", value.get("parameters"))
        if isinstance(arguments, str):
            arguments = json_prefix(arguments)[0]
        if isinstance(arguments, dict) or value.keys() == {"name"}:
            return Call(value["name"], arguments or {})
    raise ValueError("this is no call")


def _properties(schema: Schema) -> dict[str, Schema]:
    """Each with the definitions that it may refer to."""
    shared = {key: schema[key] for key in bare_values.DEFINITIONS if key in schema}
    found = schema.get("properties")
    items = found.items() if isinstance(found, dict) else ()
    return {key: (own if isinstance(own, dict) else {}) | shared for key, own in items}
