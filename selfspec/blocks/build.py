"""From a description and its weights to a model that runs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import groupby

import numpy as np

from selfspec import description as spec
from selfspec.blocks.attention import Attention, Rope
from selfspec.blocks.block import Block, Norm
from selfspec.blocks.mlp import Mlp
from selfspec.blocks.model import Branch, Embedding, Model
from selfspec.blocks.recurrent import DeltaNet, Mamba2, Recurrent
from selfspec.kernels.backend import Backend, Matrix
from selfspec.kernels.rows import Array
from selfspec.precision import FULL, Precision, Rounding


class Weights(ABC):
    """The values behind a description's names."""

    @abstractmethod
    def backend(self, name: str) -> Backend:
        """The one that will run this weight."""

    @abstractmethod
    def read(self, name: str) -> Array:
        """In its stored precision, as an array that its backend takes."""

    def values(self, name: str) -> np.ndarray:
        """A small weight, in fp32."""
        backend = self.backend(name)
        return backend.host(backend.vector(self.read(name)))

    def gains(self, norm: spec.Norm) -> np.ndarray:
        values = {name: self.values(name) for name in set(norm.weights)}
        return np.concatenate([values[name] for name in norm.weights]) + norm.offset

    def is_quantized(self, name: str) -> bool:
        return False

    def release(self, name: str) -> None:  # noqa: B027
        """Hears that a weight has been copied, and will not be read again."""


def build(
    description: spec.Description,
    weights: Weights,
    precision: Precision = FULL,
    packed: Callable[[], object] = lambda: None,
) -> Model:
    """Calls `packed` after each layer."""
    route: list[Branch] = []
    for model in layer_by_layer(description, weights, precision):
        route += model.route
        packed()
    return replace(model, route=tuple(route))


def layer_by_layer(
    description: spec.Description, weights: Weights, precision: Precision = FULL
) -> Iterator[Model]:
    """For each layer, a model that has that one alone."""
    builder = _Builder(weights, precision.roundings(description), precision.half_cache)
    # These are the largest matrices, so they are read while memory is still empty.
    embedding = builder.embedding(description.embedding, description.embedding_scale)
    tied = description.lm_head == description.embedding
    lm_head = embedding if tied else builder.embedding(description.lm_head)
    lm_head = replace(lm_head, factor=description.logit_scale)
    positions = builder.embedding(description.positions) if description.positions else None
    norm = builder.norm(description.norm, lm_head.backend)
    for _, branches in groupby(description.branches(), lambda branch: branch[0]):
        route = tuple(builder.branch(*branch) for branch in branches)
        yield Model(embedding, positions, route, norm, lm_head, description.max_positions)


def quantize(parts: list[Array], how: Rounding, weights: Weights, backend: Backend) -> Matrix:
    """An input's error counts by its square, of which a norm's gain is a guess with no data."""
    exact = backend.pack(parts, lasting=False)
    squares = weights.gains(how.norm) ** 2 if how.norm else np.ones(exact.inputs)
    return backend.round(exact, how.bits, backend.vector(squares + squares.mean() / 100))


class _Builder:
    def __init__(
        self, weights: Weights, roundings: dict[spec.Linear, Rounding], half_cache: bool
    ) -> None:
        self.weights, self.roundings, self.half_cache = weights, roundings, half_cache
        self.ropes: dict[tuple[spec.Rope, Backend], Rope] = {}

    def backend(self, linear: spec.Linear) -> Backend:
        return self.weights.backend(linear.slices[0].weight)

    def matrix(self, linear: spec.Linear) -> Matrix:
        backend, slices = self.backend(linear), linear.slices
        stored = {name: self.weights.read(name) for name in {x.weight for x in slices}}
        wholes = (stored[x.weight].T if x.transposed else stored[x.weight] for x in slices)
        parts = [whole[x.start : x.stop] for whole, x in zip(wholes, slices, strict=True)]
        rounding = self.roundings.get(linear)
        matrix = (
            quantize(parts, rounding, self.weights, backend) if rounding else backend.pack(parts)
        )
        for name in stored if len(slices) > 1 else ():
            self.weights.release(name)

        scale = np.concatenate([np.full(x.stop - x.start, x.scale, np.float32) for x in slices])
        if linear.input_scale != 1 or (scale != 1).any():
            matrix.scale = backend.vector(scale * linear.input_scale)
        if any(x.bias for x in slices):
            biases = [
                self.weights.values(x.bias)[x.start : x.stop]
                if x.bias
                else np.zeros(x.stop - x.start)
                for x in slices
            ]
            matrix.bias = backend.vector(np.concatenate(biases) * scale)
        return matrix

    def embedding(self, linear: spec.Linear, factor: float = 1) -> Embedding:
        return Embedding(self.backend(linear), self.matrix(linear), factor)

    def norm(self, norm: spec.Norm, backend: Backend) -> Norm:
        bias = backend.vector(self.weights.values(norm.bias)) if norm.bias else None
        return Norm(
            backend.vector(self.weights.gains(norm)), norm.eps, bias, norm.centre, norm.group
        )

    def rope(self, rope: spec.Rope, backend: Backend) -> Rope:
        if (rope, backend) not in self.ropes:
            frequencies = backend.vector(np.array(rope.frequencies))
            angles = backend.buffer(2 * len(frequencies))
            self.ropes[rope, backend] = Rope(frequencies, rope.factor, angles)
        return self.ropes[rope, backend]

    def branch(self, layer: int, stage: int, norm: spec.Norm, x: spec.Block) -> Branch:
        block = self.block(f"{layer}.{stage}.{x.kind}", x)
        return Branch(layer, stage, x.kind, self.norm(norm, block.backend), block)

    def block(self, name: str, x: spec.Block) -> Block:
        backend = self.backend(x.project)
        common = name, backend, self.matrix(x.project), self.matrix(x.out)
        if isinstance(x, spec.Mlp):
            return Mlp(*common, x.activation)
        norm = self.norm(x.norm, backend) if x.norm else None
        if isinstance(x, spec.Attention):
            rope = self.rope(x.rope, backend) if x.rope else None
            return Attention(
                *common, x.key_heads, x.head_width, x.factor, rope, norm, x.window, self.half_cache
            )

        block: Recurrent = (Mamba2 if isinstance(x, spec.Mamba2) else DeltaNet)(
            *common,
            taps=backend.vector(self.weights.values(x.taps)[:, 0].T),
            tap_bias=backend.vector(self.weights.values(x.tap_bias)) if x.tap_bias else None,
            activation=x.activation,
            step_bias=backend.vector(self.weights.values(x.step_bias)),
            rate=backend.vector(-np.exp(self.weights.values(x.log_rate))),
            key_heads=x.key_heads,
            key_width=x.key_width,
            norm=norm,
            norm_before_gate=x.norm_before_gate,
        )
        if isinstance(x, spec.Mamba2):
            block.skip = backend.vector(self.weights.values(x.skip))
            block.step_limits = x.least_step, math.inf if x.most_step is None else x.most_step
        else:  # Unit length is an RMS norm scaled by 1/sqrt(width); queries take that factor twice.
            scales = np.repeat([1 / x.key_width, x.key_width**-0.5], x.key_heads * x.key_width)
            block.key_norm = Norm(backend.vector(scales), 1e-6 / x.key_width, group=x.key_width)
        return block
