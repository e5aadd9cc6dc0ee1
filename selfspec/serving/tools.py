"""The tools of a request: which the model may call, and how it hears of them."""

import json
from dataclasses import dataclass, replace
from itertools import groupby

from selfspec.options import Options
from selfspec.serving.errors import ApiError
from selfspec.serving.request import Function, Json, ToolRequest
from selfspec.serving.tool_formats import format_of
from selfspec.serving.tool_formats.base import ToolFormat
from selfspec.serving.tool_formats.json_calls import Hermes
from selfspec.text.messages import for_template, with_system
from selfspec.text.prompts import PromptFormat

INSTRUCTIONS = """You can call these functions:
{tools}

To call one, write its name and arguments in this form:
<tool_call>
{{"name": "...", "arguments": {{...}}}}
</tool_call>"""
RESULT = "<tool_response>\n{}\n</tool_response>"


@dataclass(frozen=True)
class Tools:
    format: ToolFormat
    functions: dict[str, Function]  # Those that may be called, by name.
    required: bool  # Whether the reply must be a call.
    several: bool  # Whether it may hold more than one.
    enforced: bool  # Whether the request promises something that only a grammar can ensure.

    @classmethod
    def of(cls, asked: ToolRequest, form: ToolFormat) -> "Tools | None":
        """None if the model may call none."""
        known = {function.name: function for function in asked.functions}
        if len(known) < len(asked.functions):
            raise ApiError("two tools have the same name", "tools")
        names = list(known) if asked.allowed is None else asked.allowed
        required = asked.mode == "required"
        if set(names) - known.keys() or (required and not names):
            raise ApiError("tool_choice asks for a tool that is not in tools", "tool_choice")
        if asked.mode == "none" or not names:
            return None
        functions = {name: known[name] for name in names}
        strict = any(function.strict for function in functions.values())
        enforced = required or strict or not asked.several or len(functions) < len(known)
        return cls(form, functions, required, asked.several, enforced)


def encode_with_tools(
    prompts: PromptFormat, asked: ToolRequest, messages: list[Json], options: Options
) -> tuple[list[int], Tools | None]:
    """The model sees the tools and the past calls, whatever its template leaves out."""
    form = format_of(prompts.template) if prompts.reads_tools(options) else Hermes()
    tools = Tools.of(asked, form)
    messages = prompts.markers.escape_messages(form.history(messages))
    shown = prompts.markers.escape([for_prompt(x) for x in asked.functions] if tools else [])
    if not prompts.reads_tools(options):
        messages, shown = in_plain_messages(messages, shown), []
    elif "tool_calls" not in prompts.template:
        messages = with_calls_in_text(messages, form)
    return prompts.encode(messages, replace(options, system=None, tools=shown), escaped=True), tools


def for_prompt(function: Function) -> Json:
    """Some templates fail on a function that has no description or no parameters."""
    given = {name: value for name, value in vars(function).items() if value is not False}
    return {"type": "function", "function": given}


def in_plain_messages(messages: list[Json], tools: list[Json]) -> list[Json]:
    """For a chat template that knows nothing of tools, they go into the text."""
    messages = _with_results_in_text(with_calls_in_text(messages, Hermes()))
    if not tools:
        return messages
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    systems = [message["content"] for message in messages if message["role"] == "system"]
    return with_system(messages, "\n\n".join([*systems, INSTRUCTIONS.format(tools=listed)]))


def with_calls_in_text(messages: list[Json], form: ToolFormat) -> list[Json]:
    """For a chat template that would leave a message's calls out."""

    def plain(message: Json) -> Json:
        calls = form.write([call["function"] for call in for_template(message)["tool_calls"]])
        text = "\n".join(filter(None, [message["content"], calls]))
        return {"role": message["role"], "content": text}

    return [plain(x) if x.get("tool_calls") else x for x in messages]


def _with_results_in_text(messages: list[Json]) -> list[Json]:
    """Results and the user's words beside them make one turn, since roles may have to alternate."""
    plain: list[Json] = []
    for _, group in groupby(messages, lambda x: x["role"] in ("tool", "user")):
        run = list(group)
        if any(x["role"] == "tool" for x in run):
            texts = (
                RESULT.format(x["content"]) if x["role"] == "tool" else x["content"] for x in run
            )
            run = [{"role": "user", "content": "\n".join(texts)}]
        plain += run
    return plain
