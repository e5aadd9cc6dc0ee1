"""The one decoding loop, and what it yields."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

from selfspec.blocks.context import Context
from selfspec.decoding.planner import Planner
from selfspec.decoding.speculator import Speculator
from selfspec.decoding.stats import Stats
from selfspec.decoding.text import TextStream
from selfspec.errors import SelfspecError


@dataclass(frozen=True)
class Result:
    text: str  # Ends before a stop string.
    token_ids: list[int]  # New tokens only, with the end token if one came.
    finish_reason: str  # "stop" or "length".
    stats: Stats
    logprobs: list[float] | None = None  # The target's own, before any penalty or temperature.

    def as_dict(self) -> dict[str, Any]:
        fields = vars(self) | {"stats": self.stats.as_dict()}
        return {name: value for name, value in fields.items() if value is not None}


class Chunk(str):
    """The text that one token completed, which may be none. The last chunk has the `result`."""

    token_ids: tuple[int, ...] = ()
    origin: str = "plain"
    result: Result | None = None

    @property
    def text(self) -> str:
        return str(self)


def decode(
    context: Context,
    planner: Planner,
    prompt: list[int],
    max_new_tokens: int,
    ends: Collection[int],
    stream: TextStream,
    logprobs: bool = False,
) -> Iterator[Chunk]:
    if max_new_tokens == 0:
        chunk = Chunk()
        chunk.result = Result("", [], "length", Stats(len(prompt)), [] if logprobs else None)
        yield chunk
        return
    began, rule = perf_counter(), planner.rule
    limit = min(len(prompt) + max_new_tokens, context.model.context)
    speculator = Speculator(context, planner, prompt, limit)
    text, stats = speculator.text, speculator.stats
    pieces: list[str] = []
    scores: list[float] = []
    while True:
        logits, candidates = speculator.peek()
        if not np.isfinite(logits.max()):
            raise SelfspecError("the model gave NaN or infinite logits; its weights may be damaged")
        token = rule.choose(rule.sampling.penalise(logits, text), len(text), candidates)
        origin = speculator.push(token)
        if logprobs:
            shifted = logits - logits.max()
            scores.append(float(shifted[token] - np.log(np.exp(shifted).sum())))
        piece = "" if token in ends else stream.push(token)
        last = token in ends or stream.stopped or len(text) == limit
        pieces.append(piece + stream.close() if last else piece)

        elapsed = perf_counter() - began
        stats.prefill_seconds = stats.prefill_seconds or elapsed
        stats.decode_seconds = elapsed - stats.prefill_seconds
        chunk = Chunk(pieces[-1])
        chunk.token_ids, chunk.origin = (token,), origin
        if last:
            reason = "stop" if token in ends or stream.stopped else "length"
            new = text[len(prompt) :]
            chunk.result = Result("".join(pieces), new, reason, stats, scores if logprobs else None)
        yield chunk
        if last:
            return
