"""Planners fill each round's tree. These two are the simple ones: no draft, and a fixed chain."""

from collections.abc import Sequence

from selfspec.blocks.context import Tree
from selfspec.decoding.rules import Candidate, Rule
from selfspec.drafting.drafter import Drafter
from selfspec.drafting.lookup import Lookup


class Planner:
    """Plain decoding: every draft is empty."""

    def __init__(self, rule: Rule, drafter: Drafter | None = None, lookup: bool = False) -> None:
        self.rule, self.drafter, self.looks_up = rule, drafter, lookup
        self.lookup = Lookup([])

    def start(self, prompt: Sequence[int]) -> None:
        if self.looks_up:
            self.lookup = Lookup(prompt)
        if self.drafter:
            self.drafter.catch_up()

    def plan(self, tree: Tree, text: Sequence[int], room: int) -> dict[int, Candidate]:
        """Adds nodes at most `room` deep. Returns those that were drawn at random, by node."""
        return {}

    def verified(self, rows: int, context: int, seconds: float) -> None:
        """Hears what the verification cost."""

    def push(self, token: int) -> None:
        """Hears each token of the text."""
        if self.looks_up:
            self.lookup.push(token)


class ChainPlanner(Planner):
    """Drafts `length` tokens a round. Lookup alone stops where it finds no match."""

    def __init__(self, rule: Rule, drafter: Drafter | None, lookup: bool, length: int) -> None:
        super().__init__(rule, drafter, lookup)
        self.length = length

    def plan(self, tree: Tree, text: Sequence[int], room: int) -> dict[int, Candidate]:
        candidates, matches = {}, self.lookup.matches
        for node in range(min(self.length, room)):
            token, length, _ = (self.lookup.guesses(matches) or [(0, 0, 0.0)])[0]
            candidate = Candidate(token)
            if self.drafter:
                logits, ids = self.drafter.step(tree)[0].cpu().numpy(), self.drafter.ids
                if length < 4:
                    logits = self.rule.sampling.penalise(logits, [*text, *tree.tokens], ids)
                    candidate = self.rule.propose(logits, ids, len(text) + node)
            elif not length:
                break
            candidates[tree.add(node, candidate.token)] = candidate
            matches = self.lookup.extend(matches, candidate.token)
        return candidates
