"""Contenders take turns, in an order that rotates, so that drift in speed favours nobody."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from tqdm import tqdm

Name = TypeVar("Name")
Task = TypeVar("Task")
Outcome = TypeVar("Outcome")


def rotated(names: list[Name], turn: int) -> list[Name]:
    first = turn % len(names)
    return names[first:] + names[:first]


def race(
    contenders: Mapping[Any, Callable[[Task], Outcome]],
    tasks: Sequence[Task],
    progress: bool = False,
    first: int = 0,
) -> dict[Any, list[Outcome]]:
    """A turn for each task. They are numbered from `first`."""
    outcomes: dict[Any, list[Outcome]] = {name: [] for name in contenders}
    with tqdm(desc="Timing", total=len(tasks) * len(contenders), disable=not progress) as bar:
        for turn, task in enumerate(tasks, first):
            for name in rotated(list(contenders), turn):
                outcomes[name].append(contenders[name](task))
                bar.update()
    return outcomes
