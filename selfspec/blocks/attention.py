"""Grouped-query attention."""

from dataclasses import dataclass

from selfspec.blocks.block import Arrays, Block, Norm, split
from selfspec.description import Activation
from selfspec.kernels import ops
from selfspec.kernels.ops import Buffer, Slot
from selfspec.kernels.rows import Array


@dataclass(eq=False)
class Rope:
    """`angles` is filled once in each call, for all the layers that share it."""

    frequencies: Array
    factor: float
    angles: Buffer
    long: Array | None = None

    def op(self) -> ops.Angles:
        return ops.Angles(self.angles, self.frequencies, self.factor, self.long)


@dataclass(eq=False)
class Attention(Block):
    """See `description.Attention`."""

    key_heads: int
    head_width: int
    factor: float
    rope: Rope | None
    norm: Norm | None
    window: int
    growth: float
    period: int
    half_cache: bool
    source: str | None  # The name of the block whose cache it reads, if that is not its own.

    def cache(self, capacity: int) -> Arrays:
        if self.source:
            return {}
        width = self.head_width
        keys, values = self.backend.cache(self.key_heads, width, width, capacity, self.half_cache)
        return {"keys": keys, "values": values}

    def reach(self) -> int:
        return 0 if self.source else self.window

    def cache_from(self, arrays: Arrays, start: int) -> Arrays:
        keys, values = self.backend.cache_from(arrays["keys"], arrays["values"], start)
        return {"keys": keys, "values": values}

    def forward(self, x: Buffer, residual: Buffer) -> list[ops.Op]:
        wide, narrow = self.out.inputs, self.key_heads * self.head_width
        own = 0 if self.source else narrow
        projected = self.backend.scratch("projected", self.project.outputs)
        mixed = self.backend.scratch("mixed", wide)
        q, k, v, gate = split(projected, wide, own, own)
        cache, slides = self._cache(), bool(self.window)

        steps: list[ops.Op] = [self.project.matmul(x, projected)]
        if self.norm:
            normed = projected[:, : len(self.norm.weight)]
            steps.append(self.norm.op(normed, normed))
        if self.rope:
            steps.append(ops.Rotate(projected[:, : wide + own], self.rope.angles, self.head_width))
        if not self.source:
            steps.append(ops.Store(k, v, *cache, slides))
        attend = ops.Attend(
            q, mixed, *cache, wide // narrow, self.factor, self.window, slides=slides,
            growth=self.growth, period=self.period, half=self.half_cache,
        )  # fmt: skip
        steps.append(attend)
        if gate.shape[1]:
            steps.append(ops.Activate(gate, mixed, Activation.SIGMOID, mixed))
        return [*steps, self.out.matmul(mixed, residual, add=True)]

    def commit(self) -> list[ops.Op]:
        return [] if self.source else [ops.KeepCache(*self._cache(), bool(self.window))]

    def _cache(self) -> tuple[Slot, Slot, int]:
        owner = self.source or self.name
        return Slot(f"{owner}.keys"), Slot(f"{owner}.values"), self.key_heads
