"""A batch as data. A *row* is one token on its way through the model."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

# In one call, over all its texts. A longer chunk, if the backend takes one, has a call to itself.
MAX_ROWS = 96

Array = Any  # NumPy's on the CPU backend, and torch's on the others. Both slice alike.


class Memory(dict[str, Array]):
    """The arrays that one text keeps between calls, by name."""

    def __init__(self) -> None:
        super().__init__()
        self.addresses: dict[Hashable, Any] = {}  # A backend's notes, good until an array moves.

    def __setitem__(self, name: str, array: Array) -> None:
        self.addresses.clear()
        super().__setitem__(name, array)


@dataclass(slots=True)
class Rows:
    """One text's part of a call: a tree of provisional rows on top of `base` committed positions.

    Row i follows row `parents[i]`, which is smaller than i; -1 is the committed text. A call
    computes the rows from `first` on, and earlier calls have computed those before.
    """

    base: int
    parents: Sequence[int]
    first: int = 0
    tokens: Sequence[int] = ()  # One for each of `parents`, if the call embeds them.
    memory: Memory = field(default_factory=Memory)
    dropped: int = 0  # Positions that have slid out of the caches that keep only a window.
    long: bool = False  # Whether RoPE takes its frequencies for long texts.

    @property
    def count(self) -> int:
        return len(self.parents) - self.first


Batch = Sequence[Rows]  # In the activations, each text's rows follow those of the text before.


def chain(count: int) -> range:
    """The parents of rows that follow one another."""
    return range(-1, count - 1)


def path(parents: Sequence[int], row: int) -> list[int]:
    """`row` and its ancestors, oldest first."""
    found = []
    while row >= 0:
        found.append(row)
        row = parents[row]
    return found[::-1]


def spans(batch: Batch) -> list[slice]:
    """Where each text's rows lie in the activations."""
    bounds = accumulate((rows.count for rows in batch), initial=0)
    return [slice(start, stop) for start, stop in pairwise(bounds)]


def calls(batch: Batch) -> list[list[Rows]]:
    """`batch` in parts that each fit one call."""
    parts, room = list[list[Rows]](), 0
    for rows in batch:
        if rows.count > room:
            parts.append([])
            room = MAX_ROWS
        parts[-1].append(rows)
        room -= rows.count
    return parts
