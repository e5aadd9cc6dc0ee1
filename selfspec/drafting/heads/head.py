"""What the exit head and a checkpoint's prediction layer have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

import numpy as np

from selfspec.blocks.block import Stateful
from selfspec.blocks.model import Model
from selfspec.kernels import ops
from selfspec.kernels.ops import Buffer


class Head(Stateful, ABC):
    """Predicts a position's final state, and scores a shortlist of tokens with the LM head's rows.

    Its input is the first `columns` of the position's `HiddenStates`, and the previous final state.
    Its `name` is as in `Chunk.rung`.
    """

    columns: int
    first = 0  # The first position of a text that it reads.

    def __init__(self, name: str, model: Model, ids: np.ndarray, own_bytes: Iterable[int]) -> None:
        super().__init__(name, model.backend)
        self.ids, self.known = ids, set(ids.tolist())
        bits = 6 if model.bits < 16 else 8  # It must be cheap beside a quantised target too.
        self.scorer = self.backend.pack_draft(model.lm_head[ids.tolist()], bits)
        self.bytes = sum(own_bytes) + self.scorer.packed.nbytes  # That a step reads.

    @abstractmethod
    def remember(self, x: Buffer, residual: Buffer) -> list[ops.Op]:
        """The first half of `forward`, which is all that a position needs to be attended to."""

    @abstractmethod
    def forward(self, x: Buffer, residual: Buffer) -> list[ops.Op]:
        """Ops that leave the predicted final state in `residual`."""
