"""From logits to the distribution that the user asked for, in transformers' order of steps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

BLOCK = 1024


@dataclass(frozen=True)
class Bias:
    """What OpenAI's API adds to logits. Its penalties count the reply's tokens alone."""

    prompt_length: int
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float]

    def add(self, logits: np.ndarray, history: Sequence[int], ids: np.ndarray | None) -> np.ndarray:
        biased, biases = self._arrays
        said, counts = np.unique(np.array(history[self.prompt_length :], int), return_counts=True)
        ids_end = logits.shape[-1] if ids is None else ids.max() + 1
        offsets = np.zeros(max(ids_end, biased.max(initial=0) + 1, said.max(initial=0) + 1))
        offsets[biased] = biases
        offsets[said] -= self.presence_penalty + counts * self.frequency_penalty
        return logits + (offsets if ids is None else offsets[ids]).astype(logits.dtype)

    @cached_property
    def _arrays(self) -> tuple[np.ndarray, np.ndarray]:
        return np.fromiter(self.logit_bias, int), np.fromiter(self.logit_bias.values(), float)


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    bias: Bias | None = None
    # Only a checkpoint sets these. They are as in transformers.
    top_h: float | None = None
    typical_p: float = 1.0
    epsilon_cutoff: float = 0.0
    eta_cutoff: float = 0.0

    @property
    def penalises(self) -> bool:
        return self.repetition_penalty != 1 or self.bias is not None

    def penalise(
        self, logits: np.ndarray, history: Sequence[int], ids: np.ndarray | None = None
    ) -> np.ndarray:
        """`ids` names the tokens of the last axis, if it is not the whole vocabulary."""
        if self.repetition_penalty != 1:
            seen = list(set(history)) if ids is None else np.flatnonzero(np.isin(ids, history))
            logits = penalised(logits, seen, self.repetition_penalty)
        return self.bias.add(logits, history, ids) if self.bias else logits

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        p = softmax(logits, self.temperature)
        if self.top_h:
            _keep_top_h(p, self.top_h)
        if 0 < self.top_k < len(p):
            p[logits < np.partition(logits, -self.top_k)[-self.top_k]] = 0
        if self.top_p < 1:
            # Tokens below this floor cannot add up to what is cut, so they need no sorting.
            total = p.sum()
            ranked = np.sort(p[p >= (1 - self.top_p) * total / len(p) / 2])[::-1]
            last = np.searchsorted(ranked.cumsum(), self.top_p * total)
            p[p < ranked[min(last, len(ranked) - 1)]] = 0
        if self.min_p:
            p[p < self.min_p * p.max()] = 0
        p /= p.sum()
        if 0 < self.typical_p < 1:
            _keep_typical(p, self.typical_p)
        if 0 < self.epsilon_cutoff < 1:
            _cut_off(p, self.epsilon_cutoff)
        if 0 < (eta := self.eta_cutoff) < 1:
            _cut_off(p, min(eta, eta**0.5 * np.exp(-_entropies(p).sum())))
        return p


def penalised(logits: np.ndarray, places: Sequence[int] | np.ndarray, penalty: float) -> np.ndarray:
    logits, part = logits.copy(), logits[..., places]
    logits[..., places] = np.where(part < 0, part * penalty, part / penalty)
    return logits


def _keep_top_h(p: np.ndarray, share: float) -> None:
    """Keeps the likeliest tokens that have this share of the entropy of the first hundred."""
    order = np.argsort(-p)
    entropies = _entropies(p[order[:100]] / p[order[:100]].sum()).cumsum()
    p[order[max(np.count_nonzero(entropies <= share * entropies[-1]), 1) :]] = 0


def _keep_typical(p: np.ndarray, mass: float) -> None:
    """Keeps this much of the tokens whose surprise is nearest to the entropy."""
    ids = np.flatnonzero(p)
    distances = np.abs(np.log(p[ids]) + _entropies(p[ids]).sum())
    order = np.argsort(distances)
    last = min(int(np.searchsorted(p[ids[order]].cumsum(), mass)), len(ids) - 1)
    p[ids[distances > distances[order[last]]]] = 0
    p /= p.sum()


def _cut_off(p: np.ndarray, least: float) -> None:
    p[p < min(least, p.max())] = 0
    p /= p.sum()


def _entropies(p: np.ndarray) -> np.ndarray:
    terms: np.ndarray = -p * np.log(np.maximum(p, 1e-300))
    return terms


def softmax(logits: np.ndarray, temperature: float = 1.0) -> np.ndarray:
    """In fp64, and safe at any temperature above zero."""
    scores = logits - logits.max()
    with np.errstate(over="ignore"):
        scores *= np.float32(min(1 / temperature, 1e30))
    p: np.ndarray = np.exp(scores, out=scores).astype(np.float64)
    p /= p.sum()
    return p


def sample(p: np.ndarray, rng: np.random.Generator) -> int:
    """Draws an index in proportion to `p`, which need not sum to 1."""
    start = 0
    if len(p) > BLOCK:  # A running sum is slow, so first draw a block.
        start = BLOCK * sample(np.add.reduceat(p, range(0, len(p), BLOCK)), rng)
    running = p[start : start + BLOCK].cumsum()
    return start + int(np.searchsorted(running, (1 - rng.random()) * running[-1]))
