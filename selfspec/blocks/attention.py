"""Grouped-query attention."""

from dataclasses import dataclass

from selfspec.blocks.block import Arrays, Block, Norm, split
from selfspec.description import Activation
from selfspec.kernels import ops
from selfspec.kernels.ops import Buffer
from selfspec.kernels.rows import Array


@dataclass(eq=False)
class Rope:
    """`angles` is filled once in each call, for all the layers that share it."""

    frequencies: Array
    factor: float
    angles: Buffer

    def op(self) -> ops.Angles:
        return ops.Angles(self.angles, self.frequencies, self.factor)


@dataclass(eq=False)
class Attention(Block):
    """See `description.Attention`."""

    key_heads: int
    head_width: int
    factor: float
    rope: Rope | None
    norm: Norm | None
    window: int
    half_cache: bool

    def cache(self, capacity: int) -> Arrays:
        width = self.head_width
        keys, values = self.backend.cache(self.key_heads, width, width, capacity, self.half_cache)
        return {"keys": keys, "values": values}

    def forward(self, x: Buffer, residual: Buffer) -> list[ops.Op]:
        wide, narrow = self.out.inputs, self.key_heads * self.head_width
        projected = self.backend.scratch("projected", self.project.outputs)
        mixed = self.backend.scratch("mixed", wide)
        q, k, v, gate = split(projected, wide, narrow, narrow)
        qk = projected[:, : wide + narrow]
        cache = self.slot("keys"), self.slot("values")

        steps: list[ops.Op] = [self.project.matmul(x, projected)]
        if self.norm:
            steps.append(self.norm.op(qk, qk))
        if self.rope:
            steps.append(ops.Rotate(qk, self.rope.angles, self.head_width))
        steps += [
            ops.Store(k, v, *cache, self.key_heads),
            ops.Attend(q, mixed, *cache, self.key_heads, wide // narrow, self.factor, self.window),
        ]
        if gate.shape[1]:
            steps.append(ops.Activate(gate, mixed, Activation.SIGMOID, mixed))
        return [*steps, self.out.matmul(mixed, residual, add=True)]

    def commit(self) -> list[ops.Op]:
        return [ops.KeepCache(self.slot("keys"), self.slot("values"), self.key_heads)]
