"""Compares two contenders turn by turn."""

from collections.abc import Sequence
from statistics import median


def ratio(values: Sequence[float], others: Sequence[float]) -> str:
    """The median over the turns, and the range."""
    ratios = [a / b for a, b in zip(values, others, strict=True)]
    return f"{median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"
