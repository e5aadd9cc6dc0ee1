"""The frozen model acts out scripts, many at a time, and we keep what it thought."""

from collections.abc import Callable, Collection

import torch
from torch import Tensor

from selfspec.training.batch import Batch
from selfspec.training.scripts import Free, Script

TOP = 32  # How many of the model's likeliest tokens are kept for each position.


class Actor:
    """Follows one script."""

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


@torch.no_grad()
def write(
    batch: Batch, actors: list[Actor], length: int, seed: int, go_on: Callable[[], bool]
) -> dict[str, Tensor]:
    """One shard of [actors, positions, ...] tensors. `go_on` is asked after each position."""
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.tensor([next(actor.script) for actor in actors])
    steps = []
    for _ in range(length):
        logits, final = batch.step(tokens)
        top = logits.topk(min(TOP, logits.shape[-1]))
        logprobs, ids = (top.values - logits.logsumexp(-1, True)).cpu(), top.indices.cpu()
        noise = -torch.empty_like(logprobs).exponential_(generator=generator).log()
        chosen, reply = zip(*map(Actor.choose, actors, ids.tolist(), logprobs, noise), strict=True)
        steps.append((tokens.int(), ids.int(), logprobs.half(), torch.tensor(reply), final))
        tokens = torch.tensor(chosen)
        if not go_on():
            break
    columns = [torch.stack(column, 1) for column in zip(*steps, strict=True)]
    return dict(zip(("tokens", "top_ids", "top_logprobs", "reply", "final"), columns, strict=True))
