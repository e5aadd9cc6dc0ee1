"""The output distribution is the target's. The models here are tables of logits."""

import itertools
from collections import Counter
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from selfspec.blocks.readout import Logits
from selfspec.blocks.state import State
from selfspec.drafting.drafter import Drafter, Scores
from selfspec.drafting.function import UserFunction
from selfspec.drafting.recalled.store import Store
from selfspec.drafting.source import Context
from selfspec.engine.engine import Engine
from selfspec.engine.generation import Generation
from selfspec.engine.streams import stream
from selfspec.host.locks import Lock
from selfspec.options import Options
from selfspec.planning.choice import new_planner
from selfspec.planning.costs import Costs
from selfspec.planning.drafts import FREE_SOURCES, Draft, DraftSpec
from selfspec.planning.ladder import Ladder
from selfspec.sampling.rules import Candidate, Rejection, make_rule
from selfspec.sampling.sampling import Sampling, sample
from selfspec.text.stream import TextStream

SIZE, PROMPT, RUNS = 4, [0, 1, 2, 0, 1], 2500
TARGET = torch.randn(SIZE, SIZE, generator=torch.Generator().manual_seed(0))
DRAFT = TARGET + 0.8 * torch.randn(SIZE, SIZE, generator=torch.Generator().manual_seed(1))
GOOD, POOR = 0.8 * TARGET + 0.2 * DRAFT, 2 * DRAFT - 1.5 * TARGET


class Bigrams:
    """In place of a runner."""

    model = SimpleNamespace(
        lock=Lock(), max_positions=99, stored_bytes=0, check=lambda *_: None,
        chunk=96, longest_short=0, is_long=lambda _: False,
        backend=SimpleNamespace(host=np.asarray),
    )  # fmt: skip

    def new_state(self, length=0):
        return State([])

    def run(self, trees):
        for tree in trees:
            self.tokens = PROMPT if tree.state.length < len(PROMPT) else tree.tokens

    def final(self, rows):
        return TARGET.numpy()[self.tokens]

    def read_out(self, batch, greedy):
        return [Logits(TARGET.numpy()[rows.tokens[rows.first :]]) for rows in batch]

    def commit(self, kept):
        for tree, node in kept:
            tree.state.length += tree.depths[node] + 1


class TableDrafter(Drafter):
    cost, name = 0.01, "early-exit"

    def __init__(self, table=DRAFT, ids=(3, 0, 1)):
        self.table, self.ids = table.numpy(), np.array(ids)

    def step(self, texts):
        ((_, tree),) = texts
        first = tree.unseen(self).first
        return [Scores(self.table[tree.tokens[first:]][:, self.ids], self.ids)]


def drafting(*drafters, free=FREE_SOURCES, **spec):
    return Draft(Bigrams(), DraftSpec(free, **spec), drafters)


def ladder(table):
    copy = TableDrafter(table, range(SIZE))
    copy.cost, copy.name = 0.1, "low-bit"
    return drafting(copy, TableDrafter(), ladder=True)


def function(tokens):
    first = int(TARGET[tokens[-1]].argmax())
    return [first, tokens[-2], first]


PLANS = {  # A draft, and the length of its chains.
    "chain": (drafting(TableDrafter(), free={}), 2),
    "tree": (drafting(TableDrafter()), None),
    "ladder": (ladder(GOOD), None),
    "poor ladder": (ladder(POOR), None),
    "recall": (drafting(), None),
    "function": (drafting(free={"function": partial(UserFunction, function, SIZE)}), None),
}


class Biased(Rejection):
    """Resamples from p instead of the residual."""

    def choose(self, logits, position, candidates):
        p = self.sampling.probabilities(logits)
        if (
            candidates
            and self.rng.random()
            * candidates[0].q[list(candidates[0].ids).index(candidates[0].token)]
            < p[candidates[0].token]
        ):
            return candidates[0].token
        return super().choose(logits, position, [])


def exact(sampling, logits, history):
    """By transformers' own processors."""
    steps = [
        RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty),
        TemperatureLogitsWarper(sampling.temperature),
    ]
    steps += [
        TopKLogitsWarper(sampling.top_k or 10**6),
        TopPLogitsWarper(sampling.top_p),
        MinPLogitsWarper(sampling.min_p),
    ]
    scores = logits[None].clone()
    for step in steps:
        scores = step(torch.tensor([history]), scores)
    return scores.softmax(-1)[0].numpy()


def surprise(sampling, rule, plan):
    """Chi-square over the triples after the first token, in standard deviations."""
    seen, accepted, climbed, (draft, length) = Counter(), 0, 0, PLANS[plan]
    store = Store()  # Each text recalls the earlier ones, which soon fill every token's entries.
    for seed in range(RUNS):
        context = Context(PROMPT.copy(), rule(seed), store=store)
        planner = new_planner(draft, context, length, Costs(fixed=True))
        request = Generation(draft, planner, Options(max_new_tokens=4), TextStream(None, ()))
        *_, last = stream(Engine(Bigrams.model), request)
        seen[tuple(last.result.token_ids[1:])] += 1
        accepted += last.result.stats.num_accepted_draft_tokens
        climbed += last.result.stats.num_low_bit_tokens
    assert accepted > RUNS / 4
    assert climbed > RUNS / 20 or not draft.spec.ladder
    expected = Counter()
    for tokens in itertools.product(range(SIZE), repeat=4):
        text = PROMPT + list(tokens)
        steps = range(len(PROMPT), len(text))
        expected[tokens[1:]] += RUNS * np.prod(
            [exact(sampling, TARGET[text[i - 1]], text[:i])[text[i]] for i in steps]
        )
    assert all(expected[triple] > 0 for triple in seen)
    cells = [(seen[t], count) for t, count in expected.items() if count >= 5]
    rare = RUNS - sum(a for a, _ in cells), RUNS - sum(b for _, b in cells)
    cells += [rare] if rare[1] > 1 else []
    return (sum((a - b) ** 2 / b for a, b in cells) - len(cells)) / (2 * len(cells)) ** 0.5


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("name", ["rejection", "coupled"])
@pytest.mark.parametrize("sampling", [Sampling(0.7), Sampling(1.3, 3, 0.9, 0.1, 1.4)])
def test_triples_have_the_exact_distribution(sampling, name, plan):
    assert surprise(sampling, lambda seed: make_rule(name, sampling, seed, SIZE), plan) < 3.5


def test_a_biased_rule_fails_that_test():
    assert surprise(Sampling(0.7), lambda seed: Biased(Sampling(0.7), seed), "chain") > 5


def test_a_source_that_picks_among_its_draws_fails_it_too(monkeypatch):
    honest, sampling = Ladder._guess, Sampling(0.7)

    def choosy(*args):
        """A drawn guess is tried only if it turned out to be a likely one."""
        guesses = honest(*args)
        unlikely = guesses and guesses.drawn.q[guesses.drawn.token] < 0.3
        return guesses._replace(drawn=None) if unlikely else guesses

    monkeypatch.setattr(Ladder, "_guess", choosy)
    assert surprise(sampling, partial(Rejection, sampling), "ladder") > 5


@given(st.floats(0.05, 3), st.integers(0, 400), st.floats(0, 1), st.floats(0, 1), st.floats(0.5, 2))
def test_sampling_is_transformers(temperature, top_k, top_p, min_p, penalty):
    sampling = Sampling(temperature, top_k, round(top_p, 2), min_p, penalty)
    logits, history = (
        3 * torch.randn(300, generator=torch.Generator().manual_seed(top_k)),
        [5, 9, 5, 200],
    )
    ours = sampling.probabilities(sampling.penalise(logits.numpy(), history))
    np.testing.assert_allclose(ours, exact(sampling, logits, history), atol=1e-5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("temperature", [1, 1e-6, 1e-300])
def test_a_draft_equal_to_the_target_is_always_accepted(temperature):
    rule, logits = Rejection(Sampling(temperature), 0), TARGET[0].numpy()
    for _ in range(200):
        candidate = rule.propose(logits, np.arange(SIZE), 0)
        assert rule.choose(logits, 0, [candidate]) == candidate.token


@pytest.mark.filterwarnings("error")
def test_a_draft_with_disjoint_support_is_always_rejected():
    rule, logits = Rejection(Sampling(1, top_k=2), 0), np.float32([3, 3, 0, 0])
    candidates = [Candidate(2, np.array([0.5, 0.5]), np.array([2, 3])), Candidate(3)]
    assert {rule.choose(logits, 0, candidates) for _ in range(100)} == {0, 1}


def test_sampling_by_blocks_keeps_the_distribution():
    chances = {0: 0.1, 1023: 0.2, 1024: 0.3, 3100: 0.15, 3499: 0.25}
    p, rng = np.zeros(3500), np.random.default_rng(0)
    p[list(chances)] = [3 * chance for chance in chances.values()]
    counts = Counter(sample(p, rng) for _ in range(20_000))
    assert {token: n / 20_000 for token, n in counts.items()} == pytest.approx(chances, abs=0.012)
