"""A model with its weights in place. `description` explains layers and stages."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from selfspec.blocks.block import Block, Norm
from selfspec.errors import SelfspecError
from selfspec.kernels.backend import Backend, Matrix
from selfspec.kernels.rows import Array
from selfspec.locks import Lock


@dataclass(frozen=True, eq=False)
class Branch:
    """A block at its place in the model."""

    layer: int
    stage: int  # Within the layer. The branches of a stage read one norm.
    kind: str  # "attention", "recurrent" or "mlp".
    norm: Norm
    block: Block

    @property
    def place(self) -> tuple[int, int]:
        return self.layer, self.stage


Route = tuple[Branch, ...]  # The branches that a pass runs, in order.


@dataclass
class Embedding:
    """A matrix with a row for each token or position. An LM head is one too."""

    backend: Backend
    matrix: Matrix
    factor: float = 1.0

    def __getitem__(self, ids: Sequence[int]) -> np.ndarray:
        return self._scaled(self.backend.unpack(self.matrix, ids))

    def scores(self, x: Array) -> np.ndarray:
        return self._scaled(self.backend.multiply(self.matrix, x))

    def _scaled(self, x: np.ndarray) -> np.ndarray:
        return x if self.factor == 1 else x * self.factor


@dataclass(eq=False)
class Model:
    """Layers share scratch buffers, so whoever runs the model holds its `lock`."""

    embedding: Embedding
    positions: Embedding | None
    route: Route
    norm: Norm
    lm_head: Embedding
    max_positions: int
    lock: Lock = field(default_factory=Lock)

    def __post_init__(self) -> None:
        self.layers = self.route[-1].layer + 1
        self.width, self.vocabulary = self.lm_head.matrix.inputs, self.lm_head.matrix.outputs
        self.backend = self.lm_head.backend
        parts = self.embedding, self.positions, self.lm_head, *(x.block for x in self.route)
        self.chunk = min(x.backend.chunk for x in parts if x)  # Rows of a prompt in one pass.

    def below(self, layer: int) -> Route:
        return tuple(branch for branch in self.route if branch.layer < layer)

    def bytes(self, route: Route) -> int:
        """The weights that a pass over `route` and the LM head reads."""
        return int(self.lm_head.matrix.packed.nbytes) + sum(x.block.bytes for x in route)

    @property
    def bits(self) -> float:
        """Of a weight in its blocks, on average."""
        matrices = [m for x in self.route for m in (x.block.project, x.block.out)]
        return (
            8 * sum(x.block.bytes for x in self.route) / sum(m.outputs * m.inputs for m in matrices)
        )

    def check(self, tokens: Sequence[int], length: int) -> None:
        """Raises unless it can read `tokens`, in a text of `length`. The kernels check nothing."""
        if self.positions and length > self.max_positions:
            most = self.max_positions
            raise SelfspecError(f"the text is longer than the model's {most} positions")
        if not 0 <= min(tokens) <= max(tokens) < self.embedding.matrix.outputs:
            raise SelfspecError("the text has a token id outside the model's vocabulary")
