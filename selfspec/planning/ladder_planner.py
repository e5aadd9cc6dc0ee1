"""The ladder: lookup and the exit guess for the rounded model, which guesses for the full one.

A round *climbs* some number of times. In each climb the lower rungs draft from the newest guess,
the rounded model scores their draft in one pass, and its choices are followed just as the target's
would be. The full model then verifies the guesses that are still likely, in a tree of their own.
"""

from collections.abc import Generator
from time import perf_counter

import numpy as np

from selfspec.blocks.tree import Tree
from selfspec.drafting.drafter import Drafter, Scores
from selfspec.kernels.rows import MAX_ROWS
from selfspec.planning.backoff import Backoff
from selfspec.planning.calibration import Doubt, Guess, likeliest
from selfspec.planning.costs import Costs
from selfspec.planning.tree_planner import DECAY, TreePlanner
from selfspec.sampling.rules import Candidate, Rule

CERTAIN = 0.85  # A looked-up guess this likely goes straight to the full model.
TAIL = 12  # Tokens whose logits are this far below the best, at temperature 1, are never guessed.


class LadderPlanner(TreePlanner):
    """Under `rejection`, a node's drawn guess is tried whatever it is, even if it gets no row. And
    a node's row is granted before its descendants are looked at. So no draw is used or dropped for
    what it turned out to be, which would bias the text.
    """

    def __init__(
        self, rule: Rule, drafter: Drafter | None, lookup: bool, costs: Costs, rounded: Drafter
    ) -> None:
        super().__init__(rule, drafter, lookup, costs)
        self.rounded, self.doubt, self.climbing = rounded, Doubt(), Backoff()
        self.below = TreePlanner(rule, drafter, lookup, costs.of_copy(rounded.cost))
        # What a climb has lately given, and cost.
        self.climb_tokens, self.climb_cost = 1.0, costs.step(rounded.cost)
        self.scored: dict[Guess, Candidate] = {}  # What the rounded model chose after each.

    def start(self, tokens: list[int]) -> None:
        super().start(tokens)
        self.below.tokens, self.below.lookup = self.tokens, self.lookup
        self.below.constraint, self.below.ends = self.constraint, self.ends

    def follow(self, token: int) -> None:
        if self.at not in self.scored:
            return super().follow(token)
        chosen, *_ = children = self._children(self.at)
        self.doubt.learn(chosen, token)
        self.recent_tokens += 1
        self.at = next((x for x in children if x.token == token and x.node is not None), None)
        self.climbing.gain(bool(self.at))

    def _grow(
        self, tree: Tree, root: Guess, room: int, batch_rows: int
    ) -> Generator[Drafter, Scores, float]:
        self.scored, self.drawn, path, spent = {}, {}, [root], 0.0
        going = True
        while going and self._worth_climbing(tree, path[-1], room, batch_rows):
            cost, going = yield from self._climb(tree, path, room, batch_rows)
            spent += cost
        if not spent:
            return (yield from super()._grow(tree, root, room, batch_rows))

        self.climbing.spend((spent + self.prices[len(path)]) / self.prices[1] - 1)
        self.idle = len(tree) - len(path)
        steps = (yield from self._draft(tree, path[-1], room, batch_rows)) if going else 0
        self.backoff.spend(steps / self.prices[1])

        tree.clear()
        for guess in {*path, *self.drafted} - {root}:
            guess.node = None
        self.idle = 0
        self._fill(tree, [root], room)
        self.drawn = {x.node: chosen for x, chosen in self.scored.items() if x.node is not None}
        return spent + steps

    def _worth_climbing(self, tree: Tree, tip: Guess, room: int, batch_rows: int) -> bool:
        most_rows, tokens = self.costs.most_rows, self.climb_tokens
        verifiable = tip.depth + 1 + self.below.costs.most_rows <= most_rows
        fits = len(tree) + 2 * most_rows <= MAX_ROWS  # This climb's nodes, and a last draft's.
        if tip.depth >= room or not verifiable or not fits:
            return False
        if self._known(self._forced_chain(tip, self.below.costs.cheap_rows)[-1]) >= CERTAIN:
            return False
        middle = (tokens + 1) / 2  # The climb's middle token stands for them all.
        gain = tip.path_probability * tokens * self.doubt.hit_rate**middle
        row = self._row(min(tip.depth + 1 + round(middle), most_rows))
        pays = gain > self.rate * self.climb_cost + tokens * row
        # A lone text's first climb is judged by its results, which keeps the estimates fresh.
        return pays if tip.depth else (pays or self._alone(batch_rows)) and self.climbing.awake()

    def _climb(
        self, tree: Tree, path: list[Guess], room: int, batch_rows: int
    ) -> Generator[Drafter, Scores, tuple[float, bool]]:
        """Extends `path`, whose last guess is the tree's last node, and returns the cost.

        It also tells whether each step had a token to choose. If not, the path has stopped short.
        """
        below, tip, first = self.below, path[-1], len(tree) - 1
        start = Guess(tip.token, tip.parent, depth=tip.depth, node=first)
        start.matches = self._matches(tip)
        spent = yield from below.plan_from(tree, start, room - 1, batch_rows)
        began = perf_counter()
        logits, ids = yield self.rounded
        rows, node = len(tree) - first, first
        while node < first + rows and (guess := self._choose(path[-1], logits[node - first], ids)):
            path.append(guess)
            below.follow(guess.token)
            guessed = [x for x in tree.children(node) if tree.tokens[x] == guess.token]
            guess.node = node = guessed[0] if guessed else tree.add(node, guess.token, guess.rung)
            guess.rung = tree.rungs[node]

        relative = below.prices[rows] / below.prices[1]
        if batch_rows == 1:
            seconds = perf_counter() - began
            below.costs.saw_verification([(rows, len(self.tokens))], seconds)
            self.costs.saw_step(self.rounded.cost, seconds / relative)
        cost = self.costs.step(self.rounded.cost) * (relative + spent / below.prices[1])
        self.climb_tokens += (1 - DECAY) * (path[-1].depth - tip.depth - self.climb_tokens)
        self.climb_cost += (1 - DECAY) * (cost - self.climb_cost)
        return cost, node == first + rows

    def _choose(self, parent: Guess, logits: np.ndarray, ids: np.ndarray) -> Guess | None:
        """Gives `parent` its children, and returns the rounded model's choice."""
        if self._is_last(parent):
            return None
        if forced := self._forced_chain(parent, 1)[1:]:
            self.scored[parent] = Candidate(forced[0].token)
            return forced[0]
        sampling, logits = self.rule.sampling, self._adjusted(logits, ids, parent.path)
        if not np.isfinite(logits.max()):
            return None
        # Any q is exact, and one over a few tokens is far quicker to draw from.
        near = (logits - logits.max()) * (1 / max(sampling.temperature, 1)) > -TAIL
        logits, ids = logits[near], ids[near]
        chosen, forecast = self.rule.imitate(logits, ids, len(self.tokens) + parent.depth)
        self.scored[parent] = chosen
        parent.children = self.doubt.children(parent, chosen.token, likeliest(forecast, ids))
        for child in parent.children:
            child.rung = self.rounded.rung
        return parent.children[0]
