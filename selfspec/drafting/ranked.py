"""A drafter as a source: its likeliest tokens, picked by rank."""

import numpy as np

from selfspec.drafting.source import Estimates, Guesses, Proposals, SteppingSource
from selfspec.drafting.tree import DraftTree, Node

CHILDREN = 5  # Later ones are almost never worth a row.
FAR_TAIL = 9  # Tokens whose logits are this far below the best have no weight worth summing.


class Ranked(SteppingSource):
    breadth = 3  # More rows would make the step itself dearer.

    def propose(self, tree: DraftTree, nodes: list[Node]) -> Proposals:
        scores, context, found = (yield self.drafter), self.context, []
        for node in nodes:
            logits = context.adjusted(scores.after(node, tree), scores.ids, node.path)
            position = len(context.tokens) + len(node.path)
            forecast = context.rule.forecast(logits, scores.ids, position)
            found.append([Guesses(likeliest(forecast, scores.ids))])
        return found


def likeliest(scores: np.ndarray, ids: np.ndarray) -> Estimates:
    """The top few of a softmax. There are none if the scores are not finite."""
    top = scores.item(scores.argmax())
    (near,) = (scores > top - FAR_TAIL).nonzero()
    weights = np.exp(scores.take(near) - top)
    total = np.add.reduce(weights).item() + 1e-3  # No drafter is ever certain.
    best = weights.argsort()[: -CHILDREN - 1 : -1].tolist()
    return {ids.item(near.item(x)): weights.item(x) / total for x in best}
