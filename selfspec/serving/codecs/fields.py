"""Checks a request's fields. Any that its API's codec does not know is refused."""

from typing import Annotated, Any, ClassVar, Literal, TypeVar

import msgspec
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from selfspec.options import SAMPLING
from selfspec.serving.errors import ApiError
from selfspec.serving.request import Function, Json
from selfspec.serving.settings import (
    LONGEST_STOP,
    MOST_FIELDS,
    MOST_SCHEMA_BYTES,
    MOST_STOPS,
    MOST_TOP_LOGPROBS,
)

# These bear on the text, in some API. They must not be lost unseen where ours has no such field.
MISPLACED = (
    "audio",
    "function_call",
    "input_examples",
    "input_schema",
    "inputSchema",
    "parameters",
    "reasoning_content",
    "schema",
    "tool_calls",
)


def _small(value: Any) -> Any:
    if len(msgspec.json.encode(value)) > MOST_SCHEMA_BYTES:
        raise ValueError(f"it is over {MOST_SCHEMA_BYTES >> 10} KiB")
    return value


def listed(value: Any) -> Any:
    """One text, or one list of token ids, is short for a list that holds it."""
    ids = isinstance(value, list) and value and isinstance(value[0], int)
    return [value] if ids or isinstance(value, str) else value


def parts(value: Any) -> Any:
    """Text is short for a list of one part."""
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


Item = TypeVar("Item")
Parsed = TypeVar("Parsed", bound=BaseModel)
Many = Annotated[list[Item], Field(fail_fast=True)]
OneOf = Annotated[Item, Field(discriminator="type")]
Small = Annotated[Item, BeforeValidator(_small)]
Stop = Annotated[str, Field(min_length=1, max_length=LONGEST_STOP)]
Stops = Annotated[Many[Stop], Field(max_length=MOST_STOPS), BeforeValidator(listed)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
Limit = Annotated[int, Field(ge=0)]
Top = Annotated[int, Field(ge=0, le=MOST_TOP_LOGPROBS)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


def validated(value: Json, kind: type[Parsed]) -> Parsed:
    try:
        return kind.model_validate(value)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
    param = ".".join(map(str, first["loc"]))[:100]
    if first["type"] == "extra_forbidden":
        raise ApiError(f"{param} is not supported", param, code="unsupported_parameter")
    if first["type"] == "union_tag_invalid":
        raise ApiError(f"{param}: the type {first['ctx']['tag']!r} is not supported", param)
    cause = first["msg"].removeprefix("Value error, ")
    raise ApiError(f"{param or 'the body'}: {cause}", param or None)


class Part(BaseModel):
    """A null is the same as a field that is left out."""

    model_config = ConfigDict(strict=True, extra="forbid")
    harmless: ClassVar[set[str]] = set()  # Fields with no bearing on the text.
    off: ClassVar[Json] = {}  # Those that have none at this value.

    @model_validator(mode="before")
    @classmethod
    def _given(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            raise ValueError("it must be an object")
        if len(value) > MOST_FIELDS:
            raise ValueError(f"it has more than {MOST_FIELDS} fields")
        return {
            name: x
            for name, x in value.items()
            if x is not None and name not in cls.harmless and (name, x) not in cls.off.items()
        }


class OpenPart(Part, extra="ignore"):
    """Clients put notes of their own in these, so only a `MISPLACED` field is refused."""

    @model_validator(mode="before")
    @classmethod
    def _none_misplaced(cls, value: Any) -> Any:
        for name in MISPLACED if isinstance(value, dict) else ():
            if value.get(name) not in (None, "", []) and not cls._has(name):
                raise ValueError(f"{name} is not supported here")
        return value

    @classmethod
    def _has(cls, name: str) -> bool:
        return any((x.alias or own) == name for own, x in cls.model_fields.items())


class FunctionFields(OpenPart):
    name: Name
    description: str = ""
    parameters: Json = {"type": "object", "properties": {}}
    strict: bool = False

    def decode(self) -> Function:
        return Function(self.name, self.description, self.parameters, self.strict)


class Body(Part):
    """What every API takes, as its own or as our addition."""

    model: str | None = None
    stream: bool = False
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = None
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    ignore_eos: bool = False
    cache_salt: str | None = Field(None, min_length=1)
    draft: Literal["auto", "none"] = "auto"

    def common(self, **changes: Any) -> Json:
        """Arguments for a `Request`, with further `changes` to the server's options."""
        changes |= {name: getattr(self, name) for name in SAMPLING}
        changes["top_k"] = 0 if self.top_k == -1 else self.top_k  # That is how vLLM turns it off.
        changes["seed"] = None if self.seed is None else self.seed % 2**64
        # "auto" is whatever the server's owner chose, so no client can have a drafter built.
        changes["draft"] = "none" if self.draft == "none" else None
        same = "model", "stream", "ignore_eos", "cache_salt"
        return {name: getattr(self, name) for name in same} | {"changes": changes}
