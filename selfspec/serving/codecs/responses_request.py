"""A request to OpenAI's /v1/responses."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field, model_validator

from selfspec.serving.codecs.fields import (
    Body,
    Effort,
    FunctionFields,
    Limit,
    Many,
    Name,
    OneOf,
    OpenPart,
    Part,
    Small,
    Top,
    parts,
)
from selfspec.serving.codecs.openai import HARMLESS
from selfspec.serving.codecs.turns import Turns
from selfspec.serving.errors import NO_CONVERSATIONS
from selfspec.serving.request import ChatRequest, Function, Json, Structure, ToolRequest

# A custom tool takes plain text. The model sees it as a function with this one argument.
CUSTOM = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Stateful(OpenPart):
    """What only a server that keeps things could use."""

    @model_validator(mode="before")
    @classmethod
    def _given(cls, value: Any) -> Any:
        raise ValueError(NO_CONVERSATIONS)


class TextPart(OpenPart):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class Refusal(OpenPart):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


Content = Annotated[Many[OneOf[TextPart | Refusal]], BeforeValidator(parts)]


def _text(content: list[TextPart | Refusal]) -> str:
    return "\n".join(part.text for part in content)


class Message(OpenPart):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class ReasoningItem(OpenPart):
    type: Literal["reasoning"]
    content: Content = []
    summary: Content = []


class Named(OpenPart):
    name: str
    namespace: str | None = None

    @property
    def full_name(self) -> str:
        return _full_name(self.namespace, self.name)


def _full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


class FunctionCall(Named):
    type: Literal["function_call"]
    call_id: str
    arguments: str


class CustomCall(Named):
    type: Literal["custom_tool_call"]
    call_id: str
    input: str

    @property
    def arguments(self) -> str:
        return json.dumps({"input": self.input}, ensure_ascii=False)


class Output(OpenPart):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    output: Content


class Reference(Stateful):
    type: Literal["item_reference"]


def _typed(item: Any) -> Any:
    """A message or a reference may leave its type out."""
    if isinstance(item, dict) and item.get("type") is None:
        return item | {
            "type": "item_reference" if "id" in item and "role" not in item else "message"
        }
    return item


def _items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


Item = Annotated[
    OneOf[Message | ReasoningItem | FunctionCall | CustomCall | Output | Reference],
    BeforeValidator(_typed),
]


class FunctionTool(FunctionFields):
    type: Literal["function"]


class CustomFormat(OpenPart):
    syntax: str = ""
    definition: str = ""


class CustomTool(OpenPart):
    type: Literal["custom"]
    name: Name
    description: str = ""
    format: CustomFormat = CustomFormat()

    def decode(self) -> Function:
        description, grammar = self.description, self.format
        if grammar.definition:
            description += f"\nThe input must match this {grammar.syntax}:\n{grammar.definition}"
        return Function(self.name, description.strip(), CUSTOM)


class Namespace(OpenPart):
    type: Literal["namespace"]
    name: Name
    description: str = ""
    tools: Many[OneOf[FunctionTool | CustomTool]]


class OfferedTool(NamedTuple):
    """A tool as the client knows it."""

    tool: FunctionTool | CustomTool
    namespace: Namespace | None = None

    def decode(self) -> Function:
        own = self.tool.decode()
        if not self.namespace:
            return own
        name = _full_name(self.namespace.name, own.name)
        return Function(
            name, own.description or self.namespace.description, own.parameters, own.strict
        )


class Chosen(Named):
    type: Literal["function", "custom"]


class Allowed(Part):
    type: Literal["allowed_tools"]
    mode: Literal["none", "auto", "required"] = "auto"
    tools: Many[Chosen] | None = None


def _tool_choice(value: Any) -> Any:
    return {"type": "allowed_tools", "mode": value} if isinstance(value, str) else value


ToolChoice = Annotated[OneOf[Allowed | Chosen], BeforeValidator(_tool_choice)]


class PlainFormat(OpenPart):
    type: Literal["text", "json_object"]

    def decode(self) -> Structure:
        return Structure({"type": "object"} if self.type == "json_object" else None)


class SchemaFormat(OpenPart):
    type: Literal["json_schema"]
    content: Json = Field(alias="schema")

    def decode(self) -> Structure:
        return Structure(self.content)


class TextSettings(Part):
    harmless = {"verbosity"}

    format: OneOf[PlainFormat | SchemaFormat] | None = None


class ReasoningSettings(Part):
    harmless = {"summary", "generate_summary", "context", "mode"}

    effort: Effort | None = None


class ResponsesBody(Body):
    harmless = HARMLESS - {"metadata"} | {
        "client_metadata",
        "stream_options",
        "storage_routing",
        "max_tool_calls",  # It counts only those of built-in tools.
        "truncation",  # This and the next shorten a prompt that we refuse as too long.
        "context_management",
    }
    off = {"background": False}

    previous_response_id: Stateful | None = None
    conversation: Stateful | None = None
    prompt: Stateful | None = None
    background: Stateful | None = None
    input: Annotated[Many[Item], BeforeValidator(_items)]
    instructions: str | None = None
    max_output_tokens: Limit | None = None
    tools: Small[Many[OneOf[FunctionTool | CustomTool | Namespace]]] = []
    tool_choice: Small[ToolChoice] = Allowed(type="allowed_tools")
    parallel_tool_calls: bool = True
    text: Small[TextSettings] = TextSettings()
    reasoning: Small[ReasoningSettings] = ReasoningSettings()
    metadata: Small[Json] = {}  # The response repeats it, as it does all that is `Small` here.
    include: Many[str] = []
    top_logprobs: Top = 0
    user: Any = None
    safety_identifier: Any = None
    chat_template_kwargs: Json | None = None  # Not OpenAI's.

    def decode(self) -> ChatRequest:
        effort = self.reasoning.effort
        return ChatRequest(
            messages=self._messages(),
            tools=self._tools(),
            structure=self.text.format.decode() if self.text.format else None,
            thinking=None if effort is None else effort != "none",
            logprobs=bool(self.top_logprobs) or "message.output_text.logprobs" in self.include,
            top_logprobs=self.top_logprobs,
            user=self.user,
            safety_identifier=self.safety_identifier,
            **self.common(
                max_new_tokens=self.max_output_tokens,
                chat_template_kwargs=self.chat_template_kwargs,
            ),
        )

    def offers(self) -> Iterator[OfferedTool]:
        for tool in self.tools:
            if isinstance(tool, Namespace):
                yield from (OfferedTool(inner, tool) for inner in tool.tools)
            else:
                yield OfferedTool(tool)

    def _tools(self) -> ToolRequest:
        functions, choice = [offer.decode() for offer in self.offers()], self.tool_choice
        if isinstance(choice, Chosen):
            return ToolRequest(functions, "required", [choice.full_name], several=False)
        allowed = None if choice.tools is None else [tool.full_name for tool in choice.tools]
        return ToolRequest(functions, choice.mode, allowed, self.parallel_tool_calls)

    def _messages(self) -> list[Json]:
        turns = Turns()
        if self.instructions:
            turns.say("system", self.instructions)
        for item in self.input:
            match item:
                case Message():
                    turns.say(item.role, _text(item.content))
                case ReasoningItem():
                    turns.reason(_text(item.content or item.summary))
                case FunctionCall() | CustomCall():
                    turns.call(item.call_id, item.full_name, item.arguments)
                case Output():
                    turns.result(item.call_id, _text(item.output))
        return turns.messages()
