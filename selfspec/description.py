"""A model as data: its layers, and the name of each weight, but none of the weights' values.

An adapter writes a description. The backends, the fingerprint and the cache all read it.

A layer is a list of stages. A stage normalises the residual once, and each of its blocks adds to
the residual. A dense layer is [attention], [mlp]. A parallel hybrid's is [attention, recurrent],
[mlp]. An interleaved stack's is [attention] or [recurrent], then [mlp]. In a mixture of experts,
the last stage is [experts], or [experts, mlp] if one expert is shared by all tokens.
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
    inputs: tuple[int, int] | None = None  # If it has only the inputs in this range.


class Linear(Data, frozen=True):
    """Slices side by side, which run as one matrix on `input_scale` times the input."""

    slices: tuple[Slice, ...]
    input_scale: float = 1.0

    @property
    def outputs(self) -> int:
        return sum(part.stop - part.start for part in self.slices)


class Norm(Data, frozen=True):
    """An RMS norm, or a layer norm if `centre`. It scales by `offset` plus its weights."""

    # Side by side. A name comes once for each head that shares it. None is a group with no gain.
    weights: tuple[str | None, ...]
    eps: float
    group: int  # Columns that are normalised together.
    offset: float = 0.0
    centre: bool = False
    bias: str | None = None


class Rope(Data, frozen=True):
    frequencies: tuple[float, ...]
    factor: float = 1.0
    long: tuple[float, ...] = ()  # Those for a long text: see `Description.longest_short`.


class _Block(Data, frozen=True):
    kind: ClassVar[str]  # As a skip set names it.
    project: Linear
    out: Linear

    def linears(self) -> tuple[Linear, ...]:
        """Its matrices that may be quantised."""
        return self.project, self.out


class Attention(_Block, frozen=True, tag="attention"):
    """`project` gives [queries | keys | values], then a sigmoid gate if the model has one."""

    kind: ClassVar[str] = "attention"
    key_heads: int
    head_width: int
    factor: float  # On the scores.
    rope: Rope | None = None
    norm: Norm | None = None  # On [queries | keys], and any values that it reaches.
    window: int = 0
    growth: float = 0.0  # Queries are scaled by 1 + growth * log(1 + position // period).
    period: int = 0
    cache_of: int | None = None  # A layer whose keys and values it reads, having none of its own.


class Mlp(_Block, frozen=True, tag="mlp"):
    """`project` gives [gate | value] if it is twice as wide as the input of `out`.

    If it has one output more, the sigmoid of that scales the whole block.
    """

    kind: ClassVar[str] = "mlp"
    activation: Activation


class Experts(_Block, frozen=True, tag="experts"):
    """Gated MLPs, of which each token takes the `top` that the router scores highest.

    `project` and `out` have the experts' outputs one after another. An expert's share in the sum is
    the softmax of its score: among the chosen if `normalise`, and otherwise among all.
    """

    kind: ClassVar[str] = "experts"
    activation: Activation
    router: Linear  # It is small, and its errors change the choice, so it is never quantised.
    top: int
    normalise: bool = True
    scale: float = 1.0
    scales: str | None = None  # One more for each expert.
    router_norm: Norm | None = None  # If the router reads the residual through a norm of its own.


class LayerEmbedding(_Block, frozen=True, tag="embedding"):
    """A layer's own look at the token: out(activation(project(x)) * input).

    The input is norm(context(the token's embedding)) + table_scale * table[token].
    """

    kind: ClassVar[str] = "embedding"
    activation: Activation
    context: Linear
    norm: Norm
    table: Linear
    table_scale: float

    def linears(self) -> tuple[Linear, ...]:
        return self.project, self.out, self.context, self.table


class ShortConvolution(_Block, frozen=True, tag="convolution"):
    """`project` gives [B | C | x], and `out` takes C * convolution(B * x)."""

    kind: ClassVar[str] = "recurrent"
    taps: str  # [channels, 1, taps]
    tap_bias: str | None


class Recurrent(_Block, frozen=True):
    """`project` gives [gate | inputs of the convolution | numbers for each head]."""

    kind: ClassVar[str] = "recurrent"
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


Block = Attention | Mlp | Experts | LayerEmbedding | ShortConvolution | Mamba2 | DeltaNet


class Stage(Data, frozen=True):
    """residual += post_norm(the sum of the blocks, each on norm(residual))"""

    norm: Norm | None
    blocks: tuple[Block, ...]
    post_norm: Norm | None = None
    # In place of `norm`, and only with a `post_norm`: each block's own, before it and after it.
    own_norms: tuple[tuple[Norm, Norm], ...] = ()

    def branches(self) -> Iterator[tuple[Norm | None, Block, Norm | None]]:
        """Each block, between the norm that it reads and any of its own that follows."""
        norms = self.own_norms or [(self.norm, None)] * len(self.blocks)
        return ((a, block, b) for block, (a, b) in zip(self.blocks, norms, strict=True))


class Description(Data, frozen=True):
    embedding: Linear  # A row for each token.
    layers: tuple[tuple[Stage, ...], ...]
    norm: Norm
    lm_head: Linear  # Equal to `embedding` if the two are tied.
    max_positions: int
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    positions: Linear | None = None  # A row for each position, if they are learned.
    layer_scales: tuple[float, ...] = ()  # On the residual, after each layer.
    logit_cap: float = 0.0  # If it has one, logits become cap * tanh(logits / cap).
    longest_short: int = 0  # A longer text has its RoPE's `long` frequencies at every position.

    def branches(self) -> Iterator[tuple[Norm | None, Block]]:
        """Each block in order, after the norm that it reads."""
        stages = (stage for layer in self.layers for stage in layer)
        return ((norm, block) for stage in stages for norm, block, _ in stage.branches())

    def linears(self) -> Iterator[Linear]:
        """The matrices that a pass reads, the embedding and LM head first."""
        yield from (self.embedding, self.lm_head)
        for _, block in self.branches():
            yield from block.linears()


class PredictionLayer(Data, frozen=True):
    """A layer for multi-token prediction, which a checkpoint may hold beside its model.

    It guesses a token's final state from x = [the token's embedding | the previous final state],
    as norm(stages(fuse(input_norm(x)))).
    """

    input_norm: Norm
    fuse: Linear
    stages: tuple[Stage, ...]  # Attention, and then the MLP or experts.
    norm: Norm
