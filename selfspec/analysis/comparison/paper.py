"""The protocol of arXiv 2605.01106: one round at the end of a prompt that the draft reads alone."""

from collections.abc import Sequence

import numpy as np
import torch

from selfspec.analysis.comparison.tally import Tally
from selfspec.blocks.context import Context, Tree
from selfspec.blocks.model import Model, Route
from selfspec.decoding.rules import Rule

LONGEST = 512  # Prompts are cut here.


class Reader:
    """A network that has read a prompt into a state of its own."""

    def __init__(self, model: Model, route: Route, prompt: Sequence[int]) -> None:
        self.model, self.prompt = model, prompt
        self.context = Context(model, route, upper=())
        self.final = torch.cat(list(self.context.read(prompt)))

    def logits(self, tree: Tree | None = None) -> np.ndarray:
        """After the prompt, or after the last node of a chain on top of it."""
        final = self.final if tree is None else self.context.run(tree)
        scores: np.ndarray = self.model.lm_head.scores(final[-1:])[0].cpu().numpy()
        return scores


def accepted_prefix(target: Reader, draft: Reader, rule: Rule, k: int) -> int:
    """How many of k proposals are accepted. End tokens are tokens like any other.

    Proposals after a rejection change nothing, so are not made; and the answer for a smaller k
    is this one, capped.
    """
    ids = np.arange(target.model.vocabulary)
    chains: list[Tree] = []
    for length in range(k):
        p, q = (x.logits(chains[i] if chains else None) for i, x in enumerate((target, draft)))
        candidate = rule.propose(q, ids, length)
        if rule.choose(p, length, [candidate]) != candidate.token:
            return length
        for chain in chains:
            chain.add(length - 1, candidate.token)
        chains = chains or [Tree(candidate.token), Tree(candidate.token)]
    return k


def divergence(target: Reader, draft: Reader) -> Tally:
    """Over the prompt's own positions, at temperature 1."""
    count, sums = len(target.prompt) - 1, torch.zeros(3)
    for rows in torch.arange(count).split(32) if count else ():
        p, q = (x.model.lm_head.scores(x.final[rows]).log_softmax(1).cpu() for x in (target, draft))
        following = torch.tensor(target.prompt)[rows + 1, None]
        sums[0] += (p.argmax(1) == q.argmax(1)).sum()
        sums[1] += (p.exp() - q.exp()).abs().sum() / 2
        sums[2] += (p - q).gather(1, following).sum()
    names = "top1_agreement", "tv_distance", "log_perplexity_ratio"
    return {name: (total, count) for name, total in zip(names, sums.tolist(), strict=True)}
