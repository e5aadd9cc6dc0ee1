"""Finds the branches that a draft misses least, on text that the model writes itself.

The idea is that of Draft & Verify (arXiv 2309.08168) and SWIFT (arXiv 2410.06916). They search over
whole skip sets. Here each branch is scored alone, and the least missed are dropped in turn.
"""

from collections.abc import Iterator
from itertools import groupby

import numpy as np

from selfspec.blocks.model import Branch, Model, Route
from selfspec.blocks.rounded_copy import RoundedCopy
from selfspec.blocks.runner import Runner
from selfspec.blocks.tree import Tree
from selfspec.description import Data
from selfspec.drafting.drafter import predicted_speedup
from selfspec.drafting.layer_skip import LayerSkip, lenders
from selfspec.host.progress import progress_bar

PROMPTS = (
    "Describe how bread is made, from the field to the table.",
    "Write a Python class for a bank account, and explain it.",
    "A tank holds 480 litres and loses 35 an hour. Work out, step by step, when it is half full.",
    "Tell me a story about a lighthouse keeper who finds a map.",
    "Compare living in a city with living in a village.",
    "Draft a letter that asks my landlord to repair the heating.",
    "Explique en français pourquoi les feuilles tombent en automne.",
    "What were the main causes of the fall of the Roman Empire?",
)
LEAD, SCORED = 12, 20  # Tokens of each reply. The first mostly repeat the question.
LEAST_SHARE, MOST_SHARE = 1 / 8, 1 / 2  # To skip: of the branches, and of their weights.
RIVALS = 4  # The least missed branches, which are scored again before one of them is dropped.
DECLINE = 0.98  # The search ends when the predicted speed has fallen to this share of its best.
ROW_COST, LONGEST_CHAIN = 0.05, 8  # For predicting speed. A row's cost is in passes.


class SkipSet(Data, frozen=True):
    """Acceptance is the chance that a sampled guess is accepted, at a temperature of 1."""

    skip: str
    acceptance: float
    speedup: float  # Predicted.
    unskipped_speedup: float  # The same, of the best draft at this precision that skips nothing.
    acceptance_without: dict[str, float]  # Each branch alone.


class Probe:
    """The model's greedy replies, on which any route can be compared with the whole."""

    def __init__(self, model: Model, prompts: list[list[int]]) -> None:
        self.runner = runner = Runner(model)
        states = [runner.prefill(ids[:-1]) for ids in prompts]
        tokens, steps = [ids[-1] for ids in prompts], []
        for step in range(LEAD + SCORED):
            for state in states if step == LEAD else ():
                state.snapshot()
            runner.run(trees := list(map(Tree, states, tokens)))
            logits = np.concatenate(runner.logits([tree.rows() for tree in trees]))
            runner.commit([(tree, 0) for tree in trees])
            steps.append((tokens, _softmax(logits)))
            tokens = logits.argmax(1).tolist()
        for state in states:
            state.rewind(state.length - SCORED)
        self.states, self.replies = states, np.array([x for x, _ in steps[LEAD:]]).T.tolist()
        self.expected = np.stack([p for _, p in steps[LEAD:]], 1)
        self._embed()

    def acceptance(self, route: Route) -> float:
        """Of a draft that goes through `route` from the cut, on the target's own cache."""
        self.runner.run_upper(route, self.batch)
        pairs = zip(self.expected, self.runner.logits(self.batch), strict=True)
        return float(np.mean([np.minimum(p, _softmax(x)).sum(1) for p, x in pairs]))

    def without_each(self, route: Route) -> Iterator[float]:
        """The cut moves up as it goes, so that each layer below a branch runs only once."""
        rest = route
        for layer in (tuple(x) for _, x in groupby(route, lambda branch: branch.layer)):
            for skipped in layer:
                yield self.acceptance(tuple(x for x in rest if x is not skipped))
            self.runner.run_onward(layer, self.batch)
            rest = rest[len(layer) :]
        self._embed()

    def _embed(self) -> None:
        """Puts the cut below the first layer."""
        self.batch = self.runner.run_lower(list(map(Tree.chain, self.states, self.replies)))


def search(model: Model, prompts: list[list[int]], copy: RoundedCopy | None) -> SkipSet:
    route = copy.route(model.route) if copy else model.route
    steps = len(route) + int(MOST_SHARE * len(route))
    with model.lock, progress_bar("Searching for a skip set", steps, " steps") as advance:
        probe, alone = Probe(model, prompts), dict[Branch, float]()
        whole = probe.acceptance(route)
        for branch, acceptance in zip(route, probe.without_each(route), strict=True):
            alone[branch] = acceptance
            advance()

        def speedup(kept: Route, acceptance: float) -> float:
            cost = LayerSkip(probe.runner, kept, copy).cost + ROW_COST
            return max(predicted_speedup(acceptance, k + 1, cost) for k in range(LONGEST_CHAIN))

        found: list[tuple[str, float, float]] = []
        for kept, acceptance in _thinning(probe, route, whole, alone):
            advance()
            if (share := _skipped_share(route, kept)) >= LEAST_SHARE or len(kept) == 1:
                spec = ",".join(_name(x) for x in route if x not in kept)
                found.append((spec, acceptance, speedup(kept, acceptance)))
                if share >= MOST_SHARE or found[-1][2] < DECLINE * max(x[2] for x in found):
                    break
    best = max(found, key=lambda x: x[2])
    needed = lenders(route, route)  # Without them, their readers saw the target's own rows.
    each = {_name(x): acceptance for x, acceptance in alone.items() if x not in needed}
    return SkipSet(*(best if best[2] > 1 else found[0]), max(speedup(route, whole), 1), each)


def _thinning(
    probe: Probe, kept: Route, acceptance: float, alone: dict[Branch, float]
) -> Iterator[tuple[Route, float]]:
    """Drops one branch after another, and yields what is left with its acceptance.

    Neighbours cover for each other, so a branch that is not missed alone may be missed by now.
    """
    losses = {x: (acceptance - alone[x]) / x.block.bytes for x in kept}
    while len(kept) > 1:
        needed = lenders(kept, kept)
        rivals = sorted((x for x in kept if x not in needed), key=losses.__getitem__)[:RIVALS]
        routes = {rival: tuple(x for x in kept if x is not rival) for rival in rivals}
        tried = {rival: probe.acceptance(routes[rival]) for rival in rivals}
        losses |= {x: (acceptance - tried[x]) / x.block.bytes for x in rivals}
        dropped = min(rivals, key=losses.__getitem__)
        kept, acceptance = routes[dropped], tried[dropped]
        yield kept, acceptance


def _skipped_share(route: Route, kept: Route) -> float:
    weights = sum(x.block.bytes for x in kept) / sum(x.block.bytes for x in route)
    return 1 - max(weights, len(kept) / len(route))


def _name(branch: Branch) -> str:
    return f"{branch.layer}:{branch.kind}"


def _softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(1, keepdims=True))
    return np.asarray(weights / weights.sum(1, keepdims=True))
