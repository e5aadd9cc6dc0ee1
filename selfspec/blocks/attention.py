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

    def remember(self, x: Buffer) -> list[ops.Op]:
        """The first half of `forward`, which is all that a position needs to be attended to."""
        projected, q, k, v, _ = self._projected()
        steps: list[ops.Op] = [self.project.matmul(x, projected)]
        if self.norm:
            normed = projected[:, : len(self.norm.weight)]
            steps.append(self.norm.op(normed, normed))
        if self.rope:
            turned = projected[:, : q.shape[1] + k.shape[1]]
            steps.append(ops.Rotate(turned, self.rope.angles, self.head_width))
        if not self.source:
            steps.append(ops.Store(k, v, *self._cache(), bool(self.window)))
        return steps

    def forward(self, x: Buffer, residual: Buffer) -> list[ops.Op]:
        _, q, _, _, gate = self._projected()
        mixed = self.backend.scratch("mixed", self.out.inputs)
        group = self.out.inputs // (self.key_heads * self.head_width)
        attend = ops.Attend(
            q, mixed, *self._cache(), group, self.factor, self.window, slides=bool(self.window),
            growth=self.growth, period=self.period, half=self.half_cache,
        )  # fmt: skip
        steps = [*self.remember(x), attend]
        if gate.shape[1]:
            steps.append(ops.Activate(gate, mixed, Activation.SIGMOID, mixed))
        return [*steps, self.out.matmul(mixed, residual, add=True)]

    def commit(self) -> list[ops.Op]:
        return [] if self.source else [ops.KeepCache(*self._cache(), bool(self.window))]

    def _projected(self) -> list[Buffer]:
        """The output of `project`, and then its queries, keys, values and gate."""
        projected = self.backend.scratch("projected", self.project.outputs)
        own = 0 if self.source else self.key_heads * self.head_width
        return [projected, *split(projected, self.out.inputs, own, own)]

    def _cache(self) -> tuple[Slot, Slot, int]:
        owner = self.source or self.name
        return Slot(f"{owner}.keys"), Slot(f"{owner}.values"), self.key_heads
