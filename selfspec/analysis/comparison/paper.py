"""The protocol of arXiv 2605.01106: one round at the end of a prompt that the draft reads alone."""

from collections.abc import Sequence

import numpy as np
import torch

from selfspec.analysis.comparison.tally import Tally
from selfspec.blocks.model import Embedding, Model, Route
from selfspec.blocks.runner import Runner
from selfspec.blocks.tree import Tree
from selfspec.drafting.layer_skip import LayerSkip
from selfspec.planning.drafts import Draft
from selfspec.sampling.rules import Rule

LONGEST = 512  # Prompts are cut here.


class Reader:
    """A network that has read a prompt into a state of its own."""

    def __init__(
        self, model: Model, route: Route, lm_head: Embedding, prompt: Sequence[int]
    ) -> None:
        self.model, self.lm_head, self.prompt = model, lm_head, prompt
        self.runner = Runner(model, route, upper=())
        self.state = self.runner.new_state(len(prompt))
        self.final = np.concatenate(list(self.runner.read(self.state, prompt)))

    def logits(self, after: Sequence[int] = ()) -> np.ndarray:
        """Of what follows the prompt and the tokens `after` it."""
        if not after:
            return self.prompt_logits(slice(-1, None))[0].numpy()
        self.runner.run([tree := Tree.chain(self.state, after)])
        return self.runner.logits([tree.rows(len(tree) - 1)], self.lm_head)[0][0]

    def prompt_logits(self, positions: slice) -> torch.Tensor:
        final = self.model.backend.vector(self.final[positions])
        return torch.from_numpy(self.lm_head.scores(final))


def reader_for(draft: Draft, prompt: Sequence[int]) -> Reader | None:
    """None for a head or lookup, which are not the model's own branches."""
    drafter = draft.drafter
    if not isinstance(drafter, LayerSkip):
        return None
    runner = drafter.runner
    return Reader(runner.model, runner.lower + drafter.rest, drafter.lm_head, prompt)


def accepted_prefix(target: Reader, draft: Reader, rule: Rule, k: int) -> int:
    """How many of k proposals are accepted. End tokens are tokens like any other.

    Proposals after a rejection change nothing, so are not made; and the answer for a smaller k
    is this one, capped.
    """
    ids, accepted = np.arange(target.model.vocabulary), list[int]()
    for length in range(k):
        candidate = rule.propose(draft.logits(accepted), ids, length)
        if rule.choose(target.logits(accepted), length, [candidate]) != candidate.token:
            return length
        accepted.append(candidate.token)
    return k


def divergence(target: Reader, draft: Reader) -> Tally:
    """Over the prompt's own positions, at temperature 1."""
    count, sums = len(target.prompt) - 1, torch.zeros(3)
    for start in range(0, count, 32):
        rows = slice(start, min(start + 32, count))
        p, q = (x.prompt_logits(rows).log_softmax(1) for x in (target, draft))
        following = torch.tensor(target.prompt[1:])[rows, None]
        sums[0] += (p.argmax(1) == q.argmax(1)).sum()
        sums[1] += (p.exp() - q.exp()).abs().sum() / 2
        sums[2] += (p - q).gather(1, following).sum()
    names = "top1_agreement", "tv_distance", "log_perplexity_ratio"
    return {name: (total, count) for name, total in zip(names, sums.tolist(), strict=True)}
