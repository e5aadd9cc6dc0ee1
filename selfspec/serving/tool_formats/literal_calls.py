"""The formats whose arguments are literals, but not JSON's."""

from collections.abc import Mapping

from selfspec.serving.request import Json
from selfspec.serving.tool_formats.base import Call, Parameters, Quote, ToolFormat, closed
from selfspec.serving.tool_formats.literal_reader import LiteralReader
from selfspec.serving.tool_formats.literal_rules import GemmaRules, PythonRules
from selfspec.text.schemas import Schema

NAME = r"[\w.:/-]+"


class Gemma(ToolFormat):
    """Gemma 4: <|tool_call>call:f{a:<|"|>text<|"|>,b:[1,true]}<tool_call|>"""

    openers, after = ("<|tool_call>",), ("<tool_call|>",)
    between = *after, *openers

    def read(self, text: str, known: Mapping[str, Parameters]) -> tuple[list[Call], str]:
        reader = LiteralReader(text.removeprefix("<|tool_call>"))
        call = Call(reader.need(rf"call:({NAME})\s*\{{")[1], reader.members(":", "}"))
        return [call], closed(reader.rest, "<tool_call|>")

    def rule(self, name: str, schema: Schema, strict: bool, quote: Quote) -> str:
        return GemmaRules(name, schema, strict, quote).call(f"call:{name}{{", ":", "}")

    def history(self, messages: list[Json]) -> list[Json]:
        """Text beside a call would go after its result, and end the turn that is to go on."""
        return [x | {"content": ""} if x.get("tool_calls") else x for x in messages]


class Pythonic(ToolFormat):
    """LFM2: <|tool_call_start|>[f(a="text", b=[1, True]), ...]<|tool_call_end|>"""

    openers = ("<|tool_call_start|>",)
    before, between, after = ("[",), (", ",), ("]", "<|tool_call_end|>")

    def read(self, text: str, known: Mapping[str, Parameters]) -> tuple[list[Call], str]:
        reader = LiteralReader(text.removeprefix("<|tool_call_start|>"))
        reader.need(rf"\[(?=\s*{NAME})")
        calls = reader.items(
            lambda: Call(reader.need(rf"({NAME})\(")[1], reader.members("=", ")")), "]"
        )
        return calls, closed(reader.rest, "<|tool_call_end|>")

    def rule(self, name: str, schema: Schema, strict: bool, quote: Quote) -> str:
        return PythonRules(name, schema, strict, quote).call(f"{name}(", "=", ")")

    def write(self, functions: list[Json]) -> str:
        def call(function: Json) -> str:
            given = function["arguments"]
            if isinstance(given, dict):
                given = ", ".join(f"{key}={value!r}" for key, value in given.items())
            return f"{function['name']}({given})"

        return f"<|tool_call_start|>[{', '.join(map(call, functions))}]<|tool_call_end|>"
