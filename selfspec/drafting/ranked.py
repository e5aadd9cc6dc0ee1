"""A drafter as a source: its likeliest tokens, picked by rank."""

import math

import numpy as np

from selfspec.drafting.source import Estimates, Guesses, Proposals, SteppingSource
from selfspec.drafting.tree import DraftTree, Node

LEAST = 0.02  # A less likely guess is almost never worth a row.


class Ranked(SteppingSource):
    def propose(self, tree: DraftTree, node: Node) -> Proposals:
        context, scores = self.context, (yield from tree.step(self.drafter))
        if not tree.has_time():
            return []
        logits = context.adjusted(tree.logits(scores, node), scores.ids, node.path)
        forecast = context.rule.forecast(logits, scores.ids, len(context.tokens) + len(node.path))
        return [Guesses(likeliest(forecast, scores.ids))]


def likeliest(scores: np.ndarray, ids: np.ndarray) -> Estimates:
    """The top of a softmax, best first. It is empty if the scores are not finite."""
    first = int(scores.argmax())
    if not math.isfinite(top := scores.item(first)):
        return {}
    weights = np.exp(scores - top)
    total = np.add.reduce(weights).item() + 1e-3  # No drafter is ever certain.
    (likely,) = (weights > LEAST * total).nonzero()
    best = sorted(likely.tolist(), key=weights.item, reverse=True) or [first]
    return {ids.item(x): weights.item(x) / total for x in best}
