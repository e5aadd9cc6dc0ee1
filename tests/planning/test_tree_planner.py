"""The planner, against a drafter whose quality we choose and a clock that we set."""

import numpy as np
import pytest

from selfspec.blocks.state import State
from selfspec.drafting.drafter import Drafter, Scores
from selfspec.drafting.source import Context, Source
from selfspec.drafting.tree import DraftTree
from selfspec.planning.choice import new_planner
from selfspec.planning.costs import Costs
from selfspec.planning.drafts import Draft, DraftSpec
from selfspec.planning.planner import resume
from selfspec.planning.tree_planner import MOST_ROWS
from selfspec.sampling.rules import Rule
from selfspec.sampling.sampling import Sampling


class Counting(Drafter):
    """The text counts upward. This is sure of the next number, or of a wrong one."""

    ids, cost, error, steps, name = np.arange(4000), 0.07, 0, 0, "early-exit"

    def step(self, texts):
        ((_, tree),) = texts
        first = tree.unseen(self).first
        self.steps += 1
        wanted = np.array(tree.tokens[first:]) + 1 + self.error
        return [Scores(-4.0 * abs(self.ids - wanted[:, None]), self.ids)]


class Repeating(Source):
    """Guesses that it counts upward from any number that it has been past before."""

    name = "lookup"

    def propose(self, path):
        text = self.context.tokens
        wanted = [*text, *path][-1] + 1
        return {wanted: 0.8} if wanted in text else {}


def planner_of(text, costs, *drafters):
    draft = Draft(None, DraftSpec({"lookup": Repeating}), drafters)
    return new_planner(draft, Context(text, Rule(Sampling())), None, costs)


def one_round(planner, batch_rows=1):
    """Returns the tree that was planned, after the text has counted its way out of it."""
    text = planner.context.tokens
    tree = DraftTree(State([]), text[-1], 50, batch_rows)
    plan, scores, node = planner.plan(tree), None, tree.root
    while drafter := resume(plan, scores):
        (scores,) = drafter.step([(None, tree)])
    while node and node.row is not None:
        text.append(text[-1] + 1)
        planner.observe(node, text[-1])
        node = node.find(text[-1])
    return tree


def price(costs, rows):
    return costs.of(None).cost(rows, 100, 1) / costs.of(None).cost(1, 100, 1)


def speedup(planner, drafter, count):
    text, drafter.steps, cost = planner.context.tokens, 0, 0
    start = len(text)
    while len(text) < start + count:
        cost += price(Costs(), len(one_round(planner)))
    return (len(text) - start) / (cost + 0.1 * drafter.steps)


def test_it_backs_off_from_a_useless_drafter_and_comes_back():
    drafter = Counting()
    planner = planner_of([0], Costs(fixed=True), drafter)
    drafter.error = 500
    assert speedup(planner, drafter, 128) > 0.96
    drafter.error = 0
    speedup(planner, drafter, 200)
    assert speedup(planner, drafter, 200) > 2.5


def test_a_drafter_that_only_echoes_lookup_rests_until_lookup_runs_out():
    drafter = Counting()
    planner = planner_of([*range(2000), 0], Costs(fixed=True), drafter)
    for _ in range(60):
        one_round(planner)
    assert planner.context.tokens[-1] < 2000 and drafter.steps < 10
    while planner.context.tokens[-1] < 2200:
        one_round(planner)
    assert speedup(planner, drafter, 200) > 2.5


@pytest.mark.parametrize(
    ("seconds", "texts", "least", "most"),
    [(3e-4, 1, 0, 10), (0.03, 1, 200, 200), (3e-3, 64, 0, 50)],
)
def test_planning_rests_only_where_it_costs_more_than_it_gains(seconds, texts, least, most):
    costs, planned = Costs(), 0
    costs.saw(None, [1], [100], seconds)
    planner = planner_of([0], costs)
    for _ in range(200):  # Lookup has nothing to find.
        planned += one_round(planner, texts).root.children is not None
    assert least <= planned <= most


def test_a_rest_does_not_raise_the_prices_after_it():
    costs = Costs()
    costs.saw(None, [1], [100], 3e-4)
    planner = planner_of([0], costs)
    one_round(planner)
    first = planner.budget.row_price(2)
    planned = sum(one_round(planner).root.children is not None for _ in range(300))
    assert 3 < planned < 20 and planner.budget.row_price(2) <= first


def test_a_long_run_of_certain_tokens_does_not_overfill_a_tree():
    class Forced(Source):
        name = "forced"

        def propose(self, path):
            return {len(path) + 1: 1.0} if len(path) < 40 else {}

    draft = Draft(None, DraftSpec({"forced": Forced}, ladder=True), (Counting(), Counting()))
    planner = new_planner(draft, Context([0], Rule(Sampling())), None, Costs(fixed=True))
    assert len(one_round(planner)) == MOST_ROWS


@pytest.mark.parametrize("row", [0.01, 0.15])
def test_costs_follow_the_timings_through_changing_load(row):
    costs, rng = Costs(), np.random.default_rng(0)
    for turn in range(400):
        rows, load = int(rng.integers(1, 11)), 1 + turn // 50 % 2
        costs.saw(
            None, [rows], [100], 0.03 * load * (1 + row * (rows - 1)) * rng.uniform(0.95, 1.05)
        )
    assert price(costs, 8) == pytest.approx(1 + 7 * row, rel=0.1)


@pytest.mark.parametrize("knee", [3, 10])
def test_costs_find_where_arithmetic_overtakes_reading(knee):
    costs, rng = Costs(), np.random.default_rng(0)
    for rows in rng.integers(1, 13, 400).tolist():
        costs.saw(None, [rows], [100], 0.03 * max(1, rows / knee) * rng.uniform(0.95, 1.05))
    assert price(costs, 2) < 1.15
    assert price(costs, 12) == pytest.approx(12 / knee, rel=0.15)


def test_drafts_shrink_as_the_batch_fills():
    def rows(batch_rows):
        return len(one_round(planner_of([*range(30), *range(5)], Costs()), batch_rows))

    assert rows(1) > rows(3) > rows(64) == 1


def test_a_first_pass_that_set_something_up_is_forgotten_at_once():
    slowed, usual = Costs(gpu=True), Costs(gpu=True)
    slowed.saw(None, [1], [100], 0.2)
    for costs in slowed, usual:
        costs.saw(None, [1], [100], 0.002)
    assert slowed.seconds == usual.seconds
