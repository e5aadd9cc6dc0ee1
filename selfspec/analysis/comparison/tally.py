"""Every figure is a ratio of two sums over prompts, so one bootstrap serves them all."""

from collections.abc import Sequence

import numpy as np

Tally = dict[str, tuple[float, float]]  # One prompt's numerator and denominator, by figure.
RESAMPLES = 2000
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


def estimate(tallies: Sequence[Tally], name: str) -> tuple[float | None, list[float] | None]:
    """The figure and its 95% interval. One prompt gives no interval; none, no figure."""
    pairs = np.array([tally[name] for tally in tallies if tally.get(name, (0, 0))[1]], float)
    if not len(pairs):
        return None, None
    value = float(pairs[:, 0].sum() / pairs[:, 1].sum())
    if len(pairs) == 1:
        return value, None
    if value in (0, 1) and name in SHARES:  # Resampling would show no doubt at all.
        unseen = 1 - 0.025 ** (1 / len(pairs))
        return value, [1 - unseen, 1] if value else [0, unseen]
    sums = np.random.default_rng(0).choice(pairs, (RESAMPLES, len(pairs))).sum(1)
    return value, np.quantile(sums[:, 0] / sums[:, 1], [0.025, 0.975]).tolist()
