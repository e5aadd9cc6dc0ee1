"""How likely each guess is to be accepted, learned from the text being written.

A source's *estimate* is what it says of a guess: the drafter's probability, or a figure from the
length of lookup's match. The *probability* is that estimate, corrected by how such guesses fared.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from math import log2

import numpy as np

from selfspec.drafting.lookup import Matches

CHILDREN = 5  # Of each node that a drafter expands. Later ones are almost never worth a row.
FAR_TAIL = 9  # Tokens whose logits are this far below the best have no weight worth summing.
EVEN_MATCH = 2.2  # Lookup's estimate is a half after a match of this many tokens.
# A well calibrated drafter has seen the same match as lookup, and knows more, so its estimate has
# this weight. It gets less for each token of the match, since it copies long ones less surely.
DRAFTER_WEIGHT, WEIGHT_LOST_PER_TOKEN = 0.8, 0.025
PRIOR_HITS = 6.0  # An estimate counts for as many tries as would give this many hits.
LONGEST_SHOT = 0.1  # But a smaller estimate than this counts for no more tries.
LAST_BUCKET = 0.04  # Estimates are grouped by powers of two; all those below this go together.
# A run of luck must not make a guess hopeless, or it is never tried again; nor certain, or a chain
# of guesses never ends.
LEAST_SHARE, MOST_PROBABILITY = 1 / 8, 0.97
DECAY = 0.95  # For each token, so the drafter is judged on about its last 20.
PRIOR_TOKENS = 2.0  # It begins as if it had been right, and sure, this many times.
# For a rounded copy: its misses count beside this many that were as it expected, and even its
# surest guess has this risk.
PRIOR_MISSES, LEAST_RISK = 3.0, 0.005
COPY_HIT_RATE, HIT_RATE_PACE = 0.92, 0.02  # Where its running mean starts, and how fast it moves.


@dataclass(eq=False)
class Guess:
    token: int
    parent: "Guess | None" = None
    estimate: float = 1.0
    probability: float = 1.0  # That the text reaches this guess, if it reaches the parent.
    path_probability: float = 1.0  # That the text reaches this guess.
    bucket: Hashable = None  # Guesses in one bucket share a correction.
    looked_up: bool = False
    rung: str = ""  # If a ladder or a grammar has settled whose guess it is.
    depth: int = 0
    node: int | None = None  # Its place in the tree, once it has one.
    matches: Matches | None = None
    children: "list[Guess] | None" = field(default=None, repr=False)

    @property
    def path(self) -> list[int]:
        """The guesses that lead from the text to this one, with its own."""
        return [*self.parent.path, self.token] if self.parent else []


class Calibrator:
    def __init__(self) -> None:
        self.buckets: dict[Hashable, tuple[float, int]] = {}  # Hits less estimates, and tries.
        self.expected = self.hits = PRIOR_TOKENS  # The drafter's lately, over all buckets.

    def children(
        self,
        parent: Guess,
        drafted: dict[int, float] | None,
        looked_up: Sequence[tuple[int, int, float]],
    ) -> list[Guess]:
        """Merges the drafter's probabilities, if it ran, with lookup's guesses."""
        reliability = min(self.hits / self.expected, 1.0)
        estimates = {token: p * reliability for token, p in (drafted or {}).items()}
        lengths = {}
        for token, length, share in looked_up:
            lengths[token] = int(log2(length)) + 1
            estimate = share * length / (length + EVEN_MATCH)
            if drafted is not None:
                own = estimates.get(token, 0)
                weight = reliability * (DRAFTER_WEIGHT - WEIGHT_LOST_PER_TOKEN * length)
                estimate = max(own, weight * own + (1 - weight) * estimate)
            estimates[token] = estimate
        children = []
        for token, estimate in estimates.items():
            bucket = drafted is None, lengths.get(token, 0), int(-log2(max(estimate, LAST_BUCKET)))
            p = self._corrected(estimate, bucket)
            children.append(Guess(token, parent, estimate, p, 0, bucket, token in lengths))
        total = max(sum(child.probability for child in children), 1.0)
        for child in children:
            child.probability /= total
            child.path_probability = parent.path_probability * child.probability
            child.depth = parent.depth + 1
        return children

    def learn(self, children: Sequence[Guess], drafted: dict[int, float], token: int) -> None:
        """Hears that `token` came where `children` were guessed."""
        for child in children:
            surplus, tries = self.buckets.get(child.bucket, (0, 0))
            surplus += (child.token == token) - child.estimate
            self.buckets[child.bucket] = surplus, tries + 1
        if drafted:
            self.expected = DECAY * self.expected + sum(drafted.values())
            self.hits = DECAY * self.hits + (token in drafted)

    def _corrected(self, estimate: float, bucket: Hashable) -> float:
        surplus, tries = self.buckets.get(bucket, (0, 0))
        p = estimate + surplus / (tries + PRIOR_HITS / max(estimate, LONGEST_SHOT))
        return min(max(p, LEAST_SHARE * estimate), MOST_PROBABILITY)


class Doubt:
    """For a drafter that is nearly always right, it is the risk of a miss that needs correcting."""

    def __init__(self) -> None:
        self.misses = self.expected = PRIOR_MISSES
        self.hit_rate = COPY_HIT_RATE

    def children(self, parent: Guess, chosen: int, estimates: dict[int, float]) -> list[Guess]:
        """The `chosen` token comes first. Its rivals share its risk."""
        estimate = min(estimates.get(chosen, 0), 1 - LEAST_RISK)
        risk = min((1 - estimate) * self.misses / self.expected, 1 - LEAST_SHARE)
        rivals = {x: risk * p / (1 - estimate) for x, p in estimates.items() if x != chosen}
        return [
            Guess(token, parent, estimate, p, parent.path_probability * p, depth=parent.depth + 1)
            for token, p in ({chosen: 1 - risk} | rivals).items()
        ]

    def learn(self, chosen: Guess, token: int) -> None:
        self.misses += chosen.token != token
        self.expected += 1 - chosen.estimate
        self.hit_rate += HIT_RATE_PACE * ((chosen.token == token) - self.hit_rate)


def likeliest(scores: np.ndarray, ids: np.ndarray) -> dict[int, float]:
    """The top few of a softmax that leaves out the far tail."""
    top = scores.max()
    (near,) = (scores > top - FAR_TAIL).nonzero()  # None, if the scores are not finite.
    weights = np.exp(scores[near] - top)
    best = weights.argsort()[: -CHILDREN - 1 : -1]
    return dict(
        zip(ids[near[best]].tolist(), (weights[best] / weights.sum()).tolist(), strict=True)
    )
