"""What a client asks for, whichever API it speaks."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import msgspec

from selfspec.engine.generation import Tenant
from selfspec.options import Options

Json = dict[str, Any]
# What templates call it. The second is Granite's.
THINKING_SWITCHES = "enable_thinking", "thinking"


class Structure(NamedTuple):
    """With neither, the text is free."""

    json_schema: Json | None = None
    regex: str | None = None


@dataclass(frozen=True)
class Function:
    name: str
    description: str
    parameters: Json
    strict: bool = False


@dataclass(frozen=True)
class ToolRequest:
    functions: Sequence[Function] = ()
    mode: Literal["none", "auto", "required"] = "auto"
    allowed: Sequence[str] | None = None  # Which may be called, if not all.
    several: bool = True  # Whether a reply may hold more than one call.


@dataclass(frozen=True, kw_only=True)
class Request:
    """None, here and in `changes`, means the server's flag, or else the checkpoint's value."""

    model: str | None = None
    stream: bool = False
    n: int = 1
    changes: Json = field(default_factory=dict)  # To the server's `Options`.
    structure: Structure | None = None
    thinking: bool | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: dict[int, float] = field(default_factory=dict)
    ignore_eos: bool = False
    logprobs: bool = False
    top_logprobs: int = 0
    echo: bool = False
    return_drafts: bool = False
    cache_salt: str | None = None
    user: Any = None
    safety_identifier: Any = None  # OpenAI's newer name for that.

    @property
    def choices(self) -> int:
        return self.n

    def options(self, defaults: Options) -> Options:
        if self.thinking is not None:
            switches = dict.fromkeys(THINKING_SWITCHES, self.thinking)
            defaults = defaults.but(chat_template_kwargs=switches)
        options = defaults.but(**self.changes, logprobs=self.logprobs)
        return replace(options, **self.structure._asdict()) if self.structure else options

    def tenant(self, key: int | None) -> Tenant:
        """`key` is the number of its API key."""
        parts = key, self.cache_salt, self.user, self.safety_identifier
        named = key is not None or bool(self.cache_salt or self.user)
        return Tenant(hashlib.sha256(msgspec.json.encode(parts)).hexdigest(), recalls=named)


@dataclass(frozen=True, kw_only=True)
class ChatRequest(Request):
    messages: list[Json]  # As chat templates take them. See `text/messages.py`.
    tools: ToolRequest = ToolRequest()


@dataclass(frozen=True, kw_only=True)
class CompletionRequest(Request):
    prompts: list[str | list[int]]

    @property
    def choices(self) -> int:
        return self.n * len(self.prompts)
