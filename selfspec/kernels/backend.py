"""What a device must offer to run a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from selfspec.kernels.ops import Op, Product
from selfspec.kernels.rows import MAX_ROWS, Rows

Program = Callable[[Rows], None]


@dataclass
class Matrix:
    """A linear layer in a backend's layout: y = (x @ weight.T) * scale + bias."""

    packed: Tensor
    outputs: int
    inputs: int
    scale: Tensor | None = None
    bias: Tensor | None = None

    def product(self, x: Tensor, out: Tensor, add: bool = False) -> Product:
        if (x.shape[1], out.shape[1]) != (self.inputs, self.outputs):
            raise ValueError(f"{x.shape} to {out.shape} by a {self.outputs}x{self.inputs} matrix")
        return Product(x, out, self.packed, self.scale, self.bias, add)


class Backend(ABC):
    device: torch.device

    def __init__(self) -> None:
        self._scratch: dict[tuple[str, int], Tensor] = {}

    @abstractmethod
    def pack(self, weight: Tensor) -> Matrix:
        """Takes [outputs, inputs], and loses nothing."""

    @abstractmethod
    def pack_draft(self, weight: Tensor) -> Matrix:
        """As `pack`, but free to round: only drafts will use it."""

    @abstractmethod
    def unpack(self, matrix: Matrix, outputs: Sequence[int]) -> Tensor:
        """Those rows of the weight that was packed, in fp32."""

    @abstractmethod
    def cache(self, heads: int, key: int, value: int, capacity: int) -> tuple[Tensor, Tensor]:
        """Zeroed keys and values. A smaller cache is the leading corner of a larger one."""

    @abstractmethod
    def compile(self, ops: Sequence[Op]) -> Program:
        """A function that runs `ops` in order."""

    @abstractmethod
    def multiply(self, matrix: Matrix, x: Tensor) -> Tensor:
        """One product on its own, for any number of rows."""

    @torch.inference_mode(False)  # Buffers outlive whatever mode their first user was in.
    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.float32, device=self.device)

    def vector(self, values: Tensor) -> Tensor:
        """A private fp32 copy of a small parameter."""
        return self.zeros(*values.shape).copy_(values.detach())

    def buffer(self, width: int) -> Tensor:
        # Rows a multiple of 4 KiB apart would all compete for one set of the L1 cache.
        return self.zeros(MAX_ROWS, 16 * (-(-width // 16) | 1))[:, :width]

    def scratch(self, name: str, width: int) -> Tensor:
        """A buffer that all layers share."""
        if (name, width) not in self._scratch:
            self._scratch[name, width] = self.buffer(width)
        return self._scratch[name, width]
