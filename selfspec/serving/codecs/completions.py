"""OpenAI's /v1/completions."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from selfspec.serving.codecs.fields import Many, Top, listed, validated
from selfspec.serving.codecs.openai import ChoicesBody, ChoicesCodec
from selfspec.serving.errors import ApiError
from selfspec.serving.events import Event, Score, ScoredTokens, Text, Vocabulary
from selfspec.serving.request import CompletionRequest, Json
from selfspec.serving.settings import MOST_CHOICES


class CompletionBody(ChoicesBody):
    prompt: Annotated[
        Many[str | Many[int]], Field(min_length=1, max_length=MOST_CHOICES), BeforeValidator(listed)
    ]
    echo: bool = False
    logprobs: Top | None = None


class CompletionCodec(ChoicesCodec):
    id_prefix, objects = "cmpl-", ("text_completion", "text_completion")

    def __init__(self, body: Json, model: str) -> None:
        given = validated(body, CompletionBody)
        self.request = CompletionRequest(
            prompts=given.prompt,
            echo=given.echo,
            logprobs=given.logprobs is not None,
            top_logprobs=given.logprobs or 0,
            **given.common(),
        )
        if self.request.choices > MOST_CHOICES:
            raise ApiError(f"the prompts times n may be {MOST_CHOICES} at most", "n")
        super().__init__(given, model)

    def _content(self, index: int, events: list[Event]) -> Json:
        fields: Json = {}
        for event in events:
            match event:
                case Text(text):
                    fields["text"] = text
                case ScoredTokens(tokens, vocabulary):
                    fields["logprobs"] = {
                        "tokens": [vocabulary[x.token].name for x in tokens],
                        "token_logprobs": [x.logprob for x in tokens],
                        "top_logprobs": (_top(x, vocabulary) for x in tokens),
                        "text_offset": [x.offset for x in tokens],
                    }
        return fields


def _top(score: Score, vocabulary: Vocabulary) -> dict[str, float] | None:
    """The token itself is always among them. If two are spelled alike, the likelier stays."""
    if score.logprob is None:
        return None
    found: dict[str, float] = {}
    for token, value in (*score.top.items(), (score.token, score.logprob)):
        found.setdefault(vocabulary[token].name, value)
    return found
