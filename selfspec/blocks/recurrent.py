"""Mamba-2 and gated DeltaNet: a projection, a short convolution, a recurrence and a gate.

Rollback is by replay. The committed state stands still while rows are provisional; the rows keep
their small inputs, and `commit` runs the accepted ones through the recurrence again.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from selfspec.blocks.block import Block, Memory, Norm
from selfspec.kernels import ops
from selfspec.kernels.backend import Matrix


@dataclass(eq=False, kw_only=True)
class Recurrent(Block):
    """`project` gives [gate | inputs of the convolution | numbers for each head]."""

    project: Matrix
    out: Matrix
    taps: Tensor  # [taps, channels]
    tap_bias: Tensor | None
    activation: ops.Activation
    step_bias: Tensor
    rate: Tensor
    key_heads: int
    key_width: int
    norm: Norm | None
    norm_before_gate: bool
    step_limits: tuple[float, float] = (0.0, math.inf)
    skip: Tensor | None = None
    key_norm: Norm | None = None  # On [queries | keys], which then come first.

    @abstractmethod
    def split(self, convolved: Tensor, numbers: Tensor) -> tuple[Any, ...]:
        """Views of q, k, v, step and beta."""

    def summary(self) -> Memory:
        heads = len(self.rate)
        return {
            "window": self.backend.zeros(len(self.taps) - 1, self.taps.shape[1]),
            "state": self.backend.zeros(heads, self.key_width, self.out.inputs // heads),
        }

    def pending(self) -> Memory:
        return {
            "inputs": self.backend.buffer(self.project.outputs - self.out.inputs),
            "convolved": self.backend.buffer(self.taps.shape[1]),
        }

    def forward(self, x: Tensor, residual: Tensor, memory: Memory) -> list[ops.Op]:
        channels = self.taps.shape[1]
        projected = self.backend.scratch("projected", self.project.outputs)
        convolved = self.backend.scratch("convolved", channels)
        mixed = self.backend.scratch("mixed", self.out.inputs)
        gate, inputs = projected.tensor_split([self.out.inputs], 1)
        kept = memory["inputs"][:, :channels]

        steps: list[ops.Op] = [
            self.project.product(x, projected),
            ops.Copy(inputs, memory["inputs"]),
            ops.Convolve(kept, convolved, memory["window"], self.taps, self.tap_bias),
            ops.Activate(convolved, convolved, self.activation),
        ]
        if self.key_norm:
            qk = convolved[:, : len(self.key_norm.weight)]
            steps.append(self.key_norm.op(qk, qk))
        q = self.split(convolved, inputs[:, channels:])[0]
        steps += [
            ops.Copy(convolved, memory["convolved"]),
            ops.Scan(**self._recurrence(memory), q=q, out=mixed, skip=self.skip),
            ops.Activate(gate, mixed, ops.Activation.SILU, mixed),
        ]
        if self.norm:
            steps.insert(len(steps) - self.norm_before_gate, self.norm.op(mixed, mixed))
        return [*steps, self.out.product(mixed, residual, add=True)]

    def commit(self, memory: Memory) -> list[ops.Op]:
        return [
            ops.KeepWindow(memory["inputs"][:, : self.taps.shape[1]], memory["window"]),
            ops.KeepScan(**self._recurrence(memory)),
        ]

    def _recurrence(self, memory: Memory) -> dict[str, Any]:
        numbers = memory["inputs"][:, self.taps.shape[1] :]
        _, k, v, step, beta = self.split(memory["convolved"], numbers)
        heads = len(self.rate)
        return vars(
            ops.Recurrence(
                k, v, step, beta, self.step_bias, self.rate, *self.step_limits,
                memory["state"], heads, heads // self.key_heads,
            )
        )  # fmt: skip


class Mamba2(Recurrent):
    """The convolution covers [x | B | C], and each head has its dt."""

    def split(self, convolved: Tensor, numbers: Tensor) -> tuple[Any, ...]:
        keys = self.key_heads * self.key_width
        x, b, c = convolved.split([self.out.inputs, keys, keys], 1)
        return c, b, x, numbers, None


class DeltaNet(Recurrent):
    """The convolution covers [q | k | v], and the heads' numbers are [a | b]."""

    def split(self, convolved: Tensor, numbers: Tensor) -> tuple[Any, ...]:
        keys = self.key_heads * self.key_width
        return *convolved.split([keys, keys, self.out.inputs], 1), *numbers.chunk(2, 1)
