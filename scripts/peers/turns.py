"""Contenders take turns, so that drift in the machine's speed favours nobody."""

from collections.abc import Callable, Mapping, Sequence
from statistics import median
from typing import TypeVar

from tqdm import trange

Outcome = TypeVar("Outcome")


def take_turns(
    contenders: Mapping[str, Callable[[int], Outcome]], turns: int
) -> dict[str, list[Outcome]]:
    """Each is told the number of the turn."""
    names = list(contenders)
    outcomes: dict[str, list[Outcome]] = {name: [] for name in names}
    for turn in trange(turns, desc="Timing"):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            outcomes[name].append(contenders[name](turn))
    return outcomes


def ratio(values: Sequence[float], others: Sequence[float]) -> str:
    """The median over the turns, and the range."""
    ratios = [a / b for a, b in zip(values, others, strict=True)]
    return f"{median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"
