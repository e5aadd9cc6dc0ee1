"""The feed-forward block."""

from dataclasses import dataclass

from torch import Tensor

from selfspec.blocks.block import Block, Memory
from selfspec.kernels import ops
from selfspec.kernels.backend import Matrix


@dataclass(eq=False)
class Mlp(Block):
    """Gated if `up` is twice as wide as `down`: it then gives [gate | value]."""

    up: Matrix
    down: Matrix
    activation: ops.Activation

    def forward(self, x: Tensor, residual: Tensor, memory: Memory) -> list[ops.Op]:
        wide = self.backend.scratch("projected", self.up.outputs)
        inner, *value = wide.split(self.down.inputs, 1)
        return [
            self.up.product(x, wide),
            ops.Activate(inner, inner, self.activation, value[0] if value else None),
            self.down.product(inner, residual, add=True),
        ]
