"""A tree of provisional tokens on top of a text."""

from collections.abc import Sequence

from selfspec.blocks.state import State
from selfspec.kernels.rows import Rows


class Tree:
    """Node 0 follows the text that `state` has committed, and parents precede children."""

    def __init__(self, state: State, token: int) -> None:
        self.state = state
        self.tokens, self.parents, self.depths = [token], [-1], [0]
        self.lowered = 0  # Nodes that have been taken as far as the cut.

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
        return len(self) - 1

    def children(self, node: int) -> list[int]:
        return [child for child, parent in enumerate(self.parents) if parent == node]

    def rows(self, first: int = 0, end: int | None = None) -> Rows:
        """The nodes from `first` to `end`, for the kernels."""
        state = self.state
        return Rows(state.length, self.parents[:end], first, self.tokens[:end], state.memory)
