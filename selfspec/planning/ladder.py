"""The ladder: cheaper sources guess for the rounded copy, which guesses for the target."""

from itertools import pairwise

import numpy as np

from selfspec.drafting.drafter import Drafter, Scores
from selfspec.drafting.ranked import likeliest
from selfspec.drafting.source import Guesses, Proposals, SteppingSource
from selfspec.drafting.tree import DraftTree, Node
from selfspec.planning.tree_planner import TreePlanner

TAIL = 12  # Tokens whose logits are this far below the best, at temperature 1, are never drawn.


class Ladder(SteppingSource):
    """Has its own planner draft for the copy, and offers the path that the copy accepts."""

    def __init__(self, copy: Drafter, below: TreePlanner) -> None:
        super().__init__(below.context, copy)
        self.below = below

    def propose(self, tree: DraftTree, start: Node) -> Proposals:
        start.children = None  # The planner below weighs guesses in its own way.
        for guess in (yield from self.below.grow(tree, start)):
            if guess.row is None:
                tree.place(guess)
        scores = yield from tree.step(self.drafter)

        node: Node | None = start
        path: dict[Node, Guesses] = {}
        while node and node.row is not None and (guesses := self._guess(scores, tree, node)):
            path[node] = guesses
            token = next(iter(guesses.estimates))
            self.below.observe(node, token)
            node = node.find(token)

        # Of the guesses from below, only those that the copy accepted stay in the draft.
        for node in start, *path:
            node.children = []
        for parent, child in pairwise(path):
            parent.children = [child]
        return list(path.values())

    def _guess(self, scores: Scores, tree: DraftTree, node: Node) -> Guesses | None:
        context = self.context
        if self.below.is_last(node):
            return None
        logits = context.adjusted(tree.logits(scores, node), scores.ids, node.path)
        top = logits[logits.argmax()]
        if not np.isfinite(top):
            return None
        # Any q is exact, and one over a few tokens is far quicker to draw from.
        (near,) = (logits > top - TAIL * max(context.rule.sampling.temperature, 1)).nonzero()
        position, ids = len(context.tokens) + len(node.path), scores.ids[near]
        drawn, forecast = context.rule.imitate(logits[near], ids, position)
        # The path follows the first guess, so that is the drawn token, even if it is unlikely.
        return Guesses({drawn.token: 0.5} | likeliest(forecast, ids), drawn)
