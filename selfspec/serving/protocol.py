"""The requests of OpenAI's API, as far as we implement them. Any other parameter is refused."""

import hashlib
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from selfspec.engine.generation import Tenant
from selfspec.serving.errors import ApiError
from selfspec.serving.settings import (
    LONGEST_STOP,
    MOST_CHOICES,
    MOST_SCHEMA_BYTES,
    MOST_STOPS,
    MOST_TOP_LOGPROBS,
)

# These have no bearing on the text. A prediction could only make it come sooner.
HARMLESS = {
    "metadata", "store", "service_tier", "prediction", "prompt_cache_key",
    "prompt_cache_retention", "prompt_cache_options",
}  # fmt: skip
# Nor have these, at the value that turns them off.
OFF = {"best_of": 1, "suffix": "", "modalities": ["text"], "verbosity": "medium"}


def _small(value: Any) -> Any:
    if len(msgspec.json.encode(value)) > MOST_SCHEMA_BYTES:
        raise ValueError(f"it is over {MOST_SCHEMA_BYTES >> 10} KiB")
    return value


def _listed(value: Any) -> Any:
    """One text, or one list of token ids, is short for a list that holds it."""
    ids = isinstance(value, list) and value and isinstance(value[0], int)
    return [value] if ids or isinstance(value, str) else value


Item = TypeVar("Item")
Parsed = TypeVar("Parsed", bound=BaseModel)
Many = Annotated[list[Item], Field(fail_fast=True)]
Small = Annotated[Item, BeforeValidator(_small)]
Json = dict[str, Any]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Stop = Annotated[str, Field(min_length=1, max_length=LONGEST_STOP)]
Stops = Annotated[Many[Stop], Field(max_length=MOST_STOPS), BeforeValidator(_listed)]
TokenId = Annotated[str, Field(pattern="^[0-9]{1,9}$")]


def validated(value: Json, kind: type[Parsed]) -> Parsed:
    try:
        return kind.model_validate(value)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
    param = ".".join(map(str, first["loc"]))[:100]
    if first["type"] == "extra_forbidden":
        raise ApiError(f"{param} is not supported", param, code="unsupported_parameter")
    raise ApiError(f"{param}: {first['msg'].removeprefix('Value error, ')}", param)


class Part(BaseModel):
    """A null is the same as a field that is left out."""

    model_config = ConfigDict(strict=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _given(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            raise ValueError("it must be an object")
        return {name: x for name, x in value.items() if x is not None and cls.heeds(name, x)}

    @classmethod
    def heeds(cls, name: str, value: Any) -> bool:
        return True


class OpenPart(Part, extra="ignore"):
    """Clients put notes of their own in these."""


class StreamOptions(OpenPart):
    include_usage: bool = False


class NamedSchema(OpenPart):
    content: Small[Json] = Field(alias="schema")


class ResponseFormat(Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class Function(OpenPart):
    name: str = Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")
    description: str = ""
    parameters: Json = {"type": "object", "properties": {}}
    strict: bool = False


class Tool(OpenPart):
    type: Literal["function"]
    function: Function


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
    content: Any = None  # See `messages.py`.
    name: str | None = None
    refusal: str | None = Field(None, exclude=True)
    function_call: None = None  # The old form of `tool_calls`, which must not be lost unseen.
    tool_calls: Many[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning")
    )


class GenerationRequest(Part):
    """None means the server's flag, or else the checkpoint's value."""

    model: str | None = None
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = Field(None, ge=0)
    max_completion_tokens: int | None = Field(None, ge=0)
    stop: Stops | None = None
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: Annotated[
        dict[TokenId, Annotated[float, Field(ge=-100, le=100)]], Field(fail_fast=True)
    ] = {}
    response_format: ResponseFormat | None = None
    user: Any = None
    safety_identifier: Any = None  # OpenAI's newer name for that.
    # The rest are not OpenAI's.
    cache_salt: str | None = Field(None, min_length=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = None
    json_schema: Small[Json] | None = None
    regex: Small[str] | None = None
    ignore_eos: bool = False

    @classmethod
    def heeds(cls, name: str, value: Any) -> bool:
        return name not in HARMLESS and (name, value) not in OFF.items()

    @property
    def choices(self) -> int:
        return self.n

    def tenant(self, key: int | None) -> Tenant:
        """`key` is the number of its API key."""
        parts = key, self.cache_salt, self.user, self.safety_identifier
        named = key is not None or bool(self.cache_salt or self.user)
        return Tenant(hashlib.sha256(msgspec.json.encode(parts)).hexdigest(), recalls=named)


class ChatSettings(GenerationRequest):
    top_logprobs: int = Field(0, ge=0, le=MOST_TOP_LOGPROBS)
    tools: Small[Many[Tool]] = []
    tool_choice: Annotated[ToolChoice, BeforeValidator(_tool_choice)] = ToolChoice()
    parallel_tool_calls: bool = True
    # The rest are not OpenAI's.
    chat_template_kwargs: Json | None = None
    continue_final_message: bool | None = None


class ChatRequest(ChatSettings):
    messages: Many[Message] = Field(min_length=1)
    logprobs: bool = False


class CompletionRequest(GenerationRequest):
    prompt: Annotated[
        Many[str | Many[int]],
        Field(min_length=1, max_length=MOST_CHOICES),
        BeforeValidator(_listed),
    ]
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MOST_TOP_LOGPROBS)

    @property
    def choices(self) -> int:
        return self.n * len(self.prompt)
