"""Where the rows of one call stand in the text."""

from collections.abc import Sequence
from dataclasses import dataclass

MAX_ROWS = 96  # Provisional rows at a time, and so the size of a prefill chunk.


@dataclass(frozen=True)
class Rows:
    """Provisional rows form a tree on top of `base` committed positions.

    Row i follows row `parents[i]`, which is smaller than i; -1 is the committed text. A call
    computes the rows from `first` on, and earlier calls have computed those before.
    """

    base: int
    parents: Sequence[int]
    first: int = 0
    tokens: Sequence[int] = ()  # One for each of `parents`, if the call embeds them.

    @classmethod
    def chain(cls, base: int, count: int) -> "Rows":
        return cls(base, range(-1, count - 1))

    @property
    def count(self) -> int:
        return len(self.parents) - self.first

    def path(self, row: int) -> list[int]:
        """`row` and its ancestors, oldest first."""
        path = []
        while row >= 0:
            path.append(row)
            row = self.parents[row]
        return path[::-1]
