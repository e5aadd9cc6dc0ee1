"""A checkpoint's own prediction layer as a head. `description.PredictionLayer` explains it."""

from dataclasses import replace

import numpy as np

from selfspec.blocks.attention import Attention
from selfspec.blocks.block import Arrays
from selfspec.blocks.model import Model, PredictionLayer
from selfspec.drafting.heads.head import Head
from selfspec.kernels import ops
from selfspec.kernels.ops import Buffer

# The shortlist has this many of the lowest ids and of the highest. BPE numbers the commonest
# tokens first, and the special ones come last.
COMMON, SPECIAL = 32_256, 512


class PredictionHead(Head):
    first = 1  # Position 0 has no previous state, and the layer was trained without it.

    def __init__(self, model: Model, layer: PredictionLayer) -> None:
        ids = np.arange(model.vocabulary)
        ids = ids[(ids < COMMON) | (ids >= model.vocabulary - SPECIAL)]
        sizes = layer.fuse.packed.nbytes, *(x.block.bytes for x in layer.route)
        with model.lock:
            super().__init__("mtp", model, ids, sizes)
        self.layer, self.columns = layer, model.width
        self.normed = self.backend.scratch("normed", model.width)
        attention = layer.route[0].block
        assert isinstance(attention, Attention)
        self.attention = replace(attention, name=self.name)  # Its cache goes by that name.

    def cache(self, capacity: int) -> Arrays:
        return self.attention.cache(capacity)

    def remember(self, x: Buffer, residual: Buffer) -> list[ops.Op]:
        return [*self._up_to_attention(x, residual), *self.attention.remember(self.normed)]

    def forward(self, x: Buffer, residual: Buffer) -> list[ops.Op]:
        steps = self._up_to_attention(x, residual) + self.attention.forward(self.normed, residual)
        mlps = self.layer.route[1:]
        assert mlps[0].norm
        steps.append(mlps[0].norm.op(residual, self.normed))
        for branch in mlps:
            steps += branch.block.forward(self.normed, residual)
        return [*steps, self.layer.norm.op(residual, residual)]

    def _up_to_attention(self, x: Buffer, residual: Buffer) -> list[ops.Op]:
        norm, rope = self.layer.route[0].norm, self.attention.rope
        assert norm and rope
        return [
            self.layer.input_norm.op(x, x),
            self.layer.fuse.matmul(x, residual),
            norm.op(residual, self.normed),
            rope.op(),
        ]
