"""OpenAI's /v1/chat/completions."""

from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from selfspec.serving.codecs.base import Frame, arguments_of, new_id
from selfspec.serving.codecs.fields import (
    Effort,
    FunctionFields,
    Many,
    OpenPart,
    Part,
    Small,
    Top,
    validated,
)
from selfspec.serving.codecs.openai import ChoicesBody, ChoicesCodec, scored_token
from selfspec.serving.errors import ApiError
from selfspec.serving.events import Drafts, Event, Reasoning, ScoredTokens, Text, Usage
from selfspec.serving.request import ChatRequest, Json, ToolRequest
from selfspec.serving.tool_formats.base import Call

EMPTY = {"role": "assistant", "content": ""}


class Tool(OpenPart):
    type: Literal["function"]
    function: FunctionFields


class ToolChoice(Part):
    """Each of the API's spellings comes to this."""

    mode: Literal["none", "auto", "required"] = "auto"
    tools: Many[Tool] | None = None  # Which may be called, if not all.
    once: bool = False


def _tool_choice(value: Any) -> Any:
    if isinstance(value, str):
        return {"mode": value}
    if isinstance(value, dict) and value.get("type") == "allowed_tools":
        return value.get("allowed_tools", ())
    return {"mode": "required", "tools": [value], "once": True}


class CalledFunction(OpenPart):
    name: str
    arguments: Any = "{}"


class ToolCall(OpenPart):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(OpenPart):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Any = None  # See `text/messages.py`.
    name: str | None = None
    refusal: str | None = Field(None, exclude=True)
    tool_calls: Many[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning")
    )

    def decode(self) -> Json:
        message = self.model_dump(exclude_none=True)
        if self.role == "assistant":
            message.setdefault("content", self.refusal or "")
        return message


class ChatSettings(ChoicesBody):
    top_logprobs: Top = 0
    tools: Small[Many[Tool]] = []
    tool_choice: Annotated[ToolChoice, BeforeValidator(_tool_choice)] = ToolChoice()
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    # The rest are not OpenAI's.
    chat_template_kwargs: Json | None = None
    continue_final_message: bool | None = None

    def request(self, messages: list[Json], logprobs: bool) -> ChatRequest:
        choice = self.tool_choice
        tools = ToolRequest(
            [tool.function.decode() for tool in self.tools],
            choice.mode,
            None if choice.tools is None else [tool.function.name for tool in choice.tools],
            several=self.parallel_tool_calls and not choice.once,
        )
        common = self.common(
            chat_template_kwargs=self.chat_template_kwargs,
            continue_final_message=self.continue_final_message,
        )
        return ChatRequest(
            messages=messages,
            tools=tools,
            thinking=None if self.reasoning_effort is None else self.reasoning_effort != "none",
            logprobs=logprobs,
            top_logprobs=self.top_logprobs,
            **common,
        )


class ChatBody(ChatSettings):
    messages: Many[Message] = Field(min_length=1)
    logprobs: bool = False


class ChatCodec(ChoicesCodec):
    id_prefix, objects = "chatcmpl-", ("chat.completion", "chat.completion.chunk")

    def __init__(self, body: Json, model: str) -> None:
        given = validated(body, ChatBody)
        if given.top_logprobs and not given.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
        self.request = given.request([x.decode() for x in given.messages], given.logprobs)
        super().__init__(given, model)
        self._calls = Counter[int]()  # How many each choice has made.

    def opening(self, usage: Usage) -> Iterator[Frame]:
        events: list[Event] = [Drafts([])] if self.request.return_drafts else []
        for index in range(self.request.n):
            yield self._frame(self._choice(index, events) | {"delta": EMPTY})

    def _content(self, index: int, events: list[Event]) -> Json:
        message: Json = {} if self.request.stream else EMPTY | {"refusal": None}
        fields: Json = {"delta" if self.request.stream else "message": message}
        for event in events:
            match event:
                case Reasoning(text):
                    message["reasoning_content"] = text
                case Text(text):
                    message["content"] = text
                case Call():
                    message.setdefault("tool_calls", []).append(self._call(index, event))
                case ScoredTokens(tokens, vocabulary):
                    scores = (scored_token(score, vocabulary) for score in tokens)
                    fields["logprobs"] = {"content": scores, "refusal": None}
        if "tool_calls" in message and message.get("content") == "":
            message["content"] = None
        return fields

    def _call(self, choice: int, call: Call) -> Json:
        place = {"index": self._calls[choice]} if self.request.stream else {}
        self._calls[choice] += 1
        function = {"name": call.name, "arguments": arguments_of(call)}
        return place | {"id": new_id("call_"), "type": "function", "function": function}
