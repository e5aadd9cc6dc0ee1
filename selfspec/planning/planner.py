"""Planners fill each round's tree. Here are the two simple ones; see also `tree_planner`."""

from collections.abc import Collection, Generator
from typing import Any

import numpy as np

from selfspec.blocks.tree import Tree
from selfspec.drafting.drafter import Drafter, Scores
from selfspec.drafting.lookup import Lookup
from selfspec.planning.costs import Costs
from selfspec.sampling.constraint import Constraint
from selfspec.sampling.rules import Candidate, Rule

# A plan yields the drafter that it needs a step of, and is sent the scores. The engine can then run
# the steps of many plans together.
Plan = Generator[Drafter, Scores, None]
TRUSTED_MATCH = 4  # In a chain, lookup overrules the drafter after a match of this many tokens.
FORCED = "grammar"  # The rung of a token that the grammar leaves no choice of.


def resume(plan: Plan, scores: Any = None) -> Drafter | None:
    """The drafter that the plan asks for next, if any."""
    try:
        return plan.send(scores)
    except StopIteration:
        return None


class Planner:
    """Plain decoding: every draft is empty. A planner serves one sequence."""

    costs: Costs | None = None  # If it wants to hear how long passes take.
    resting = False  # Whether it has left this round alone, and so wants to hear nothing of it.
    constraint: Constraint | None = None  # Its own copy of the text's.
    ends: Collection[int] = ()  # Tokens that end the text, so that nothing is drafted after them.

    def __init__(self, rule: Rule, drafter: Drafter | None = None, lookup: bool = False) -> None:
        self.rule, self.drafter, self.looks_up = rule, drafter, lookup
        self.drawn: dict[int, Candidate] = {}  # After nodes of the last plan: what to try first.

    def start(self, tokens: list[int]) -> None:
        """`tokens` is the sequence's own list, which will grow."""
        self.tokens, self.lookup = tokens, Lookup(tokens if self.looks_up else [])

    def plan(self, tree: Tree, room: int, batch_rows: int) -> Plan:
        """Adds nodes at most `room` deep. Without any drafts, the pass has `batch_rows` rows."""
        yield from ()

    def push(self, token: int) -> None:
        """Hears that the text has grown by `token`."""
        self.lookup.update()
        if self.constraint:
            self.constraint.push(token)

    def _adjusted(self, logits: np.ndarray, ids: np.ndarray, path: list[int]) -> np.ndarray:
        """A drafter's logits after the guesses in `path`, penalised and masked as the target's."""
        logits = self.rule.sampling.penalise(logits, self.tokens + path, ids)
        return self.constraint.mask(logits, ids, path) if self.constraint else logits


class ChainPlanner(Planner):
    """Drafts `length` tokens a round. Lookup alone stops where it finds no match."""

    def __init__(self, rule: Rule, drafter: Drafter | None, lookup: bool, length: int) -> None:
        super().__init__(rule, drafter, lookup)
        self.length = length

    def plan(self, tree: Tree, room: int, batch_rows: int) -> Plan:
        self.drawn, matches = {}, self.lookup.matches
        for node in range(min(self.length, room)):
            constraint, path = self.constraint, tree.tokens[1:]
            found = self.lookup.guesses(matches)
            found = [x for x in found if not constraint or constraint.allows(path, x[0])]
            token, length, _ = (found or [(0, 0, 0.0)])[0]
            candidate, rung = Candidate(token), "lookup"
            if constraint and (forced := constraint.forced(path)) is not None:
                candidate, rung = Candidate(forced), FORCED
            elif self.drafter:
                logits, ids = yield self.drafter
                if length < TRUSTED_MATCH:
                    row = self._adjusted(logits[-1], ids, path)
                    if np.isneginf(row.max()):
                        break
                    candidate = self.rule.propose(row, ids, len(self.tokens) + node)
                    rung = self.drafter.rung
            elif not length:
                break
            tree.add(node, candidate.token, rung)
            self.drawn[node] = candidate
            matches = self.lookup.extend(matches, candidate.token)
