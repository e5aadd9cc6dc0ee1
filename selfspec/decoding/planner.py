"""Planners fill each round's tree. Here are the two simple ones; see also `tree_planner`."""

from collections.abc import Generator
from typing import Any

from selfspec.blocks.tree import Tree
from selfspec.decoding.costs import Costs
from selfspec.decoding.rules import Candidate, Rule
from selfspec.drafting.drafter import Drafter, Scores
from selfspec.drafting.lookup import Lookup

# A plan yields to ask for a step of its drafter, and is sent the scores. The engine can then run
# the steps of many plans together.
Plan = Generator[None, Scores, None]
TRUSTED_MATCH = 4  # In a chain, lookup overrules the drafter after a match of this many tokens.


def resume(plan: Plan, scores: Any = None) -> bool:
    """Whether the plan asks for another step of its drafter."""
    try:
        plan.send(scores)
    except StopIteration:
        return False
    return True


class Planner:
    """Plain decoding: every draft is empty. A planner serves one sequence."""

    costs: Costs | None = None  # If it wants to hear how long passes take.

    def __init__(self, rule: Rule, drafter: Drafter | None = None, lookup: bool = False) -> None:
        self.rule, self.drafter, self.looks_up = rule, drafter, lookup
        self.drawn: dict[int, Candidate] = {}  # The last plan's nodes that were drawn at random.

    def start(self, tokens: list[int]) -> None:
        """`tokens` is the sequence's own list, which will grow."""
        self.tokens, self.lookup = tokens, Lookup(tokens if self.looks_up else [])

    def plan(self, tree: Tree, room: int, batch_rows: int) -> Plan:
        """Adds nodes at most `room` deep. Without any drafts, the pass has `batch_rows` rows."""
        yield from ()

    def push(self, token: int) -> None:
        """Hears that the text has grown by `token`."""
        self.lookup.update()


class ChainPlanner(Planner):
    """Drafts `length` tokens a round. Lookup alone stops where it finds no match."""

    def __init__(self, rule: Rule, drafter: Drafter | None, lookup: bool, length: int) -> None:
        super().__init__(rule, drafter, lookup)
        self.length = length

    def plan(self, tree: Tree, room: int, batch_rows: int) -> Plan:
        self.drawn, matches = {}, self.lookup.matches
        for node in range(min(self.length, room)):
            token, length, _ = (self.lookup.guesses(matches) or [(0, 0, 0.0)])[0]
            candidate = Candidate(token)
            if self.drafter:
                logits, ids = yield
                if length < TRUSTED_MATCH:
                    row = self.rule.sampling.penalise(logits[0], [*self.tokens, *tree.tokens], ids)
                    candidate = self.rule.propose(row, ids, len(self.tokens) + node)
            elif not length:
                break
            self.drawn[tree.add(node, candidate.token)] = candidate
            matches = self.lookup.extend(matches, candidate.token)
