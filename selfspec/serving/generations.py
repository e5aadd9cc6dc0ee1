"""A generation for each choice of a prompt."""

import hashlib
from dataclasses import replace
from typing import NamedTuple

from selfspec.engine.generation import Extras, Generation
from selfspec.options import Options
from selfspec.pipeline import Pipeline
from selfspec.sampling.sampling import Bias
from selfspec.serving.errors import ApiError
from selfspec.serving.request import Request
from selfspec.text.prompts import Prompt


class EncodedPrompt(NamedTuple):
    """The `ids`, with what `PromptFormat.encode` made them from."""

    ids: list[int]
    source: Prompt
    options: Options
    escaped: bool = False


def generations(
    pipeline: Pipeline, asked: Request, prompt: EncodedPrompt, extras: Extras
) -> list[Generation]:
    ids, source, options, _ = prompt
    if max(asked.logit_bias, default=0) >= (size := pipeline.model.vocabulary):
        raise ApiError(f"logit_bias has a token id outside 0 to {size - 1}", "logit_bias")
    biases = asked.presence_penalty, asked.frequency_penalty, asked.logit_bias
    bias = Bias(len(ids), *biases) if any(biases) else None
    extras = replace(
        extras,
        bias=bias,
        ignore_eos=asked.ignore_eos,
        top_logprobs=asked.top_logprobs,
        prompt_logprobs=asked.logprobs and asked.echo,
    )
    seeded = (options.but(seed=_seed(options.seed, number)) for number in range(asked.n))
    continues, landmarks = pipeline.prompts.continues(source, options), pipeline.landmarks(*prompt)
    made = [pipeline.generation(ids, continues, chosen, extras) for chosen in seeded]
    for generation in made:
        generation.landmarks = landmarks
    return made


def _seed(seed: int | None, choice: int) -> int | None:
    """A hash, because with a sum the requests for seeds 1 and 2 would share their choices."""
    if seed is None or choice == 0:
        return seed
    return int.from_bytes(hashlib.sha256(f"{seed} {choice}".encode()).digest()[:8])
