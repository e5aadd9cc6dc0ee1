"""A tree of provisional tokens on top of a text, laid out in rows."""

from collections.abc import Hashable, Sequence

from selfspec.blocks.state import State
from selfspec.kernels.rows import Rows


class Tree:
    """Row 0 follows the text that `state` has committed, and parents precede children."""

    def __init__(self, state: State, token: int) -> None:
        self.state = state
        self.tokens, self.parents, self.depths = [token], [-1], [0]
        self._seen: dict[Hashable, int] = {}

    @classmethod
    def chain(cls, state: State, tokens: Sequence[int]) -> "Tree":
        tree = cls(state, tokens[0])
        for parent, token in enumerate(tokens[1:]):
            tree.add(parent, token)
        return tree

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, parent: int, token: int) -> int:
        self.tokens.append(token)
        self.parents.append(parent)
        self.depths.append(self.depths[parent] + 1)
        return len(self.tokens) - 1

    def unseen(self, reader: Hashable) -> Rows:
        """The rows that are new since `reader` last asked."""
        first, self._seen[reader] = self._seen.get(reader, 0), len(self)
        return self.rows(first)

    def rows(self, first: int = 0, end: int | None = None) -> Rows:
        """The rows from `first` to `end`, for the kernels."""
        state, parents, tokens = self.state, self.parents[:end], self.tokens[:end]
        dropped = state.window.start
        return Rows(state.length, parents, first, tokens, state.memory, dropped, state.long)
