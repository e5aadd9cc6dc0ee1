"""From a request of either route to its options, and a generation for each of its choices."""

import hashlib
from dataclasses import replace
from typing import Any

from selfspec.engine.generation import Extras, Generation
from selfspec.options import SAMPLING, Options
from selfspec.pipeline import Pipeline
from selfspec.sampling.sampling import Bias
from selfspec.serving.errors import ApiError
from selfspec.serving.protocol import GenerationRequest, Json


def options_for(asked: GenerationRequest, defaults: Options, **more: Any) -> Options:
    given = {name: getattr(asked, name) for name in (*SAMPLING, "stop")}
    given["top_k"] = 0 if asked.top_k == -1 else asked.top_k  # That is how vLLM turns it off.
    given["seed"] = None if asked.seed is None else asked.seed % 2**64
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
