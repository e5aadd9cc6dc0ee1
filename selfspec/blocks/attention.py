"""Grouped-query attention."""

from dataclasses import dataclass

from torch import Tensor

from selfspec.blocks.block import Block, Memory, Norm
from selfspec.kernels import ops
from selfspec.kernels.backend import Matrix


@dataclass
class Rope:
    """`angles` is filled once in each call, for all the layers that share it."""

    frequencies: Tensor
    factor: float
    angles: Tensor

    def op(self) -> ops.Angles:
        return ops.Angles(self.angles, self.frequencies, self.factor)


@dataclass(eq=False)
class Attention(Block):
    """`project` gives [queries | keys | values], then a sigmoid gate if the model has one."""

    project: Matrix
    out: Matrix
    key_heads: int
    head_width: int
    factor: float
    rope: Rope | None = None
    norm: Norm | None = None  # On [queries | keys], head by head.
    window: int = 0

    def cache(self, capacity: int) -> Memory:
        width = self.head_width
        keys, values = self.backend.cache(self.key_heads, width, width, capacity)
        return {"keys": keys, "values": values}

    def forward(self, x: Tensor, residual: Tensor, memory: Memory) -> list[ops.Op]:
        wide, narrow = self.out.inputs, self.key_heads * self.head_width
        projected = self.backend.scratch("projected", self.project.outputs)
        mixed = self.backend.scratch("mixed", wide)
        q, k, v, gate = projected.tensor_split([wide, wide + narrow, wide + 2 * narrow], 1)
        qk = projected[:, : wide + narrow]
        cache = memory["keys"], memory["values"]

        steps: list[ops.Op] = [self.project.product(x, projected)]
        if self.norm:
            steps.append(self.norm.op(qk, qk))
        if self.rope:
            steps.append(ops.Rotate(qk, self.rope.angles, self.head_width))
        steps += [
            ops.Store(k, v, *cache, self.key_heads),
            ops.Attend(q, mixed, *cache, self.key_heads, wide // narrow, self.factor, self.window),
        ]
        if gate.shape[1]:
            steps.append(ops.Activate(gate, mixed, ops.Activation.SIGMOID, mixed))
        return [*steps, self.out.product(mixed, residual, add=True)]

    def commit(self, memory: Memory) -> list[ops.Op]:
        return [ops.KeepCache(memory["keys"], memory["values"], self.key_heads)]
