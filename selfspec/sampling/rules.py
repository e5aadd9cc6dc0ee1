"""Verification: how the next token is chosen, given the drafter's candidates for it.

Whatever the candidates, the token has exactly the target's distribution. If it is one of them, it
is *accepted*; if not, it is *recovered*; after a draft's last token, it is a *bonus*.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from selfspec.sampling.sampling import Sampling, sample

# A tree needs runners-up, and a drafter is too sure of itself, so its forecast is never colder.
COLDEST_FORECAST = 1.4
# Rounding to 4 bits moves the gap between two logits about as logistic noise of this scale would.
ROUNDING_NOISE = 0.4


@dataclass(frozen=True)
class Candidate:
    """`q` is the distribution over `ids` that `token` was drawn from; None if it was picked."""

    token: int
    q: np.ndarray | None = None
    ids: np.ndarray | None = None

    def support(self) -> tuple[np.ndarray, np.ndarray]:
        """The tokens that it could have been, and their probabilities."""
        if self.q is None or self.ids is None:
            return np.array([self.token]), np.ones(1)
        return self.ids, self.q


Imitation = tuple[Candidate, np.ndarray]


class Rule:
    """Greedy decoding, and the base of the rules that sample."""

    def __init__(self, sampling: Sampling, seed: int | None = None) -> None:
        self.sampling = sampling
        self.rng = np.random.default_rng(seed)

    def choose(self, logits: np.ndarray, position: int, candidates: Sequence[Candidate]) -> int:
        return int(logits.argmax())

    def forecast(self, logits: np.ndarray, ids: np.ndarray, position: int) -> np.ndarray:
        """From a drafter's logits, rough logits of what `choose` will return."""
        return logits / max(self.sampling.temperature, COLDEST_FORECAST)

    def propose(self, logits: np.ndarray, ids: np.ndarray, position: int) -> Candidate:
        """The best single candidate, for a chain."""
        return Candidate(int(ids[self.forecast(logits, ids, position).argmax()]))

    def imitate(self, logits: np.ndarray, ids: np.ndarray, position: int) -> Imitation:
        """`propose` and `forecast` together, for a drafter that is nearly the target itself."""
        return Candidate(int(ids[logits.argmax()])), logits / ROUNDING_NOISE


class Rejection(Rule):
    """Leviathan et al. (arXiv 2211.17192), applied to one candidate after another."""

    def choose(self, logits: np.ndarray, position: int, candidates: Sequence[Candidate]) -> int:
        p = self.sampling.probabilities(logits)
        mass = 1.0  # What is left of p. It is not normalised again.
        for candidate in candidates:
            token, (ids, q) = candidate.token, candidate.support()
            if self.rng.random() * mass * q[ids == token].sum() < p[token]:
                return token
            before = p[ids]
            p[ids] = np.maximum(before - mass * q, 0)
            if (left := p.sum()) > 0:
                mass = left
            else:  # p is q but for rounding.
                p[ids] = before
        return sample(p, self.rng)

    def propose(self, logits: np.ndarray, ids: np.ndarray, position: int) -> Candidate:
        q = self.sampling.probabilities(logits)
        return Candidate(int(ids[sample(q, self.rng)]), q, ids)

    def imitate(self, logits: np.ndarray, ids: np.ndarray, position: int) -> Imitation:
        """The likelier the drawn token, the less of p can lie elsewhere for it to be rejected."""
        drawn = self.propose(logits, ids, position)
        # About the chance of a rejection, for a token that holds little of q.
        risk = min(ROUNDING_NOISE / self.sampling.temperature, 1) / 2
        return drawn, _log(risk * drawn.support()[1] + (1 - risk) * (ids == drawn.token))


class Coupled(Rule):
    """Daliri et al. (arXiv 2408.07978): draft and target add the same Gumbel noise.

    The noise depends on seed, position and token alone, so the text ignores the drafter.
    """

    def __init__(self, sampling: Sampling, seed: int | None, vocabulary: int) -> None:
        super().__init__(sampling, seed)
        self.key, self.vocabulary = int(self.rng.integers(1 << 63)), vocabulary
        self._clocks: dict[int, np.ndarray] = {}

    def clocks(self, position: int) -> np.ndarray:
        """An exponential variable for each token; minus its logarithm is the Gumbel noise."""
        if position not in self._clocks:
            rng = np.random.default_rng([self.key, position])
            self._clocks[position] = rng.standard_exponential(self.vocabulary)
        return self._clocks[position]

    def choose(self, logits: np.ndarray, position: int, candidates: Sequence[Candidate]) -> int:
        token = int((self.sampling.probabilities(logits) / self.clocks(position)).argmax())
        del self._clocks[position]
        return token

    def forecast(self, logits: np.ndarray, ids: np.ndarray, position: int) -> np.ndarray:
        noise = np.log(self.clocks(position)[ids].astype(np.float32))
        scores: np.ndarray = logits - min(self.sampling.temperature, 1e6) * noise
        return scores / max(self.sampling.temperature, COLDEST_FORECAST)

    def imitate(self, logits: np.ndarray, ids: np.ndarray, position: int) -> Imitation:
        race = _log(self.sampling.probabilities(logits) / self.clocks(position)[ids])
        sharpness = min(max(self.sampling.temperature, 1e-6), 1e6) / ROUNDING_NOISE
        return Candidate(int(ids[race.argmax()])), race * sharpness


def _log(x: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore"):
        logs: np.ndarray = np.log(x.astype(np.float32))
    return logs


def needs_fixed_drafts(rule: Rule, seed: int | None) -> bool:
    """A seeded text that depends on its drafts cannot let them heed the clock or other texts."""
    return isinstance(rule, Rejection) and seed is not None


def make_rule(name: str | None, sampling: Sampling, seed: int | None, vocabulary: int) -> Rule:
    if sampling.temperature == 0:
        return Rule(sampling, 0)
    if name == "coupled" or (name is None and seed is not None):
        return Coupled(sampling, seed, vocabulary)
    return Rejection(sampling, seed)
