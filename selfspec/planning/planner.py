"""A planner fills each round's tree. Here are the two simple ones; see also `tree_planner`."""

from collections.abc import Generator, Sequence
from typing import Any

import numpy as np

from selfspec.drafting.drafter import Drafter, Scores
from selfspec.drafting.source import Context, Source
from selfspec.drafting.tree import DraftTree, Node, Path
from selfspec.planning.costs import Costs

# A plan yields the drafter that it needs a step of, and is sent the scores. The engine can then run
# the steps of many plans together.
Plan = Generator[Drafter, Scores, None]
TRUSTED = 0.6  # In a chain, a free guess with this estimate overrules the drafter.


def resume(plan: Plan, scores: Any = None) -> Drafter | None:
    """The drafter that the plan asks for next, if any."""
    try:
        return plan.send(scores)
    except StopIteration:
        return None


class Planner:
    """Plain decoding: every draft is empty. A planner serves one text."""

    resting = False  # Whether its next draft will be empty, so that it will ask no source.
    costs: Costs | None = None  # If it wants to hear how long this round's runs take.

    def __init__(self, context: Context, free: Sequence[Source] = ()) -> None:
        self.context, self.free = context, free

    def plan(self, tree: DraftTree) -> Plan:
        """Gives rows to the guesses that the next pass should verify."""
        yield from ()

    def observe(self, node: Node, token: int) -> None:
        """Hears that the text reached `node`, and went on with `token`."""


class ChainPlanner(Planner):
    """Drafts `length` tokens a round. Without a drafter, it stops where no source has a guess."""

    def __init__(
        self, context: Context, free: list[Source], drafter: Drafter | None, length: int
    ) -> None:
        super().__init__(context, free)
        self.drafter, self.length = drafter, length

    def plan(self, tree: DraftTree) -> Plan:
        context, node = self.context, tree.root
        for depth in range(min(self.length, tree.room)):
            if not tree.has_time():
                return
            estimate, token, source = self._free_guess(node.path)
            if self.drafter and estimate < 1:
                scores = yield from tree.step(self.drafter)
                if estimate < TRUSTED:
                    logits = context.adjusted(tree.logits(scores, node), scores.ids, node.path)
                    if not np.isfinite(logits.max()):
                        return
                    position = len(context.tokens) + depth
                    node.drawn = context.rule.propose(logits, scores.ids, position)
                    token, source = node.drawn.token, self.drafter.name
            elif not estimate:
                return
            node.children = [node.child(token, source)]
            tree.place(node := node.children[0])

    def _free_guess(self, path: Path) -> tuple[float, int, str]:
        found = (
            (estimate, token, source.name)
            for source in self.free
            for token, estimate in self.context.allowed(source.propose(path), path).items()
        )
        return max(found, default=(0.0, 0, ""))
