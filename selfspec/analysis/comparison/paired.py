"""Paired t-tests of ratios that were measured on the same prompts.

A ratio of sums is nearly a mean of one term for each prompt (the delta method), and those terms are
what is paired. Where a model was trained from several seeds, their spread is added to the doubt.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import TypeVar

import numpy as np

ENOUGH = 5  # Fewer prompts than this say too little of their own spread.
LEVEL, DRAWS = 0.05, 100_000
Key = TypeVar("Key")


@dataclass(frozen=True)
class Ratio:
    by_seed: np.ndarray
    by_prompt: np.ndarray  # How far each prompt pulls it from its value.

    @classmethod
    def of(cls, tops: np.ndarray, bottoms: np.ndarray) -> "Ratio":
        """Both are [seeds, prompts]."""
        values = tops.sum(1) / bottoms.sum(1)
        pulls = (tops - values[:, None] * bottoms) / bottoms.mean(1, keepdims=True)
        return cls(values, pulls.mean(0))

    @property
    def value(self) -> float:
        return float(self.by_seed.mean())

    def __sub__(self, other: "Ratio") -> "Ratio":
        """For two figures of the same trained models."""
        return Ratio(self.by_seed - other.by_seed, self.by_prompt - other.by_prompt)


@dataclass(frozen=True)
class Finding:
    """A value, its own 95% interval, and whether it is `shown` to differ from zero."""

    value: float
    low: float
    high: float
    p: float
    shown: bool = False


def each(ratios: Mapping[Key, Ratio]) -> dict[Key, Finding]:
    """Every ratio, against zero."""
    spread = _spread(list(ratios.values()))
    return _holm(
        {key: _test(x.value, x.by_prompt, 1 / len(x.by_seed), *spread) for key, x in ratios.items()}
    )


def between(
    groups: Mapping[str, Mapping[str, Ratio]],
) -> dict[tuple[str, str, str], Finding]:
    """Every pair of separately trained models in each group, by group, higher and lower model."""
    findings = {}
    for group, ratios in groups.items():
        spread = _spread(list(ratios.values()))
        ranked = sorted(ratios.items(), key=lambda item: -item[1].value)
        for (higher, a), (lower, b) in combinations(ranked, 2):
            weight, pulls = 1 / len(a.by_seed) + 1 / len(b.by_seed), a.by_prompt - b.by_prompt
            findings[group, higher, lower] = _test(a.value - b.value, pulls, weight, *spread)
    return _holm(findings)


def _spread(ratios: Sequence[Ratio]) -> tuple[float, int]:
    """The variance from seed to seed, pooled over the models, and its degrees of freedom."""
    freedom = sum(len(x.by_seed) - 1 for x in ratios)
    return sum(((x.by_seed - x.value) ** 2).sum() for x in ratios) / max(freedom, 1), freedom


def _test(value: float, pulls: np.ndarray, weight: float, variance: float, freedom: int) -> Finding:
    """The error is a sum of two t variables, which has no closed form, so it is drawn."""
    if (prompts := len(pulls)) < ENOUGH:
        return Finding(value, -np.inf, np.inf, 1.0)
    t = np.random.default_rng(0).standard_t
    errors = pulls.std(ddof=1) / prompts**0.5 * t(prompts - 1, DRAWS)
    sizes = np.abs(errors + (weight * variance) ** 0.5 * t(max(freedom, 1), DRAWS))
    margin = float(np.quantile(sizes, 1 - LEVEL))
    return Finding(value, value - margin, value + margin, float((sizes >= abs(value)).mean()))


def _holm(findings: dict[Key, Finding]) -> dict[Key, Finding]:
    """Holm's correction: the chance that any of them is shown by luck stays within the level."""
    for rank, key in enumerate(sorted(findings, key=lambda key: findings[key].p)):
        if findings[key].p > LEVEL / (len(findings) - rank):
            break
        findings[key] = replace(findings[key], shown=True)
    return findings
