"""Mamba-2 and gated DeltaNet: a projection, a short convolution, a recurrence and a gate.

Rollback is by replay. The committed state stands still while rows are provisional; the rows keep
their small inputs, and `commit` runs the accepted ones through the recurrence again.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from selfspec.blocks.block import Arrays, Block, Norm, split
from selfspec.description import Activation
from selfspec.kernels import ops
from selfspec.kernels.ops import Buffer, Slot
from selfspec.kernels.rows import Array

Columns = tuple[int, int]


@dataclass(eq=False, kw_only=True)
class Recurrent(Block):
    """See `description.Recurrent`."""

    delta_rule: ClassVar[bool]
    taps: Array  # [taps, channels]
    tap_bias: Array | None
    activation: Activation
    step_bias: Array
    rate: Array
    key_heads: int
    key_width: int
    norm: Norm | None
    norm_before_gate: bool
    step_limits: tuple[float, float] = (0.0, math.inf)
    skip: Array | None = None
    key_norm: Norm | None = None  # On [queries | keys], which then come first.

    @abstractmethod
    def layout(self) -> tuple[Columns, Columns, Columns]:
        """Where q, k and v lie in the convolution's output."""

    def summary(self) -> Arrays:
        heads = len(self.rate)
        return {
            "window": self.backend.zeros(len(self.taps) - 1, self.taps.shape[1]),
            "state": self.backend.zeros(heads, self.key_width, self.out.inputs // heads),
        }

    def pending(self, rows: int) -> Arrays:
        return {
            "inputs": self.backend.buffer(self.project.outputs - self.out.inputs, rows),
            "convolved": self.backend.buffer(self.taps.shape[1], rows),
        }

    def forward(self, x: Buffer, residual: Buffer) -> list[ops.Op]:
        projected = self.backend.scratch("projected", self.project.outputs)
        convolved = self.backend.scratch("convolved", self.taps.shape[1])
        mixed = self.backend.scratch("mixed", self.out.inputs)
        gate, inputs = split(projected, self.out.inputs)
        q = convolved[:, slice(*self.layout()[0])]

        steps: list[ops.Op] = [
            self.project.matmul(x, projected),
            ops.Copy(inputs, self.slot("inputs")),
            ops.Convolve(self._channels, convolved, self.slot("window"), self.taps, self.tap_bias),
            ops.Activate(convolved, convolved, self.activation),
        ]
        if self.key_norm:
            qk = convolved[:, : len(self.key_norm.weight)]
            steps.append(self.key_norm.op(qk, qk))
        steps += [
            ops.Copy(convolved, self.slot("convolved")),
            ops.Scan(**self._recurrence(), q=q, out=mixed, skip=self.skip),
            ops.Activate(gate, mixed, Activation.SILU, mixed),
        ]
        if self.norm:
            steps.insert(len(steps) - self.norm_before_gate, self.norm.op(mixed, mixed))
        return [*steps, self.out.matmul(mixed, residual, add=True)]

    def commit(self) -> list[ops.Op]:
        window = ops.KeepWindow(self._channels, self.slot("window"))
        return [window, ops.KeepScan(**self._recurrence())]

    @property
    def _channels(self) -> Slot:
        """The inputs of the convolution. The heads' steps follow them, and then any betas."""
        return self.slot("inputs").columns(0, self.taps.shape[1])

    def _recurrence(self) -> dict[str, Any]:
        """The fields of `ops.Recurrence`."""
        heads, first, inputs = len(self.rate), self.taps.shape[1], self.slot("inputs")
        k, v = (self.slot("convolved").columns(*columns) for columns in self.layout()[1:])
        step = inputs.columns(first, first + heads)
        beta = inputs.columns(first + heads, first + 2 * heads) if self.delta_rule else None
        least, most = self.step_limits
        return dict(
            k=k, v=v, step=step, beta=beta, bias=self.step_bias, rate=self.rate, least=least,
            most=most, state=self.slot("state"), heads=heads, group=heads // self.key_heads,
        )  # fmt: skip


class Mamba2(Recurrent):
    delta_rule = False

    def layout(self) -> tuple[Columns, Columns, Columns]:
        values, keys = self.out.inputs, self.key_heads * self.key_width
        return (values + keys, values + 2 * keys), (values, values + keys), (0, values)


class DeltaNet(Recurrent):
    delta_rule = True

    def layout(self) -> tuple[Columns, Columns, Columns]:
        values, keys = self.out.inputs, self.key_heads * self.key_width
        return (0, keys), (keys, 2 * keys), (2 * keys, 2 * keys + values)
