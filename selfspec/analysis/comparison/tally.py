"""Every figure is a ratio of two sums over prompts, so one bootstrap serves them all."""

from collections.abc import Sequence
from typing import Any

from selfspec.intervals import Estimate, ratio

Tally = dict[str, tuple[float, float]]  # One prompt's numerator and denominator, by figure.
Row = dict[str, Any]  # The figures of one model, draft, temperature and k.
SHARES = "alpha", "acceptance", "top1_agreement"


def of_rounds(accepted: Sequence[int], rejections: int, k: int) -> Tally:
    """From the accepted prefix's length in each round of `k` tokens."""
    total, rounds = sum(accepted), len(accepted)
    return {
        "alpha": (total, k * rounds),
        "acceptance": (total, total + rejections),
        "tokens_per_round": (total + rounds, rounds),
        **{f"position {i}": (sum(n > i for n in accepted), rounds) for i in range(k)},
    }


def surviving(tally: Tally, k: int) -> list[int]:
    """How many rounds accepted at least 0, 1, … k tokens."""
    counts = [tally[f"position {i}"] for i in range(k)]
    return [int(counts[0][1]), *(int(accepted) for accepted, _ in counts)]


def estimate(tallies: Sequence[Tally], name: str) -> Estimate:
    return ratio((tally[name] for tally in tallies if name in tally), name in SHARES)
