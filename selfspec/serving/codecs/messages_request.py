"""A request to Anthropic's /v1/messages."""

import json
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from selfspec.serving.codecs.fields import (
    Body,
    FunctionFields,
    Limit,
    Many,
    OneOf,
    OpenPart,
    Part,
    Small,
    Stops,
    parts,
)
from selfspec.serving.codecs.turns import Turns
from selfspec.serving.errors import ApiError
from selfspec.serving.request import ChatRequest, Function, Json, Structure, ToolRequest

# Claude Code begins its system prompt with such a block. It is not meant for the model, and it
# differs in each request, so no prompt could be reused.
BILLING = "x-anthropic-billing-header:"


class TextBlock(OpenPart):
    type: Literal["text"]
    text: str


Texts = Annotated[Many[OneOf[TextBlock]], BeforeValidator(parts)]


class Thinking(OpenPart):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUse(OpenPart):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Any = {}


class ToolResult(OpenPart):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Texts = []
    is_error: bool = False

    @property
    def text(self) -> str:
        text = "\n".join(block.text for block in self.content)
        return f"Error: {text}" if self.is_error else text


class Message(OpenPart):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        Many[OneOf[TextBlock | Thinking | ToolUse | ToolResult]], BeforeValidator(parts)
    ]


class Tool(FunctionFields):
    type: Literal["custom"]
    parameters: Json = Field(alias="input_schema")
    input_examples: Many[Json] = []

    def decode(self) -> Function:
        lines = (f"Example input: {json.dumps(x, ensure_ascii=False)}" for x in self.input_examples)
        description = "\n".join(filter(None, [self.description, *lines]))
        return Function(self.name, description, self.parameters, self.strict)


def _typed(tool: Any) -> Any:
    return tool | {"type": tool.get("type") or "custom"} if isinstance(tool, dict) else tool


class ToolChoice(Part):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingSettings(OpenPart):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class Format(OpenPart):
    type: Literal["json_schema"]
    content: Small[Json] = Field(alias="schema")


class OutputConfig(Part):
    harmless = {"effort", "task_budget"}

    format: Format | None = None


class Metadata(OpenPart):
    user_id: str | None = None


class MessagesBody(Body):
    harmless = {
        "cache_control",
        "diagnostics",
        "inference_geo",
        "service_tier",
        "speed",
        "context_management",  # It shortens a prompt that we refuse as too long.
    }
    off = {"mcp_servers": []}

    messages: Many[Message] = Field(min_length=1)
    system: Texts = []
    max_tokens: Limit | None = None
    stop_sequences: Stops | None = None
    tools: Small[Many[Annotated[OneOf[Tool], BeforeValidator(_typed)]]] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: ThinkingSettings | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None  # The older place of `output_config.format`.
    metadata: Metadata = Metadata()
    chat_template_kwargs: Json | None = None  # Not Anthropic's.

    def decode(self) -> ChatRequest:
        messages, wanted = self._messages(), self.output_config.format or self.output_format
        last = messages[-1] if messages else {}
        if last == {"role": "assistant", "content": ""}:
            messages.pop()
        # A conversation that ends with the assistant's words asks for the rest of them.
        begun = last.get("role") == "assistant" and last["content"] and "tool_calls" not in last
        if begun and wanted:
            raise ApiError("an output format cannot follow a final assistant message", "messages")
        return ChatRequest(
            messages=messages,
            tools=self._tools(),
            structure=Structure(wanted.content) if wanted else None,
            thinking=self.thinking.type != "disabled" if self.thinking else None,
            user=self.metadata.user_id,
            **self.common(
                max_new_tokens=self.max_tokens,
                stop=self.stop_sequences,
                chat_template_kwargs=self.chat_template_kwargs,
                continue_final_message=bool(begun),
            ),
        )

    def _tools(self) -> ToolRequest:
        functions, choice = [tool.decode() for tool in self.tools], self.tool_choice
        if choice.type == "tool":
            return ToolRequest(functions, "required", [choice.name], several=False)
        mode: Any = "required" if choice.type == "any" else choice.type
        return ToolRequest(functions, mode, several=not choice.disable_parallel_tool_use)

    def _messages(self) -> list[Json]:
        turns = Turns()
        if system := "\n".join(x.text for x in self.system if not x.text.startswith(BILLING)):
            turns.say("system", system)
        for role, run in groupby(self.messages, lambda message: message.role):
            texts = []
            for block in (block for message in run for block in message.content):
                match block:
                    case TextBlock():
                        texts.append(block.text)
                    case Thinking():
                        turns.reason(block.thinking)
                    case ToolUse():
                        turns.call(
                            block.id, block.name, json.dumps(block.input, ensure_ascii=False)
                        )
                    case ToolResult():
                        turns.result(block.tool_use_id, block.text)
            if texts:
                turns.say(role, "\n".join(texts))
        return turns.messages()
