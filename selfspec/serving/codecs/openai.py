"""What OpenAI's chat completions and completions share, and its body for errors."""

import time
from abc import abstractmethod
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from selfspec.serving.codecs.base import Codec, Frame, new_id
from selfspec.serving.codecs.fields import Body, Limit, OpenPart, Part, Small, Stops
from selfspec.serving.errors import ApiError
from selfspec.serving.events import Drafts, End, Event, Score, Usage, Vocabulary
from selfspec.serving.request import Json, Structure
from selfspec.serving.settings import MOST_CHOICES

HARMLESS = {
    "metadata",
    "store",
    "service_tier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prompt_cache_options",
}
ERROR_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}
FINISH_REASONS = {"stop": "stop", "calls": "tool_calls", "length": "length"}
DONE = "data: [DONE]\n\n"

Penalty = Annotated[float, Field(ge=-2, le=2)]
TokenId = Annotated[str, Field(pattern="^[0-9]{1,9}$")]
Biases = Annotated[dict[TokenId, Annotated[float, Field(ge=-100, le=100)]], Field(fail_fast=True)]


class StreamOptions(OpenPart):
    include_usage: bool = False


class NamedSchema(OpenPart):
    content: Small[Json] = Field(alias="schema")


class ResponseFormat(Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class ChoicesBody(Body):
    harmless = HARMLESS | {"prediction", "verbosity"}  # Hints, which only OpenAI's models take.
    off = {"best_of": 1, "suffix": "", "modalities": ["text"]}

    n: int = Field(1, ge=1, le=MOST_CHOICES)
    stream_options: StreamOptions = StreamOptions()
    max_tokens: Limit | None = None
    max_completion_tokens: Limit | None = None
    stop: Stops | None = None
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: Biases = {}
    response_format: ResponseFormat | None = None
    user: Any = None
    safety_identifier: Any = None
    # The rest are not OpenAI's.
    json_schema: Small[Json] | None = None
    regex: Small[str] | None = None
    return_drafts: bool = False

    def common(self, **changes: Any) -> Json:
        if self.return_drafts and not self.cache_salt:  # Guesses tell of the tenant's other texts.
            raise ApiError("return_drafts needs a cache_salt", "return_drafts")
        limit = (
            self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        )
        return super().common(max_new_tokens=limit, stop=self.stop, **changes) | {
            "n": self.n,
            "structure": self._structure(),
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "logit_bias": {int(token): bias for token, bias in self.logit_bias.items()},
            "return_drafts": self.return_drafts,
            "user": self.user,
            "safety_identifier": self.safety_identifier,
        }

    def _structure(self) -> Structure | None:
        wanted = self.response_format
        if wanted is None and self.json_schema is None and self.regex is None:
            return None
        if wanted is None or wanted.type == "text":
            return Structure(self.json_schema, self.regex)
        if self.json_schema is not None:
            raise ApiError("give response_format or json_schema, not both", "json_schema")
        if wanted.type == "json_object":
            return Structure({"type": "object"}, self.regex)
        if wanted.json_schema is None:
            raise ApiError("response_format needs its json_schema", "response_format.json_schema")
        return Structure(wanted.json_schema.content, self.regex)


class ChoicesCodec(Codec):
    """In a stream, a choice has one event for all the tokens that a round gave."""

    id_prefix: ClassVar[str]
    objects: ClassVar[tuple[str, str]]  # The API's names for a whole response, and for an event.

    def __init__(self, body: ChoicesBody, model: str) -> None:
        self._with_usage = body.stream_options.include_usage
        self._head: Json = {
            "id": new_id(self.id_prefix),
            "object": self.objects[body.stream],
            "created": int(time.time()),
            "model": model,
        }

    @abstractmethod
    def _content(self, index: int, events: list[Event]) -> Json:
        """The fields of a choice in which the two routes differ."""

    def whole(self, choices: Iterator[Iterator[Event]], usage: Usage) -> Json:
        written = (self._choice(index, list(events)) for index, events in enumerate(choices))
        return self._head | {"choices": written, "usage": _usage(usage)}

    def frames(self, choice: int, events: Iterator[Event]) -> Iterator[Frame]:
        if news := list(events):
            yield self._frame(self._choice(choice, news))

    def closing(self, usage: Usage) -> Iterator[Frame]:
        if self._with_usage:
            yield self._head | {"choices": [], "usage": _usage(usage)}
        yield DONE

    def keep_alive(self) -> list[Frame]:
        return [": keep-alive\n\n"]  # A comment, which clients pass over.

    def failure(self, error: ApiError) -> list[Frame]:
        return [error_body(error), DONE]

    def _frame(self, choice: Json) -> Json:
        frame = self._head | {"choices": iter([choice])}
        return frame | {"usage": None} if self._with_usage else frame

    def _choice(self, index: int, events: list[Event]) -> Json:
        choice = {"index": index, "logprobs": None, "finish_reason": None}
        fields: Json = self._content(index, events)
        for event in events:
            match event:
                case Drafts(chunks):
                    fields["drafts"] = ({"text": x.text, "source": x.rung} for x in chunks)
                case End(reason):
                    fields["finish_reason"] = FINISH_REASONS[reason]
        return choice | fields


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.new,
        "total_tokens": usage.prompt + usage.new,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
    }


def scored_token(score: Score, vocabulary: Vocabulary) -> Json:
    def described(token: int, logprob: float | None) -> Json:
        name, data = vocabulary[token]
        return {"token": name, "logprob": logprob, "bytes": list(data)}

    top = [described(*pair) for pair in score.top.items()]
    return described(score.token, score.logprob) | {"top_logprobs": top}


def error_body(error: ApiError) -> Json:
    kind = ERROR_TYPES.get(error.status, "invalid_request_error")
    return {
        "error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    }
