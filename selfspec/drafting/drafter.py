"""What the planner asks of a network that drafts."""

from abc import ABC, abstractmethod

import numpy as np
from torch import Tensor

from selfspec.blocks.context import Tree


class Drafter(ABC):
    ids: np.ndarray  # The tokens that it scores.
    cost: float  # The weights that a step reads, as a share of a full pass's.

    @abstractmethod
    def step(self, tree: Tree) -> Tensor:
        """Logits over `ids` after each node that is new since the last step on this tree."""

    def catch_up(self) -> None:  # noqa: B027
        """Reads what the context has committed, if the drafter keeps a state of its own."""
