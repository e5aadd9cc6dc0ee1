"""Runs a record of a prompt file as the request that its settings make."""

from typing import Annotated, Any

from pydantic import Field, ValidationError

from selfspec.engine.generation import Extras, Generation
from selfspec.engine.results import Result
from selfspec.errors import SelfspecError
from selfspec.options import Options
from selfspec.pipeline import Pipeline
from selfspec.prompt_file import Entry
from selfspec.serving.generations import generations, options_for
from selfspec.serving.protocol import ChatSettings, Json, Tool, validated
from selfspec.serving.reply_grammar import grammar_after
from selfspec.serving.settings import MOST_TOP_LOGPROBS
from selfspec.serving.tools import encode_with_tools
from selfspec.text.messages import as_messages, with_system
from selfspec.text.prompts import PromptFormat


class RecordSettings(ChatSettings):
    """Those of either route."""

    temperature: float | None = Field(None, ge=0)  # As the flag, it has no upper limit.
    logprobs: bool | Annotated[int, Field(ge=0, le=MOST_TOP_LOGPROBS)] | None = None
    echo: bool = False


class RecordRequest:
    """Making one checks it, as far as can be done without the weights."""

    def __init__(self, prompts: PromptFormat, defaults: Options, entry: Entry) -> None:
        settings = dict(entry.settings)
        if not _are_openais(settings.get("tools")):
            settings.pop("tools", None)  # They are in the entry's options too, for the template.
        self._asked = asked = validated(settings, RecordSettings)
        if asked.n > 1:
            raise SelfspecError("n must be 1, since a record has one line; repeat the record")
        if asked.echo and not isinstance(entry.prompt, str):
            raise SelfspecError("echo needs a prompt that is text")
        self.echo = str(entry.prompt) if asked.echo else ""
        counted = type(asked.logprobs) is int  # As in a completion, where even 0 turns them on.
        self._top = asked.top_logprobs or (asked.logprobs if counted else 0) or 0
        scored = True if counted or self._top else asked.logprobs
        self._options = options = options_for(asked, defaults.but(**entry.options), logprobs=scored)
        self._continues = prompts.continues(entry.prompt, options)
        if asked.tools or asked.tool_choice.mode == "required":
            messages = as_messages(entry.prompt)
            if options.system is not None:
                messages = with_system(messages, options.system)
            self._ids, self._tools = encode_with_tools(prompts, asked, messages, options)
        else:
            self._ids, self._tools = prompts.encode(entry.prompt, options), None

    def generation(self, pipeline: Pipeline) -> Generation:
        asked, options, grammar = self._asked, self._options, None
        shaped = asked.model_fields_set & {"response_format", "json_schema", "regex"}
        if self._tools or (shaped and not options.raw):
            grammar, _ = grammar_after(pipeline, self._ids, options, self._tools)
        scores_prompt = asked.echo and options.logprobs
        extras = Extras(grammar=grammar, top_logprobs=self._top, prompt_logprobs=scores_prompt)
        (self._made,) = generations(pipeline, asked, self._ids, self._continues, options, extras)
        return self._made

    def line(self, result: Result) -> Json:
        """The generation's result, with what only a request can ask for."""
        line: dict[str, Any] = result.as_dict() | {"text": self.echo + result.text}
        if self._top:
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
