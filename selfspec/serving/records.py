"""Runs a record of a prompt file as the request that its settings make."""

from dataclasses import replace
from typing import Any

from pydantic import Field, ValidationError

from selfspec.engine.generation import OWNER, Extras, Generation
from selfspec.engine.results import Result
from selfspec.errors import SelfspecError
from selfspec.options import Options
from selfspec.pipeline import Pipeline
from selfspec.prompt_file import Entry
from selfspec.serving.chat import encode_chat, replies_to
from selfspec.serving.codecs.chat import ChatSettings, Tool
from selfspec.serving.codecs.fields import Top, validated
from selfspec.serving.generations import EncodedPrompt, generations
from selfspec.serving.request import Json
from selfspec.text.messages import as_messages, with_system
from selfspec.text.prompts import PromptFormat


class RecordSettings(ChatSettings):
    """Those of a chat completion or a completion."""

    temperature: float | None = Field(None, ge=0)  # As the flag, it has no upper limit.
    logprobs: bool | Top | None = None
    echo: bool = False


class RecordRequest:
    """Making one checks it, as far as can be done without the weights."""

    def __init__(self, prompts: PromptFormat, defaults: Options, entry: Entry) -> None:
        settings = dict(entry.settings)
        if not _are_openais(settings.get("tools")):
            settings.pop("tools", None)  # They are in the entry's options too, for the template.
        given, defaults = validated(settings, RecordSettings), defaults.but(**entry.options)
        if given.n > 1:
            raise SelfspecError("n must be 1, since a record has one line; repeat the record")
        if given.echo and not isinstance(entry.prompt, str):
            raise SelfspecError("echo needs a prompt that is text")
        self.echo = str(entry.prompt) if given.echo else ""
        if type(given.logprobs) is int:  # As in a completion, where even 0 turns them on.
            given.top_logprobs, given.logprobs = given.top_logprobs or given.logprobs, True
        scored = defaults.logprobs if given.logprobs is None else given.logprobs
        asked = given.request([], logprobs=bool(scored or given.top_logprobs))
        self._asked = replace(asked, echo=given.echo)
        options = asked.options(defaults)
        continues = prompts.continues(entry.prompt, options)
        has_tools = asked.tools.functions or asked.tools.mode == "required"
        if has_tools or not (continues or options.tools):
            messages = as_messages(entry.prompt)
            if options.system is not None:
                messages = with_system(messages, options.system)
            asked = replace(asked, messages=messages)
            self._prompt, self._tools = encode_chat(prompts, asked, options)
        else:
            ids = prompts.encode(entry.prompt, options)
            self._prompt, self._tools = EncodedPrompt(ids, entry.prompt, options), None

    def generation(self, pipeline: Pipeline) -> Generation:
        asked, prompt, tools, options = self._asked, self._prompt, self._tools, self._prompt.options
        # A flag's schema holds from the first token, as for the records that have no settings.
        flagged = not asked.structure and options.structured
        if tools or not (options.raw or flagged):
            self._made = replies_to(pipeline, asked, prompt, tools, OWNER)[0].generation
        else:
            (self._made,) = generations(pipeline, asked, prompt, Extras())
        return self._made

    def line(self, result: Result) -> Json:
        """The generation's result, with what only a request can ask for."""
        line: dict[str, Any] = result.as_dict() | {"text": self.echo + result.text}
        if self._asked.top_logprobs:
            line["top_logprobs"] = [x.top for x in self._made.logprobs]
        if self._made.prompt_logprobs:
            line["prompt_logprobs"] = [x.value for x in self._made.prompt_logprobs]
        return line


def _are_openais(tools: Any) -> bool:
    """Data sets list tools in many shapes that no request has."""
    try:
        return all(Tool.model_validate(tool) for tool in tools or ())
    except ValidationError:
        return False
