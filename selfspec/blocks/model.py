"""A model with its weights in place. `description` explains layers and stages."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from selfspec.blocks.block import Block, Norm
from selfspec.blocks.experts import Experts
from selfspec.errors import SelfspecError
from selfspec.host.locks import Lock
from selfspec.kernels import ops
from selfspec.kernels.backend import Backend, Matrix
from selfspec.kernels.rows import Array


@dataclass(frozen=True, eq=False)
class Branch:
    """A block at its place in the model."""

    layer: int
    stage: int  # Within the layer.
    kind: str  # As the block's description has it.
    norm: Norm | None
    block: Block
    own_norm: Norm | None = None  # On the block's output.
    post_norm: Norm | None = None  # Its stage's.
    scale: float = 1.0  # Its layer's. A layer that has one cannot be cut in two.
    _thinned: dict[int, "Branch"] = field(default_factory=dict, init=False)

    @property
    def place(self) -> tuple[int, int]:
        return self.layer, self.stage

    def thinned(self, top: int) -> "Branch":
        """With no more than `top` experts for a row. It is the same branch each time."""
        assert isinstance(self.block, Experts)
        if top >= self.block.top:
            return self
        return self._thinned.setdefault(top, replace(self, block=replace(self.block, top=top)))


Route = tuple[Branch, ...]  # The branches that a pass runs, in order.


@dataclass(frozen=True, eq=False)
class PredictionLayer:
    """See `description.PredictionLayer`. Only drafts run it."""

    input_norm: Norm
    fuse: Matrix
    route: Route
    norm: Norm


class Sparsity(NamedTuple):
    share: float = 0.0  # Of the weights that one row reads, those of experts.
    density: float = 1.0  # The share of the experts that it takes.

    def more_read(self, rows: float) -> float:
        """The experts that `rows` read beyond one row's, in those, if each picks at random."""
        return float((1 - (1 - self.density) ** rows) / self.density - 1)


DENSE = Sparsity()


@dataclass
class Embedding:
    """A matrix with a row for each token or position. An LM head is one too."""

    backend: Backend
    matrix: Matrix
    factor: float = 1.0
    cap: float = 0.0  # On its scores.
    stretch: Array | None = None  # Of a rounded LM head's columns. Only `scores` undoes it.

    def op(self, out: ops.Buffer) -> ops.Embed:
        return ops.Embed(out, self.matrix.packed, self.factor, format=self.matrix.format)

    def __getitem__(self, ids: Sequence[int]) -> np.ndarray:
        assert self.stretch is None
        return self._scaled(self.backend.unpack(self.matrix, ids))

    def scores(self, x: Array) -> np.ndarray:
        x = x if self.stretch is None else x / self.stretch
        return self.capped(self._scaled(self.backend.multiply(self.matrix, x)))

    def capped(self, scores: np.ndarray) -> np.ndarray:
        return self.cap * np.tanh(scores / self.cap) if self.cap else scores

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
    longest_short: int = 0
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
        """The weights that one row reads on `route` and in the LM head."""
        return int(self.lm_head.matrix.packed.nbytes) + sum(x.block.bytes for x in route)

    @property
    def _matrices(self) -> list[Matrix]:
        return [m for x in self.route for m in (x.block.project, x.block.out)]

    @property
    def stored_bytes(self) -> int:
        """As `bytes` of the whole route, but with every expert."""
        return self.bytes(()) + sum(int(x.packed.nbytes) for x in self._matrices)

    @property
    def bits(self) -> float:
        """Of a weight in its blocks, on average."""
        stored = sum(int(x.packed.nbytes) for x in self._matrices)
        return 8 * stored / sum(x.outputs * x.inputs for x in self._matrices)

    @property
    def sparsity(self) -> Sparsity:
        if not (experts := [x.block for x in self.route if x.block.density < 1]):
            return DENSE
        return Sparsity(sum(x.bytes for x in experts) / self.bytes(self.route), experts[0].density)

    def is_long(self, length: int) -> bool:
        """A long text has other RoPE frequencies, and so shares no state with a short one."""
        return 0 < self.longest_short < length

    def check(self, tokens: Sequence[int], length: int) -> None:
        """Raises unless it can read `tokens`, in a text of `length`. The kernels check nothing."""
        if self.positions and length > self.max_positions:
            most = self.max_positions
            raise SelfspecError(f"the text is longer than the model's {most} positions")
        if not 0 <= min(tokens) <= max(tokens) < self.embedding.matrix.outputs:
            raise SelfspecError("the text has a token id outside the model's vocabulary")
