"""The tools of a request: which the model may call, and how it hears of them."""

import json
from dataclasses import dataclass, replace

from selfspec.options import Options
from selfspec.sampling.keywords import assertions, enforceable, without_redundant
from selfspec.serving.errors import ApiError
from selfspec.serving.request import Function, Json, ToolRequest
from selfspec.serving.tool_formats import format_of
from selfspec.serving.tool_formats.base import Parameters, ToolFormat
from selfspec.serving.tool_formats.json_calls import Hermes
from selfspec.text.conversation import CALL, with_calls_in_text, with_results_in_text
from selfspec.text.messages import with_system
from selfspec.text.prompts import PromptFormat
from selfspec.text.schemas import Schema, referred, types_of

INSTRUCTIONS = """You can call these functions:
{tools}

To call one, write its name and arguments in this form:
{call}"""
EXAMPLE = CALL.format('{"name": "...", "arguments": {...}}')


@dataclass(frozen=True)
class Tools:
    format: ToolFormat
    functions: dict[str, Function]  # Those that may be called, by name.
    parameters: dict[str, Parameters]  # Theirs.
    required: bool  # Whether the reply must be a call.
    several: bool  # Whether it may hold more than one.
    enforced: bool  # Whether the request promises something that only a grammar can ensure.
    shaped: bool  # Whether content must fit a schema or a regex. No call can then follow it.

    @property
    def starts(self) -> tuple[str, ...]:
        """What a call begins with, if nothing comes before it."""
        return tuple(filter(None, [*self.format.openers, self.format.bare]))

    @classmethod
    def of(cls, asked: ToolRequest, form: ToolFormat, shaped: bool = False) -> "Tools | None":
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
        parameters = {name: _parameters(x, required) for name, x in functions.items()}
        return cls(form, functions, parameters, required, asked.several, enforced, shaped)


def _parameters(function: Function, required: bool) -> Parameters:
    schema: Schema = without_redundant(function.parameters)
    if assertions(schema) - {"type"} == {"$ref"}:  # As pydantic writes a model that holds itself.
        own = {key: value for key, value in schema.items() if key != "$ref"}
        schema = {**target, **own} if (target := referred(schema, schema["$ref"])) else schema
    if function.strict and "object" not in (types_of(schema) or ["object"]):
        raise ApiError(f"{function.name} cannot be strict: its type is not object", "tools")
    # By JSON Schema's own default, a model could invent arguments beside those listed.
    closed = {"additionalProperties": False} if "properties" in schema else {}
    schema = {**closed, **schema, "type": "object"}
    if required and not function.strict:
        schema = enforceable(schema)
        listed = schema.get("properties", {})
        if unlisted := [key for key in schema.get("required", ()) if key not in listed]:
            schema = {**schema, "properties": listed | {key: {} for key in unlisted}}
    return Parameters(schema, enforced=required or function.strict)


def with_tools_shown(
    prompts: PromptFormat, asked: ToolRequest, messages: list[Json], options: Options
) -> tuple[list[Json], Options, Tools | None]:
    """Escaped messages that show the tools and past calls, whatever the template leaves out."""
    form = format_of(prompts.template) if prompts.reads_tools(options) else Hermes()
    tools = Tools.of(asked, form, shaped=options.structured)
    messages = prompts.markers.escape_messages(form.history(messages))
    shown = prompts.markers.escape([for_prompt(x) for x in asked.functions] if tools else [])
    if not prompts.reads_tools(options):
        messages, shown = in_plain_messages(messages, shown), []
    elif "tool_calls" not in prompts.template:
        messages = with_calls_in_text(messages, form.write)
    return messages, replace(options, system=None, tools=shown), tools


def for_prompt(function: Function) -> Json:
    """Some templates fail on a function that has no description or no parameters."""
    given = {name: value for name, value in vars(function).items() if value is not False}
    return {"type": "function", "function": given}


def in_plain_messages(messages: list[Json], tools: list[Json]) -> list[Json]:
    """For a chat template that knows nothing of tools, they go into the text."""
    messages = with_results_in_text(with_calls_in_text(messages, Hermes().write))
    if not tools:
        return messages
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    systems = [message["content"] for message in messages if message["role"] == "system"]
    instructions = INSTRUCTIONS.format(tools=listed, call=EXAMPLE)
    return with_system(messages, "\n\n".join([*systems, instructions]))
