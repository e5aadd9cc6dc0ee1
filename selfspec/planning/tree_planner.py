"""The adaptive planner: each round drafts as much as pays, and no more.

A row or a draft step takes time, and in that time ordinary rounds would have given some tokens.
So it is taken only if it is expected to give more tokens than that.
"""

import heapq
from collections.abc import Generator, Iterable
from itertools import count, pairwise
from time import perf_counter

from selfspec.blocks.tree import Tree
from selfspec.drafting.drafter import Drafter, Scores
from selfspec.drafting.lookup import Matches
from selfspec.planning.backoff import Backoff
from selfspec.planning.calibration import Calibrator, Guess, likeliest
from selfspec.planning.costs import Costs
from selfspec.planning.planner import FORCED, Plan, Planner
from selfspec.sampling.rules import Rule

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
        self.planning = Backoff()
        self.recent_tokens, self.recent_cost = FIRST_TOKENS, FIRST_COST
        self.hit_rate = FIRST_HIT_RATE  # How often a step's two best guesses hold the next token.
        self.prices: list[float] = []  # Of this round's verification, by its number of rows.
        self.rate = 0.0  # The tokens that a unit of cost has lately given.
        self.at: Guess | None = None  # How far the text has followed the last plan.
        self.drafted: dict[Guess, dict[int, float]] = {}
        self.idle = 0  # Nodes of the tree that will have no row in the pass being planned.

    def plan(self, tree: Tree, room: int, batch_rows: int) -> Plan:
        """Where planning takes a good part of a pass, it must pay for itself, or rest."""
        overhead = self.costs.planning if self.looks_up else 0
        self.resting = bool(overhead) and not self.planning.awake()
        if self.resting:
            self.drawn = {}
            return
        root = Guess(tree.tokens[0], node=0, matches=self.lookup.matches)
        spent = yield from self.plan_from(tree, root, room, batch_rows)
        self.planning.spend((overhead + spent + self.prices[len(tree)]) / self.prices[1] - 1)

    def plan_from(
        self, tree: Tree, root: Guess, room: int, batch_rows: int
    ) -> Generator[Drafter, Scores, float]:
        """Plans a pass that begins at `root`, the tree's last node. Returns what drafting cost."""
        self.at, self.drafted, self.idle = root, {}, len(tree) - 1
        texts = 1 if self._alone(batch_rows) else batch_rows
        self.prices = self.costs.verification(len(self.tokens), texts)
        self.rate = max(self.recent_tokens / self.recent_cost, 1 / self.prices[1])
        spent = yield from self._grow(tree, root, room, batch_rows)
        self.recent_tokens *= DECAY
        self.recent_cost = DECAY * self.recent_cost + spent + self.prices[self._rows(tree)]
        return spent

    def push(self, token: int) -> None:
        super().push(token)
        if not self.resting:
            self.follow(token)
            self.planning.gain(bool(self.at))

    def follow(self, token: int) -> None:
        """Learns from the token that came next."""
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

    def _alone(self, batch_rows: int) -> bool:
        return batch_rows == 1 or self.costs.fixed

    def _rows(self, tree: Tree) -> int:
        return len(tree) - self.idle

    def _row(self, number: int) -> float:
        """What the tree's row of this `number`, counted from 1, costs in tokens."""
        return self.rate * (self.prices[number] - self.prices[number - 1])

    def _known(self, guess: Guess) -> float:
        """How sure we are, with no drafter, of what follows `guess`."""
        if self._is_last(guess):
            return 1
        return max((child.probability for child in self._children(guess)), default=0)

    def _is_last(self, guess: Guess) -> bool:
        """Whether the text would end with it."""
        constraint = self.constraint
        return guess.token in self.ends or bool(constraint and constraint.complete(guess.path))

    def _grow(
        self, tree: Tree, root: Guess, room: int, batch_rows: int
    ) -> Generator[Drafter, Scores, float]:
        spent = yield from self._draft(tree, root, room, batch_rows)
        self._fill(tree, self.drafted or [root], room)
        if spent:  # The drafter answers for its steps, and for the rows that a draft first takes.
            rows = self.prices[min(self._rows(tree), self.costs.cheap_rows)] - self.prices[1]
            self.backoff.spend((spent + rows) / self.prices[1])
        return spent

    def _draft(
        self, tree: Tree, root: Guess, room: int, batch_rows: int
    ) -> Generator[Drafter, Scores, float]:
        """Expands the likeliest guesses while that pays, and returns the cost."""
        *_, tip = chain = self._forced_chain(root, len(self.prices) - 2 - self._rows(tree))
        drafter, useful = self.drafter, tip.depth < room and self._known(tip) < SURE
        affordable = self._alone(batch_rows) or self._row(2) < DEAR_ROW
        if not (drafter and useful and affordable and self.backoff.awake()):
            return 0.0
        for parent, forced in pairwise(chain):
            self.drafted[parent] = {}
            self._plant(tree, forced)
        frontier, pool, spent = [tip], list[Guess](), 0.0
        while True:
            started = perf_counter()
            scores = yield drafter
            pool += [child for child in self._expand(frontier, scores) if child.depth < room]
            if batch_rows == 1:
                self.costs.saw_step(drafter.cost, perf_counter() - started)
            step = self.costs.step(drafter.cost)
            spent += step

            pool.sort(key=lambda guess: -guess.path_probability)
            frontier, gain = self._worth_expanding(pool, self._rows(tree))
            if gain <= self.rate * step or spent + step > self.backoff.balance:
                return spent
            for guess in frontier:
                pool.remove(guess)
                self._plant(tree, guess)

    def _expand(self, frontier: list[Guess], scores: Scores) -> list[Guess]:
        """Gives each guess its children from the drafter's scores, and returns them all."""
        ids, found = scores.ids, []
        for guess, logits in zip(frontier, scores.logits[-len(frontier) :], strict=True):
            row = self._adjusted(logits, ids, guess.path)
            forecast = self.rule.forecast(row, ids, len(self.tokens) + guess.depth)
            self.drafted[guess] = drafted = likeliest(forecast, ids)
            guess.children = self.calibrator.children(guess, drafted, self._looked_up(guess))
            best = sum(sorted(child.probability for child in guess.children)[-2:])
            self.hit_rate += (1 - DECAY) * (best - self.hit_rate)
            found += guess.children
        return found

    def _worth_expanding(self, pool: list[Guess], rows: int) -> tuple[list[Guess], float]:
        """The guesses for the next step, and the tokens that they should gain."""
        chosen, gain = list[Guess](), 0.0
        for guess in pool[: min(BREADTH, max(len(self.prices) - 2 - rows, 0) // 2)]:
            taken = rows + 2 * len(chosen) + 2  # Each needs a row of its own, and one for a child.
            # The drafter adds little where lookup is sure of the next token.
            expected = guess.path_probability * self.hit_rate * (1 - self._known(guess) ** 2)
            if (worth := expected - max(self._row(taken + 1), LEAST_ROW)) > 0:
                chosen.append(guess)
                gain += worth
        return chosen, gain

    def _fill(self, tree: Tree, planted: Iterable[Guess], room: int) -> None:
        """Adds the best of the guesses that descend from those `planted`, as many as pay."""
        heap: list[tuple[float, int, Guess]] = []
        ties = count()

        def offer(parent: Guess) -> None:
            for child in self._children(parent) if parent.depth < room else []:
                if child.node is None:
                    heapq.heappush(heap, (-child.path_probability, next(ties), child))

        for guess in planted:
            offer(guess)
        while heap and self._rows(tree) + 1 < len(self.prices):
            guess = heapq.heappop(heap)[2]
            # A drafter that was asked for by name has its best guess tried, however poor.
            owed = not self.looks_up and self._rows(tree) == 1
            if guess.path_probability <= self._row(self._rows(tree) + 1) and not owed:
                break  # Probabilities only fall, and prices only rise.
            self._plant(tree, guess)
            offer(guess)

    def _children(self, guess: Guess) -> list[Guess]:
        if guess.children is not None:
            return guess.children
        if self._is_last(guess):
            guess.children = []
        elif self.constraint and (token := self.constraint.forced(guess.path)) is not None:
            reached, depth = guess.path_probability, guess.depth + 1
            forced = Guess(token, guess, path_probability=reached, rung=FORCED, depth=depth)
            guess.children = [forced]
        else:
            guess.children = self.calibrator.children(guess, None, self._looked_up(guess))
        return guess.children

    def _forced_chain(self, guess: Guess, most: int) -> list[Guess]:
        """`guess`, and up to `most` that the grammar forces after it. They need no drafter."""
        chain = [guess]
        while self.constraint and len(chain) <= most:
            children = self._children(chain[-1])
            if not children or children[0].rung != FORCED:
                break
            chain += children
        return chain

    def _looked_up(self, guess: Guess) -> list[tuple[int, int, float]]:
        found, constraint = self.lookup.guesses(self._matches(guess)), self.constraint
        return [x for x in found if constraint.allows(guess.path, x[0])] if constraint else found

    def _matches(self, guess: Guess) -> Matches:
        if guess.matches is None:
            assert guess.parent
            guess.matches = self.lookup.extend(self._matches(guess.parent), guess.token)
        return guess.matches

    def _plant(self, tree: Tree, guess: Guess) -> None:
        assert guess.parent and guess.parent.node is not None
        rung = guess.rung or (
            self.drafter.rung if self.drafter and not guess.looked_up else "lookup"
        )
        guess.node = tree.add(guess.parent.node, guess.token, rung)
