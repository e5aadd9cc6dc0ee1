"""What the two endpoints share: a request's options, and a generation for each of its choices."""

import hashlib
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, ClassVar

from selfspec.decoding.generation import Extras, Generation
from selfspec.decoding.logprobs import Logprob
from selfspec.decoding.results import Chunk
from selfspec.decoding.sampling import Bias
from selfspec.options import SAMPLING, Options
from selfspec.pipeline import Pipeline
from selfspec.serving.errors import ApiError
from selfspec.serving.protocol import GenerationRequest, Json


class Choice(ABC):
    """Writes a generation in the API's terms. Either method takes the chunks in their order."""

    id_prefix: ClassVar[str]
    objects: ClassVar[tuple[str, str]]  # The API's names for a whole response, and for an event.

    def __init__(self, pipeline: Pipeline, generation: Generation) -> None:
        self.generation, self._grammars, self._scored = generation, pipeline.grammars, 0

    @abstractmethod
    def event(self, chunks: list[Chunk]) -> Json | None:
        """For a stream: what some more chunks add, if anything."""

    @abstractmethod
    def whole(self, chunks: list[Chunk]) -> Json: ...

    def _logprobs(self, chunks: list[Chunk]) -> list[Logprob]:
        first = self._scored
        self._scored += sum(len(chunk.token_ids) for chunk in chunks)
        return self.generation.logprobs[first : self._scored]

    def _bytes(self, token: int) -> bytes:
        # llguidance marks special tokens with this byte, and so drops it.
        return self._grammars.index.decode_bytes([token]) or b"\xff"

    def _name(self, token: int) -> str:
        """OpenAI's way of writing a token that is not whole characters keeps them all distinct."""
        data = self._bytes(token)
        try:
            return data.decode()
        except UnicodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def finish_reason(chunks: list[Chunk]) -> str | None:
    return chunks[-1].result.finish_reason if chunks and chunks[-1].result else None


def options_for(asked: GenerationRequest, defaults: Options, **more: Any) -> Options:
    given = {name: getattr(asked, name) for name in (*SAMPLING, "stop")}
    given["top_k"] = asked.top_k and max(asked.top_k, 0)  # vLLM turns it off with -1.
    given["seed"] = asked.seed and asked.seed % 2**64
    limit = asked.max_tokens if asked.max_completion_tokens is None else asked.max_completion_tokens
    options = defaults.but(**given, **more, max_new_tokens=limit)
    if asked.response_format is None and asked.json_schema is None and asked.regex is None:
        return options
    return replace(options, json_schema=_schema(asked), regex=asked.regex)


def _schema(asked: GenerationRequest) -> Json | None:
    wanted = asked.response_format
    if wanted is None or wanted.type == "text":
        return asked.json_schema
    if asked.json_schema is not None:
        raise ApiError("give response_format or json_schema, not both", "json_schema")
    if wanted.type == "json_object":
        return {"type": "object"}
    if wanted.json_schema is None:
        raise ApiError("response_format needs its json_schema", "response_format.json_schema")
    return wanted.json_schema.content


def generations(
    pipeline: Pipeline, asked: GenerationRequest, ids: list[int], continues: bool,
    options: Options, extras: Extras,
) -> list[Generation]:  # fmt: skip
    """The `n` of one prompt."""
    logit_bias = {int(token): bias for token, bias in asked.logit_bias.items()}
    if max(logit_bias, default=0) >= (size := pipeline.model.vocabulary):
        raise ApiError(f"logit_bias has a token id outside 0 to {size - 1}", "logit_bias")
    biases = asked.presence_penalty, asked.frequency_penalty, logit_bias
    bias = Bias(len(ids), *biases) if any(biases) else None
    extras = replace(extras, bias=bias, ignore_eos=asked.ignore_eos)
    seeded = (options.but(seed=_seed(options.seed, number)) for number in range(asked.n))
    return [pipeline.generation(ids, continues, chosen, extras) for chosen in seeded]


def _seed(seed: int | None, choice: int) -> int | None:
    """A hash, because with a sum the requests for seeds 1 and 2 would share their choices."""
    if seed is None or choice == 0:
        return seed
    return int.from_bytes(hashlib.sha256(f"{seed} {choice}".encode()).digest()[:8])
