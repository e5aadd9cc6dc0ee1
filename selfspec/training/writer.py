"""The frozen model writes texts from scripts, many at a time, and we keep what it predicted."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from selfspec.engine.sequence import Sequence
from selfspec.options import Options
from selfspec.pipeline import Pipeline
from selfspec.training.scripts import Free, Script

UNDRAFTED = Options(draft="none")  # So many texts fill a pass without any guesses.
TOP = 32  # How many of the model's likeliest tokens are kept for each position.


class ScriptedSampler:
    """Chooses the tokens of one text, as its script says."""

    def __init__(self, script: Script, ends: Collection[int]) -> None:
        self.script = script
        self.ends = ends
        self.free: Free | None = None
        self.written = 0

    def choose(self, ids: list[int], logprobs: Tensor, noise: Tensor) -> tuple[int, bool]:
        """The next token, given the likeliest ones, and whether its position is in a reply."""
        reply = False
        while True:
            if self.free and self.written < self.free.most:
                reply = self.free.reply
                order = (logprobs / self.free.temperature + noise).argsort(descending=True)
                for rank in order.tolist():
                    if ids[rank] not in self.ends:
                        self.written += 1
                        return ids[rank], reply
                    if self.written >= self.free.least:
                        break
            cue = next(self.script)
            self.free, self.written = cue if isinstance(cue, Free) else None, 0
            if isinstance(cue, int):
                return cue, reply


def write(
    pipeline: Pipeline, samplers: list[ScriptedSampler], length: int, seed: int,
    go_on: Callable[[], bool],
) -> dict[str, Tensor]:  # fmt: skip
    """One shard of [texts, positions, ...] tensors. `go_on` is asked after each position."""
    generator, count = torch.Generator().manual_seed(seed), len(samplers)
    tokens: Any = [next(sampler.script) for sampler in samplers]
    sequences, steps = list[Sequence](), []
    try:
        for _ in range(length):
            _extend(pipeline, sequences, tokens, length)
            found = torch.from_numpy(np.stack(pipeline.engine.await_logits(sequences)))
            final = torch.from_numpy(np.stack([x.final_state() for x in sequences]))
            logits, final = found.expand(count, -1), final.half().expand(count, -1)
            top = logits.topk(min(TOP, logits.shape[-1]))
            logprobs, ids = top.values - logits.logsumexp(-1, True), top.indices
            noise = -torch.empty_like(logprobs).exponential_(generator=generator).log()
            choices = map(ScriptedSampler.choose, samplers, ids.tolist(), logprobs, noise)
            read, (tokens, reply) = tokens, zip(*choices, strict=True)
            steps.append(
                (torch.tensor(read).int(), ids.int(), logprobs.half(), torch.tensor(reply), final)
            )
            if not go_on():
                break
    finally:
        for sequence in sequences:
            sequence.cancel()
        pipeline.engine.forget()
    columns = [torch.stack(column, 1) for column in zip(*steps, strict=True)]
    return dict(zip(("tokens", "top_ids", "top_logprobs", "reply", "final"), columns, strict=True))


def _extend(pipeline: Pipeline, sequences: list[Sequence], tokens: Any, length: int) -> None:
    """Gives each text its token. Until the texts part, one sequence stands for them all."""
    common = sequences[0].tokens.copy() if sequences else []
    needed = 1 if len(sequences) <= 1 and len(set(tokens)) == 1 else len(tokens)
    for sequence, token in zip(sequences, tokens, strict=False):
        sequence.push(token)
    for token in tokens[len(sequences) : needed]:
        sequences.append(pipeline.add_sequence([*common, token], length, UNDRAFTED, len(tokens)))
