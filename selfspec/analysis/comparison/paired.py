"""Paired t-tests of ratios that were measured on the same prompts.

A ratio of sums is nearly a mean of one term for each prompt (the delta method), and those terms are
what is paired. Where a model was trained from several seeds, their spread is added to the doubt.
"""

import math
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
    prompts: int  # Those that count for anything. A reply may end before its first round.

    @classmethod
    def of(cls, tops: np.ndarray, bottoms: np.ndarray) -> "Ratio":
        """Both are [seeds, prompts]."""
        values = tops.sum(1) / bottoms.sum(1)
        pulls = (tops - values[:, None] * bottoms) / bottoms.mean(1, keepdims=True)
        return cls(values, pulls.mean(0), int(bottoms.any(0).sum()))

    @property
    def value(self) -> float:
        return float(self.by_seed.mean())

    def __sub__(self, other: "Ratio") -> "Ratio":
        """For two figures of the same trained models."""
        prompts = min(self.prompts, other.prompts)
        return Ratio(self.by_seed - other.by_seed, self.by_prompt - other.by_prompt, prompts)

    def averaged(self) -> "Ratio":
        return replace(self, by_seed=self.by_seed.mean(keepdims=True))


@dataclass(frozen=True)
class Finding:
    """A value, its own 95% interval, and whether it is `shown` to differ from zero."""

    value: float
    low: float
    high: float
    p: float
    shown: bool = False

    def __neg__(self) -> "Finding":
        return replace(self, value=-self.value, low=-self.high, high=-self.low)

    def sized(self, places: int = 2) -> str:
        value, low, high = (f"{x:z.{places}f}" for x in (self.value, self.low, self.high))
        return f"{value} ({low} to {high})"


def each(ratios: Mapping[Key, Ratio]) -> dict[Key, Finding]:
    """One figure of several models, each against zero."""
    variance, freedom = _spread(list(ratios.values()))
    return _holm({key: _test(x, variance / len(x.by_seed), freedom) for key, x in ratios.items()})


def between(groups: Mapping[str, Mapping[str, Ratio]]) -> dict[tuple[str, str, str], Finding]:
    """Every pair of separately trained models in each group, by group, higher and lower model."""
    findings = {}
    for group, ratios in groups.items():
        variance, freedom = _spread(list(ratios.values()))
        ranked = sorted(ratios.items(), key=lambda item: -item[1].value)
        for (higher, a), (lower, b) in combinations(ranked, 2):
            luck = variance / len(a.by_seed) + variance / len(b.by_seed)
            findings[group, higher, lower] = _test(a.averaged() - b.averaged(), luck, freedom)
    return _holm(findings)


def differences(ratios: Mapping[str, Ratio]) -> dict[tuple[str, str], Finding]:
    """Each model less each other one. A pair is tested once, and given in both orders."""
    gaps = {(a, b): gap for (_, a, b), gap in between({"": ratios}).items()}
    return gaps | {(b, a): -gap for (a, b), gap in gaps.items()}


def prompts_needed(tests: int) -> int:
    """With fewer, none of that many differences can be shown, however large: see `_test`."""
    return 1 + math.ceil(math.log2(tests / LEVEL))


def _spread(ratios: Sequence[Ratio]) -> tuple[float, int]:
    """The variance from seed to seed, pooled over the models, and its degrees of freedom."""
    freedom = sum(len(x.by_seed) - 1 for x in ratios)
    return sum(((x.by_seed - x.value) ** 2).sum() for x in ratios) / max(freedom, 1), freedom


def _test(ratio: Ratio, luck: float, freedom: int) -> Finding:
    """`luck` is the variance that seeds add. A sum of t variables has no formula: it is drawn."""
    value, pulls, prompts = ratio.value, ratio.by_prompt, ratio.prompts
    if prompts < ENOUGH:
        return Finding(value, -np.inf, np.inf, 1.0)
    t = np.random.default_rng(0).standard_t
    errors = (
        ((pulls**2).sum() * prompts / (prompts - 1)) ** 0.5 / len(pulls) * t(prompts - 1, DRAWS)
    )
    sizes = np.abs(errors + luck**0.5 * t(max(freedom, 1), DRAWS))
    # Prompts that all agree still leave the doubt of a binomial, and of a sign test.
    margin = round(float(np.quantile(sizes, 1 - LEVEL)), 12) or 1 - (LEVEL / 2) ** (1 / prompts)
    p = max(float((sizes >= abs(value)).mean()), 0.5 ** (prompts - 1))
    return Finding(value, value - margin, value + margin, p)


def _holm(findings: dict[Key, Finding]) -> dict[Key, Finding]:
    """Holm's correction: the chance that any of them is shown by luck stays within the level."""
    for rank, key in enumerate(sorted(findings, key=lambda key: findings[key].p)):
        if findings[key].p > LEVEL / (len(findings) - rank):
            break
        findings[key] = replace(findings[key], shown=True)
    return findings
