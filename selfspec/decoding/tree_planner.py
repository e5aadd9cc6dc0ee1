"""The adaptive planner: each round drafts as much as pays, and no more.

A row or a draft step takes time, and in that time ordinary rounds would have given some tokens.
So it is taken only if it is expected to give more tokens than that.
"""

import heapq
from collections.abc import Generator
from itertools import count
from time import perf_counter

import numpy as np

from selfspec.blocks.tree import Tree
from selfspec.decoding.backoff import Backoff
from selfspec.decoding.calibration import Calibrator, Guess
from selfspec.decoding.costs import Costs
from selfspec.decoding.planner import Plan, Planner
from selfspec.decoding.rules import Rule
from selfspec.drafting.drafter import Drafter, Scores
from selfspec.drafting.lookup import Matches

CHILDREN = 5  # Of each node that the drafter expands. Later ones are almost never worth a row.
FAR_TAIL = 9  # Tokens whose logits are this far below the best have no weight worth summing.
BREADTH = 3  # Nodes expanded in one step. More rows would make the step itself dearer.
SURE = 0.7  # A looked-up guess this likely leaves the drafter little to add.
LEAST_ROW = 0.1  # Even a cheap row is worth these tokens, since another guess would have taken it.
DEAR_ROW = 0.5  # In a batch whose rows cost these tokens, too few guesses would pay for a step.
SHARED_CREDIT = 0.25  # The drafter's, for a hit that lookup had too, or that got no row.
DECAY = 0.95  # Of running means, which so cover about 20 rounds or steps.
FIRST_TOKENS, FIRST_COST = 6.0, 4.0  # Before any round, as if four had given 1.5 tokens each.
FIRST_HIT_RATE = 0.6  # About that of a trained head.


class TreePlanner(Planner):
    """Grows the tree that gives the most tokens for its cost.

    Every node is picked by rank, not drawn, so its q is one-hot and it may be left out freely.
    """

    costs: Costs

    def __init__(self, rule: Rule, drafter: Drafter | None, lookup: bool, costs: Costs) -> None:
        super().__init__(rule, drafter, lookup)
        self.costs, self.calibrator, self.backoff = costs, Calibrator(), Backoff()
        self.recent_tokens, self.recent_cost = FIRST_TOKENS, FIRST_COST
        self.hit_rate = FIRST_HIT_RATE  # How often a step's two best guesses hold the next token.
        self.prices: list[float] = []  # Of this round's verification, by its number of rows.
        self.rate = 0.0  # The tokens that a unit of cost has lately given.
        self.at: Guess | None = None  # How far the text has followed the last plan.
        self.drafted: dict[Guess, dict[int, float]] = {}

    def plan(self, tree: Tree, room: int, batch_rows: int) -> Plan:
        self.at = root = Guess(tree.tokens[0], node=0, matches=self.lookup.matches)
        self.drafted = {}
        alone = batch_rows == 1 or self.costs.fixed
        self.prices = prices = self.costs.verification(len(self.tokens), 1 if alone else batch_rows)
        self.rate = max(self.recent_tokens / self.recent_cost, 1 / prices[1])
        spent = 0.0
        useful = room > 0 and self._known(root) < SURE and (alone or self._row(2) < DEAR_ROW)
        if self.drafter and useful and self.backoff.awake():
            spent = yield from self._draft(self.drafter, tree, root, room, timed=batch_rows == 1)
        self._fill(tree, root, room)
        if spent:  # The drafter answers for its steps, and for the rows that a draft first takes.
            rows = prices[min(len(tree), self.costs.cheap_rows)] - prices[1]
            self.backoff.spend((spent + rows) / prices[1])
        self.recent_tokens *= DECAY
        self.recent_cost = DECAY * self.recent_cost + spent + prices[len(tree)]

    def push(self, token: int) -> None:
        super().push(token)
        self.recent_tokens += 1
        if not self.at:
            return
        children, drafted = self.at.children or [], self.drafted.get(self.at, {})
        self.calibrator.learn(children, drafted, token)
        self.at = next((child for child in children if child.token == token), None)
        if self.at and token in drafted:
            self.backoff.gain(SHARED_CREDIT if self.at.looked_up or self.at.node is None else 1)
        if self.at and self.at.node is None:
            self.at = None

    def _row(self, number: int) -> float:
        """What the tree's row of this `number`, counted from 1, costs in tokens."""
        return self.rate * (self.prices[number] - self.prices[number - 1])

    def _known(self, guess: Guess) -> float:
        """The best probability that lookup alone gives for the token after `guess`."""
        return max((child.probability for child in self._children(guess)), default=0)

    def _draft(
        self, drafter: Drafter, tree: Tree, root: Guess, room: int, timed: bool
    ) -> Generator[None, Scores, float]:
        """Expands the likeliest guesses while that pays, and returns the cost."""
        frontier, pool, spent = [root], list[Guess](), 0.0
        while True:
            started = perf_counter()
            scores = yield
            pool += [child for child in self._expand(frontier, scores) if child.depth < room]
            if timed:
                self.costs.saw_step(drafter.cost, perf_counter() - started)
            step = self.costs.step(drafter.cost)
            spent += step

            pool.sort(key=lambda guess: -guess.path_probability)
            frontier, gain = self._worth_expanding(pool, len(tree))
            if gain <= self.rate * step or spent + step > self.backoff.balance:
                return spent
            for guess in frontier:
                pool.remove(guess)
                _plant(tree, guess)

    def _expand(self, frontier: list[Guess], scores: Scores) -> list[Guess]:
        """Gives each guess its children from the drafter's scores, and returns them all."""
        ids, found = scores.ids, []
        logits = self.rule.sampling.penalise(scores.logits, self.tokens, ids)
        for guess, row in zip(frontier, logits, strict=True):
            forecast = self.rule.forecast(row, ids, len(self.tokens) + guess.depth)
            self.drafted[guess] = drafted = _likeliest(forecast, ids)
            guess.children = self.calibrator.children(guess, drafted, self._looked_up(guess))
            best = sum(sorted(child.probability for child in guess.children)[-2:])
            self.hit_rate += (1 - DECAY) * (best - self.hit_rate)
            found += guess.children
        return found

    def _worth_expanding(self, pool: list[Guess], rows: int) -> tuple[list[Guess], float]:
        """The guesses for the next step, and the tokens that they should gain."""
        chosen, gain = list[Guess](), 0.0
        for guess in pool[: min(BREADTH, (len(self.prices) - 2 - rows) // 2)]:
            taken = rows + 2 * len(chosen) + 2  # Each needs a row of its own, and one for a child.
            # The drafter adds little where lookup is sure of the next token.
            expected = guess.path_probability * self.hit_rate * (1 - self._known(guess) ** 2)
            if (worth := expected - max(self._row(taken + 1), LEAST_ROW)) > 0:
                chosen.append(guess)
                gain += worth
        return chosen, gain

    def _fill(self, tree: Tree, root: Guess, room: int) -> None:
        """Adds the best of the remaining guesses, as many as pay."""
        heap: list[tuple[float, int, Guess]] = []
        ties = count()

        def offer(parent: Guess) -> None:
            for child in self._children(parent) if parent.depth < room else []:
                if child.node is None:
                    heapq.heappush(heap, (-child.path_probability, next(ties), child))

        for guess in self.drafted or [root]:
            offer(guess)
        while heap and len(tree) + 1 < len(self.prices):
            guess = heapq.heappop(heap)[2]
            # A drafter that was asked for by name has its best guess tried, however poor.
            owed = not self.looks_up and len(tree) == 1
            if guess.path_probability <= self._row(len(tree) + 1) and not owed:
                break  # Probabilities only fall, and prices only rise.
            _plant(tree, guess)
            offer(guess)

    def _children(self, guess: Guess) -> list[Guess]:
        if guess.children is None:
            guess.children = self.calibrator.children(guess, None, self._looked_up(guess))
        return guess.children

    def _looked_up(self, guess: Guess) -> list[tuple[int, int, float]]:
        return self.lookup.guesses(self._matches(guess))

    def _matches(self, guess: Guess) -> Matches:
        if guess.matches is None:
            assert guess.parent
            guess.matches = self.lookup.extend(self._matches(guess.parent), guess.token)
        return guess.matches


def _likeliest(scores: np.ndarray, ids: np.ndarray) -> dict[int, float]:
    """The top few of a softmax that leaves out the far tail."""
    top = scores.max()
    (near,) = (scores > top - FAR_TAIL).nonzero()  # None, if the scores are not finite.
    weights = np.exp(scores[near] - top)
    best = weights.argsort()[: -CHILDREN - 1 : -1]
    return dict(
        zip(ids[near[best]].tolist(), (weights[best] / weights.sum()).tolist(), strict=True)
    )


def _plant(tree: Tree, guess: Guess) -> None:
    assert guess.parent and guess.parent.node is not None
    guess.node = tree.add(guess.parent.node, guess.token)
