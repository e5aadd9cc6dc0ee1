"""The tools of a request: which the model may call, and how it hears of them."""

import json
from dataclasses import dataclass

from selfspec.messages import for_template, with_system
from selfspec.serving.errors import ApiError
from selfspec.serving.protocol import ChatRequest, Function, Json, Tool
from selfspec.serving.tool_formats import ToolFormat

INSTRUCTIONS = """You can call these functions:
{tools}

To call one, write its name and arguments in this form:
<tool_call>
{{"name": "...", "arguments": {{...}}}}
</tool_call>"""


@dataclass(frozen=True)
class Tools:
    format: ToolFormat
    functions: dict[str, Function]  # Those that may be called, by name.
    required: bool  # Whether the reply must be a call.
    several: bool  # Whether it may hold more than one.
    enforced: bool  # Whether the request promises something that only a grammar can ensure.

    @classmethod
    def of(cls, asked: ChatRequest, form: ToolFormat) -> "Tools | None":
        """None if the model may call none."""
        choice, known = asked.tool_choice, {x.function.name: x.function for x in asked.tools}
        if len(known) < len(asked.tools):
            raise ApiError("two tools have the same name", "tools")
        names = list(known) if choice.tools is None else [x.function.name for x in choice.tools]
        required = choice.mode == "required"
        if set(names) - known.keys() or (required and not names):
            raise ApiError("tool_choice asks for a tool that is not in tools", "tool_choice")
        if choice.mode == "none" or not names:
            return None
        functions = {name: known[name] for name in names}
        several = asked.parallel_tool_calls and not choice.once
        strict = any(function.strict for function in functions.values())
        enforced = required or strict or not several or len(functions) < len(known)
        return cls(form, functions, required, several, enforced)


def for_prompt(tool: Tool) -> Json:
    """Some templates fail on a function that has no description or no parameters."""
    unset = set() if "strict" in tool.function.model_fields_set else {"strict"}
    return {"type": tool.type, "function": tool.function.model_dump(exclude=unset)}


def in_plain_messages(messages: list[Json], tools: list[Json]) -> list[Json]:
    """For a chat template that knows nothing of tools, they go into the text."""
    messages = [_plain(message) for message in messages]
    if not tools:
        return messages
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    systems = [message["content"] for message in messages if message["role"] == "system"]
    return with_system(messages, "\n\n".join([*systems, INSTRUCTIONS.format(tools=listed)]))


def _plain(message: Json) -> Json:
    text = message["content"]
    if message["role"] == "tool":
        return {"role": "user", "content": _tagged("tool_response", text)}
    if not message.get("tool_calls"):
        return message
    functions = (call["function"] for call in for_template(message)["tool_calls"])
    calls = (_tagged("tool_call", json.dumps(x, ensure_ascii=False)) for x in functions)
    return {"role": message["role"], "content": "\n".join(filter(None, [text, *calls]))}


def _tagged(tag: str, text: str) -> str:
    return f"<{tag}>\n{text}\n</{tag}>"
