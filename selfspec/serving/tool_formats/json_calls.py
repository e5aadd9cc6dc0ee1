"""The formats whose calls are JSON."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from selfspec.sampling.grammars import json_rule
from selfspec.serving.request import Json
from selfspec.serving.tool_formats.base import (
    Call,
    Parameters,
    Quote,
    ToolFormat,
    closed,
    json_prefix,
    match,
)
from selfspec.text.conversation import tagged_calls
from selfspec.text.schemas import Schema


class JsonCalls(ToolFormat):
    """An opener, JSON for one call or for a list of them, and then the `closer`, if any."""

    closer = ""

    def read(self, text: str, known: Mapping[str, Parameters]) -> tuple[list[Call], str]:
        calls, rest = _calls(text.removeprefix(next(x for x in self.openers if text.startswith(x))))
        return calls, closed(rest, self.closer) if self.closer else rest

    def rule(self, name: str, schema: Schema, strict: bool, quote: Quote) -> str:
        head = f'{{"name": "{name}", "arguments": '
        return f'{json.dumps(head)} {json_rule(schema, strict)} "}}"'


class Hermes(JsonCalls):
    """Also Qwen2.5, Qwen3, Falcon-H1, Granite 4, SmolLM3, and models that were taught none:

    <tool_call>\\n{"name": "f", "arguments": {...}}\\n</tool_call>
    """

    openers, closer = ("<tool_call>",), "</tool_call>"
    before, after = ("\n",), ("\n", closer)
    between = *after, "\n", *openers, *before

    def write(self, functions: list[Json]) -> str:
        return tagged_calls(functions)


class Listed(JsonCalls):
    """An opener, and then [{"name": "f", "arguments": {...}}, ...]"""

    before: tuple[str, ...] = ("[",)
    between: tuple[str, ...] = (", ",)
    after: tuple[str, ...] = ("]",)

    def write(self, functions: list[Json]) -> str:
        return self.openers[0] + json.dumps(functions, ensure_ascii=False) + self.closer


class Granite(Listed):
    """Granite 3. It may spell its opener in either way."""

    openers = "<|tool_call|>", "<tool_call>"


class FirstGranite(Granite):
    """Granite 3.0."""

    def history(self, messages: list[Json]) -> list[Json]:
        """A result is left out unless its role has another name."""
        return [x | {"role": "tool_response"} if x["role"] == "tool" else x for x in messages]


class Phi(Listed):
    """Phi-4-mini."""

    openers, closer = ("<|tool_call|>",), "<|/tool_call|>"
    after = "]", closer


class Mistral(Listed):
    """Mistral 7B and Nemo."""

    openers = ("[TOOL_CALLS]",)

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
    """From 3.2 on, and Ministral 3: [TOOL_CALLS]f[ARGS]{...}, some with [CALL_ID] and an id."""

    before, between, after = (), Mistral.openers, ()

    def read(self, text: str, known: Mapping[str, Parameters]) -> tuple[list[Call], str]:
        head = match(r"\[TOOL_CALLS\]\s*([^\s\[]+)\s*(\[CALL_ID\]\w*)?\[ARGS\]", text)
        arguments, rest = json_prefix(text[head.end() :])
        return [_call({"name": head[1], "arguments": arguments})], rest

    def rule(self, name: str, schema: Schema, strict: bool, quote: Quote) -> str:
        call_id = f"({quote('[CALL_ID]')} /[A-Za-z0-9]{{9}}/)?"
        return f"{quote(name)} {call_id} {quote('[ARGS]')} {json_rule(schema, strict)}"


class Llama(ToolFormat):
    """Llama 3: the whole reply is {"name": "f", "parameters": {...}}."""

    openers, bare = ("<|python_tag|>",), "{"
    before, between = ("{",), ("; ", "{")

    def read(self, text: str, known: Mapping[str, Parameters]) -> tuple[list[Call], str]:
        calls, rest = _calls(text.removeprefix("<|python_tag|>"))
        return calls, rest.removeprefix(";")

    def rule(self, name: str, schema: Schema, strict: bool, quote: Quote) -> str:
        # In JSON's own pieces, or content that began alike could not part from it.
        pieces = '"name"', ":", " ", f'"{name}"', ",", " ", '"parameters"', ":", " "
        return f'{" ".join(map(json.dumps, pieces))} {json_rule(schema, strict)} "}}"'

    def history(self, messages: list[Json]) -> list[Json]:
        """A message may have only one call."""
        parts = (
            [x | {"tool_calls": [y]} for y in x.get("tool_calls", ())] or [x] for x in messages
        )
        return [message for part in parts for message in part]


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
