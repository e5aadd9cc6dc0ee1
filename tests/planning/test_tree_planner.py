"""The planner, against a drafter whose quality we choose and a clock that we set."""

import numpy as np
import pytest

from selfspec.blocks.state import State
from selfspec.blocks.tree import Tree
from selfspec.drafting.drafter import Drafter, Scores
from selfspec.drafting.lookup import Lookup
from selfspec.planning.costs import Costs
from selfspec.planning.planner import resume
from selfspec.planning.tree_planner import TreePlanner
from selfspec.sampling.rules import Rule
from selfspec.sampling.sampling import Sampling


class Counting(Drafter):
    """The text counts upward. This is sure of the next number, or of a wrong one."""

    ids, cost, error, steps, rung = np.arange(4000), 0.07, 0, 0, "early-exit"

    def step(self, texts):
        ((_, tree),) = texts
        first = tree.unseen(self).first
        self.steps += 1
        wanted = np.array(tree.tokens[first:]) + 1 + self.error
        return [Scores(-4.0 * abs(self.ids - wanted[:, None]), self.ids)]


def speedup(planner, text, count):
    start, cost = len(text), 0
    while len(text) < start + count:
        tree, steps, node = Tree(State([]), text[-1]), planner.drafter.steps, 0
        plan, scores = planner.plan(tree, 50, 1), None
        while resume(plan, scores):
            (scores,) = planner.drafter.step([(None, tree)])
        prices = planner.costs.verification(100)
        cost += prices[len(tree)] / prices[1] + (planner.drafter.steps - steps) * 0.1
        while node is not None:
            text.append(text[-1] + 1)
            planner.push(text[-1])
            node = next((c for c in tree.children(node) if tree.tokens[c] == text[-1]), None)
    return (len(text) - start) / cost


def test_it_backs_off_from_a_useless_drafter_and_comes_back():
    drafter, text = Counting(), [0]
    planner = TreePlanner(Rule(Sampling()), drafter, True, Costs(fixed=True))
    planner.start(text)
    drafter.error = 500
    assert speedup(planner, text, 128) > 0.96
    drafter.error = 0
    speedup(planner, text, 200)
    assert speedup(planner, text, 200) > 2.5


@pytest.mark.parametrize(("seconds", "least", "most"), [(3e-4, 0, 10), (0.03, 200, 200)])
def test_planning_rests_only_where_it_costs_more_than_it_gains(seconds, least, most):
    costs, text, planned = Costs(), [0], 0
    costs.saw_verification([(1, 100)], seconds)
    planner = TreePlanner(Rule(Sampling()), None, True, costs)
    planner.start(text)
    for token in range(1, 201):  # Lookup has nothing to find.
        resume(planner.plan(Tree(None, text[-1]), 50, 1))
        planned += not planner.resting
        text.append(token)
        planner.push(token)
    assert least <= planned <= most


@pytest.mark.parametrize("row", [0.01, 0.15])
def test_costs_follow_the_timings_through_changing_load(row):
    costs, rng = Costs(), np.random.default_rng(0)
    for turn in range(400):
        rows, load = int(rng.integers(1, 11)), 1 + turn // 50 % 2
        costs.saw_verification(
            [(rows, 100)], 0.03 * load * (1 + row * (rows - 1)) * rng.uniform(0.95, 1.05)
        )
    prices = costs.verification(100)
    assert prices[8] / prices[1] == pytest.approx(1 + 7 * row, rel=0.1)


@pytest.mark.parametrize("knee", [3, 10])
def test_costs_find_where_arithmetic_overtakes_reading(knee):
    costs, rng = Costs(), np.random.default_rng(0)
    for rows in rng.integers(1, 13, 400).tolist():
        costs.saw_verification([(rows, 100)], 0.03 * max(1, rows / knee) * rng.uniform(0.95, 1.05))
    prices = costs.verification(100)
    assert prices[2] / prices[1] < 1.15
    assert prices[12] / prices[1] == pytest.approx(12 / knee, rel=0.15)


def test_drafts_shrink_as_the_batch_fills():
    def rows(batch_rows):
        planner, tree = TreePlanner(Rule(Sampling()), None, True, Costs()), Tree(None, 4)
        planner.start([*range(30), *range(5)])
        assert not resume(planner.plan(tree, 50, batch_rows))
        return len(tree)

    assert rows(1) > rows(3) > rows(64) == 1


def test_lookup_prefers_the_longest_match_and_follows_it():
    lookup = Lookup([1, 2, 3, 4, 9, 3, 5, 1, 2, 3])
    assert [guess[:2] for guess in lookup.guesses(lookup.matches)] == [(4, 3), (5, 1)]
    assert lookup.guesses(lookup.extend(lookup.matches, 4)) == [(9, 4, 1.0)]
    assert lookup.guesses(lookup.extend(lookup.matches, 77)) == []
