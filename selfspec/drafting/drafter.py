"""A drafter: a part of the model that scores the next tokens, for a source to guess from."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from selfspec.blocks.state import State
from selfspec.blocks.tree import Tree


@dataclass
class Scores:
    logits: np.ndarray  # [rows, ids], for the last rows of a tree.
    ids: np.ndarray  # The tokens that were scored.

    def of_row(self, row: int) -> np.ndarray:
        return np.asarray(self.logits[row])


class Drafter(ABC):
    """One drafter serves any number of texts."""

    name: str  # As in `Chunk.rung`.
    cost: float  # The weights that a step reads, as a share of a full pass's.

    def start(self, state: State, tokens: list[int]) -> Any:  # noqa: B027
        """Reads a text's prompt, if it keeps a state of its own, and returns that.

        `tokens` is the text's own list, which will grow.
        """

    @abstractmethod
    def step(self, texts: Sequence[tuple[Any, Tree]]) -> list[Scores]:
        """Scores what follows each row that is new since the last step on its tree.

        Each tree comes with what `start` returned for its text.
        """


def predicted_speedup(acceptance: float, length: int, cost: float) -> float:
    """Theorem 3.8 of Leviathan et al., which takes verification to cost one pass."""
    return sum(acceptance**i for i in range(length + 1)) / (length * cost + 1)
