"""The feed-forward block."""

from dataclasses import dataclass

from selfspec.blocks.block import Block, split
from selfspec.description import Activation
from selfspec.kernels import ops
from selfspec.kernels.ops import Buffer


@dataclass(eq=False)
class Mlp(Block):
    """See `description.Mlp`."""

    activation: Activation

    def forward(self, x: Buffer, residual: Buffer) -> list[ops.Op]:
        wide = self.backend.scratch("projected", self.project.outputs)
        inner, value, gate = split(wide, self.out.inputs, self.out.inputs)
        steps: list[ops.Op] = [
            self.project.matmul(x, wide),
            ops.Activate(inner, inner, self.activation, value if value.shape[1] else None),
        ]
        if gate.shape[1]:
            steps.append(ops.Activate(gate, inner, Activation.SIGMOID, inner))
        return [*steps, self.out.matmul(inner, residual, add=True)]
