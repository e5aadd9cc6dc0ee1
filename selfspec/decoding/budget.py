"""The adaptive budget: each round drafts as much as pays, and no more."""

import heapq
from collections.abc import Sequence
from itertools import count
from time import perf_counter

import numpy as np

from selfspec.blocks.context import Tree
from selfspec.decoding.costs import Costs
from selfspec.decoding.odds import Guess, Odds
from selfspec.decoding.planner import Planner
from selfspec.decoding.rules import Candidate, Rule
from selfspec.drafting.drafter import Drafter
from selfspec.drafting.lookup import Matches

CHILDREN = 5  # Of each node that the drafter expands.
BREADTH = 3  # Nodes expanded in one step.
SURE = 0.7  # A looked-up guess this likely leaves the drafter little to add.
SPARE = 0.1  # Even a cheap row is worth this, since some other guess would have taken it.


class TreePlanner(Planner):
    """Grows the tree that gives the most tokens for its cost.

    Time is worth `rate` tokens a pass, so a row or a draft step is taken if it promises more
    tokens than its cost would buy. Every node is picked by rank, so its q is one-hot.
    """

    def __init__(self, rule: Rule, drafter: Drafter | None, lookup: bool, costs: Costs) -> None:
        super().__init__(rule, drafter, lookup)
        self.costs, self.odds = costs, Odds()
        self.tokens, self.spent = 6.0, 4.0  # Recent totals, whose ratio is the rate.
        self.promise = 0.6  # The chance that a step's best guesses hold the next token.
        self.balance = 1.0  # Tokens that the drafter has lately gained, less its cost.
        self.rest, self.next_rest = 0, 4  # Rounds without the drafter.
        self.at: Guess | None = None  # How far the text has followed the last plan.
        self.drafted: dict[Guess, dict[int, float]] = {}

    def plan(self, tree: Tree, text: Sequence[int], room: int) -> dict[int, Candidate]:
        self.at = root = Guess(tree.tokens[0], node=0, matches=self.lookup.matches)
        self.drafted = {}
        prices = self.costs.verification(len(text))
        rate = max(self.tokens / self.spent, 1 / prices[1])
        spent = 0.0
        if room > 0 and self._known(root) < SURE and self._awake():
            spent = self._draft(tree, root, text, room, rate, prices)
        self._fill(tree, root, room, rate, prices)
        if spent:  # The drafter answers for its steps, and for the rows that a draft first takes.
            rows = prices[min(len(tree), self.costs.cheap_rows)] - prices[1]
            self.balance = 0.97 * self.balance - (spent + rows) / prices[1]
        self.tokens, self.spent = 0.95 * self.tokens, 0.95 * self.spent + spent + prices[len(tree)]
        return {}

    def verified(self, rows: int, context: int, seconds: float) -> None:
        self.costs.saw_verification(rows, context, seconds)

    def push(self, token: int) -> None:
        super().push(token)
        self.tokens += 1
        if not self.at:
            return
        children, drafted = self.at.children or [], self.drafted.get(self.at, {})
        self.odds.learn(children, drafted, token)
        self.at = next((child for child in children if child.token == token), None)
        if self.at and token in drafted:
            self.balance += 0.25 if self.at.looked_up or self.at.node is None else 1
        if self.at and self.at.node is None:
            self.at = None

    def _awake(self) -> bool:
        """A drafter that runs at a loss rests, twice as long each time, and then tries again."""
        if self.balance < 0:
            self.rest, self.next_rest = self.next_rest, min(2 * self.next_rest, 64)
            self.balance = 0.1
        elif self.balance > 2:
            self.next_rest = 4
        self.rest = max(self.rest - 1, 0)
        return self.drafter is not None and not self.rest

    def _known(self, guess: Guess) -> float:
        """The best odds that lookup alone gives for the token after `guess`."""
        return max((child.odds for child in self._children(guess)), default=0)

    def _draft(
        self, tree: Tree, root: Guess, text: Sequence[int], room: int, rate: float,
        prices: list[float],
    ) -> float:  # fmt: skip
        """Expands the likeliest guesses while that pays, and returns the cost."""
        assert self.drafter
        frontier, pool, spent = [root], list[Guess](), 0.0
        while True:
            started = perf_counter()
            for guess, drafted in zip(frontier, self._step(tree, frontier, text), strict=True):
                self.drafted[guess] = drafted
                guess.children = self.odds.children(guess, drafted, self._looked_up(guess))
                pool += [child for child in guess.children if child.depth < room]
                best = sum(sorted(child.odds for child in guess.children)[-2:])
                self.promise += 0.05 * (best - self.promise)
            self.costs.saw_step(self.drafter.cost, perf_counter() - started)
            step = self.costs.step(self.drafter.cost)
            spent += step

            pool.sort(key=lambda guess: -guess.chance)
            frontier, gain = [], 0.0
            for guess in pool[: min(BREADTH, (len(prices) - 2 - len(tree)) // 2)]:
                rows = len(tree) + 2 * len(frontier) + 2  # Its own, and one for a child.
                row = max(rate * (prices[rows + 1] - prices[rows]), SPARE)
                worth = guess.chance * self.promise * (1 - self._known(guess) ** 2) - row
                if worth > 0:
                    frontier.append(guess)
                    gain += worth
            if gain <= rate * step or spent + step > self.balance:
                return spent
            for guess in frontier:
                pool.remove(guess)
                _plant(tree, guess)

    def _step(
        self, tree: Tree, frontier: list[Guess], text: Sequence[int]
    ) -> list[dict[int, float]]:
        """The drafter's likeliest tokens after each node of `frontier`."""
        assert self.drafter
        logits, ids = self.drafter.step(tree).cpu().numpy(), self.drafter.ids
        rows = zip(self.rule.sampling.penalise(logits, text, ids), frontier, strict=True)
        return [_likeliest(self.rule.forecast(x, ids, len(text) + at.depth), ids) for x, at in rows]

    def _fill(self, tree: Tree, root: Guess, room: int, rate: float, prices: list[float]) -> None:
        """Adds the best of the remaining guesses, as many as pay."""
        heap: list[tuple[float, int, Guess]] = []
        ties = count()

        def offer(parent: Guess) -> None:
            for child in self._children(parent) if parent.depth < room else []:
                if child.node is None:
                    heapq.heappush(heap, (-child.chance, next(ties), child))

        for guess in self.drafted or [root]:
            offer(guess)
        ranked, gains = list[Guess](), [0.0]
        while heap and len(tree) + len(ranked) + 1 < len(prices):
            ranked.append(heapq.heappop(heap)[2])
            rows = len(tree) + len(ranked)
            gains.append(gains[-1] + ranked[-1].chance - rate * (prices[rows] - prices[rows - 1]))
            if gains[-1] < gains[-2]:  # Chances only fall, and prices only rise.
                break
            offer(ranked[-1])
        # A drafter that was asked for by name has its best guess tried, however poor.
        least = not self.looks_up and len(tree) == 1
        for guess in ranked[: max(gains.index(max(gains)), least)]:
            _plant(tree, guess)

    def _children(self, guess: Guess) -> list[Guess]:
        if guess.children is None:
            guess.children = self.odds.children(guess, None, self._looked_up(guess))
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
    (near,) = (scores > top - 9).nonzero()  # None, if the scores are not finite.
    weights = np.exp(scores[near] - top)
    best = weights.argsort()[: -CHILDREN - 1 : -1]
    return dict(
        zip(ids[near[best]].tolist(), (weights[best] / weights.sum()).tolist(), strict=True)
    )


def _plant(tree: Tree, guess: Guess) -> None:
    assert guess.parent and guess.parent.node is not None
    guess.node = tree.add(guess.parent.node, guess.token)
