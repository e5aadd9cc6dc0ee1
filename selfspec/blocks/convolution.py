"""A gated short convolution. All that it remembers of a text is its last few inputs."""

from dataclasses import dataclass

from selfspec.blocks.block import Arrays, Block, split
from selfspec.description import Activation
from selfspec.kernels import ops
from selfspec.kernels.ops import Buffer
from selfspec.kernels.rows import Array


@dataclass(eq=False)
class ShortConvolution(Block):
    """See `description.ShortConvolution`."""

    taps: Array  # [taps, channels]
    tap_bias: Array | None

    def summary(self) -> Arrays:
        return {"window": self.backend.zeros(len(self.taps) - 1, self.out.inputs)}

    def pending(self, rows: int) -> Arrays:
        return {"inputs": self.backend.buffer(self.out.inputs, rows)}

    def forward(self, x: Buffer, residual: Buffer) -> list[ops.Op]:
        projected = self.backend.scratch("projected", self.project.outputs)
        before, after, y = split(projected, self.out.inputs, self.out.inputs)
        return [
            self.project.matmul(x, projected),
            ops.Activate(y, y, Activation.NONE, before),
            ops.Copy(y, self.slot("inputs")),
            ops.Convolve(self.slot("inputs"), y, self.slot("window"), self.taps, self.tap_bias),
            ops.Activate(y, y, Activation.NONE, after),
            self.out.matmul(y, residual, add=True),
        ]

    def commit(self) -> list[ops.Op]:
        return [ops.KeepWindow(self.slot("inputs"), self.slot("window"))]
