"""A model as data: its layers, and the name of each weight, but none of the weights' values.

An adapter writes a description. The backends, the fingerprint and the cache all read it.

A layer is a list of stages. A stage normalises the residual once, and each of its blocks adds to
the residual. A dense layer is [attention], [mlp]. A parallel hybrid's is [attention, recurrent],
[mlp]. An interleaved stack's is [attention] or [recurrent], then [mlp].
"""

from collections.abc import Iterator
from enum import IntEnum
from typing import ClassVar

from msgspec import Struct


class Data(Struct, frozen=True, omit_defaults=True):
    """Compared by value, and saved as JSON."""


class Activation(IntEnum):
    NONE = 0
    SILU = 1
    SIGMOID = 2
    RELU = 3
    GELU = 4
    GELU_TANH = 5


class Slice(Data, frozen=True):
    """Outputs `start` to `stop` of a stored layer: scale * (x @ weight.T + bias)."""

    weight: str
    start: int
    stop: int
    bias: str | None = None
    scale: float = 1.0  # It stays out of the weights, which would round.
    transposed: bool = False  # Stored as [inputs, outputs].


class Linear(Data, frozen=True):
    """Slices side by side, which run as one matrix on `input_scale` times the input."""

    slices: tuple[Slice, ...]
    input_scale: float = 1.0

    @property
    def outputs(self) -> int:
        return sum(part.stop - part.start for part in self.slices)


class Norm(Data, frozen=True):
    """An RMS norm, or a layer norm if `centre`. It scales by `offset` plus its weights."""

    weights: tuple[str, ...]  # Side by side. A name comes once for each head that shares it.
    eps: float
    group: int  # Columns that are normalised together.
    offset: float = 0.0
    centre: bool = False
    bias: str | None = None


class Rope(Data, frozen=True):
    frequencies: tuple[float, ...]
    factor: float = 1.0


class Attention(Data, frozen=True, tag="attention"):
    """`project` gives [queries | keys | values], then a sigmoid gate if the model has one."""

    kind: ClassVar[str] = "attention"
    project: Linear
    out: Linear
    key_heads: int
    head_width: int
    factor: float  # On the scores.
    rope: Rope | None = None
    norm: Norm | None = None  # On [queries | keys], head by head.
    window: int = 0


class Mlp(Data, frozen=True, tag="mlp"):
    """`project` gives [gate | value] if it is twice as wide as the input of `out`."""

    kind: ClassVar[str] = "mlp"
    project: Linear
    out: Linear
    activation: Activation


class Recurrent(Data, frozen=True):
    """`project` gives [gate | inputs of the convolution | numbers for each head]."""

    kind: ClassVar[str] = "recurrent"
    project: Linear
    out: Linear
    taps: str  # The convolution's weight, [channels, 1, taps].
    tap_bias: str | None
    activation: Activation
    step_bias: str
    log_rate: str  # Of each head's decay.
    key_heads: int
    key_width: int
    norm: Norm | None
    norm_before_gate: bool


class Mamba2(Recurrent, frozen=True, tag="mamba2"):
    """The convolution covers [x | B | C], and each head has its dt."""

    skip: str
    least_step: float = 0.0
    most_step: float | None = None


class DeltaNet(Recurrent, frozen=True, tag="deltanet"):
    """The convolution covers [q | k | v], and the heads' numbers are [a | b]."""


Block = Attention | Mlp | Mamba2 | DeltaNet


class Stage(Data, frozen=True):
    norm: Norm
    blocks: tuple[Block, ...]


class Description(Data, frozen=True):
    embedding: Linear  # A row for each token.
    layers: tuple[tuple[Stage, ...], ...]
    norm: Norm
    lm_head: Linear  # Equal to `embedding` if the two are tied.
    max_positions: int
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    positions: Linear | None = None  # A row for each position, if they are learned.

    def branches(self) -> Iterator[tuple[int, int, Norm, Block]]:
        """Each block in order, after its layer, its stage in that layer and the norm it reads."""
        for layer, stages in enumerate(self.layers):
            for index, stage in enumerate(stages):
                yield from ((layer, index, stage.norm, block) for block in stage.blocks)

    def linears(self) -> Iterator[Linear]:
        """The matrices that a pass reads, the embedding and LM head first."""
        yield from (self.embedding, self.lm_head)
        for *_, block in self.branches():
            yield from (block.project, block.out)
