"""A block that gives its layer an embedding of the token of its own."""

from dataclasses import dataclass

from selfspec.blocks.block import Block, Norm
from selfspec.blocks.model import Embedding
from selfspec.description import Activation
from selfspec.kernels import ops
from selfspec.kernels.backend import Matrix
from selfspec.kernels.ops import Buffer


@dataclass(eq=False)
class LayerEmbedding(Block):
    """See `description.LayerEmbedding`."""

    activation: Activation
    embedding: Embedding  # The model's.
    context: Matrix
    norm: Norm
    table: Embedding

    def forward(self, x: Buffer, residual: Buffer) -> list[ops.Op]:
        token = self.backend.scratch("token", self.context.inputs)
        own, inner = (self.backend.scratch(x, self.out.inputs) for x in ("mixed", "projected"))
        return [
            self.embedding.op(token),
            self.context.matmul(token, inner),
            self.table.op(own),
            self.norm.op(inner, own, add=True),
            self.project.matmul(x, inner),
            ops.Activate(inner, inner, self.activation, own),
            self.out.matmul(inner, residual, add=True),
        ]
