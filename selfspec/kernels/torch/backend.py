"""The backend that runs on any device of torch's."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from selfspec.kernels import ops
from selfspec.kernels.backend import Backend, Matrix, Program
from selfspec.kernels.bf16 import BF16
from selfspec.kernels.rows import Array, Batch, Memory, Rows, chain, spans
from selfspec.kernels.torch import attention, experts, recurrent, reference  # noqa: F401
from selfspec.kernels.torch.call import Call
from selfspec.kernels.torch.rounding import rounded


class TorchBackend(Backend):
    """Products run in `dtype`."""

    chunk, own_kernels = 2048, False

    def __init__(self, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.place, self.dtype = device, dtype
        self.device, self.precision = str(device), str(dtype).removeprefix("torch.")

    def _pack(self, parts: Sequence[Array], lasting: bool) -> Matrix:
        weights = [as_tensor(part).detach().to(self.place, self.dtype) for part in parts]
        weight = torch.cat(weights) if len(weights) > 1 else weights[0]
        return Matrix(weight, *weight.shape)

    def _round(
        self, matrix: Matrix, bits: int, importance: Tensor | None, stretch: Tensor | None
    ) -> Array:
        """As a reference only: the copy is in fp32, and so saves neither memory nor time."""
        weight = matrix.packed if stretch is None else matrix.packed.float() * stretch
        codes, scale, minimum = rounded(weight, bits, importance)
        return (scale * codes + minimum).flatten(1)[:, : matrix.inputs]

    def pack_draft(self, weight: np.ndarray, bits: int) -> Matrix:
        return self.pack([weight])

    def unpack(self, matrix: Matrix, outputs: Sequence[int]) -> np.ndarray:
        return self.host(matrix.packed[list(outputs)].float())

    @torch.inference_mode(False)
    def cache(
        self, heads: int, key: int, value: int, capacity: int, half: bool = False
    ) -> tuple[Tensor, Tensor]:
        dtype = torch.float16 if half else self.dtype
        zeros = partial(torch.zeros, capacity, dtype=dtype, device=self.place)
        return zeros(heads * key), zeros(heads * value)

    def cache_from(self, keys: Tensor, values: Tensor, start: int) -> tuple[Tensor, Tensor]:
        return keys[start:], values[start:]

    def compile(self, steps: Sequence[ops.Op]) -> Program:
        def program(batch: Batch) -> None:
            whole = Call(Rows(0, chain(sum(rows.count for rows in batch))), self.place)
            texts, places = [Call(rows, self.place) for rows in batch], spans(batch)
            with torch.autocast(self.place.type, enabled=False):  # The caller may have it on.
                for op in steps:
                    if not isinstance(op, ops.PerText):
                        reference.run(op, whole)
                        continue
                    for call, own in zip(texts, places, strict=True):
                        reference.run(_bound(op, call.rows.memory, own.start), call)

        return program

    def multiply(self, matrix: Matrix, x: Array) -> np.ndarray:
        out = self.zeros(len(x), matrix.outputs)
        op = matrix.matmul(as_tensor(x).to(self.place), out)
        self.compile([op])([Rows(0, chain(len(x)))])
        return self.host(out)

    @torch.inference_mode(False)  # Buffers outlive whatever mode their first user was in.
    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.float32, device=self.place)

    @torch.inference_mode(False)
    def indices(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.int64, device=self.place)

    def vector(self, values: Array) -> Tensor:
        return self.zeros(*values.shape).copy_(as_tensor(values))

    def host(self, x: Tensor) -> np.ndarray:
        return x.to("cpu", copy=True).numpy()

    def free_bytes(self) -> int:
        if self.place.type != "cuda":
            return super().free_bytes()
        # The driver counts the blocks that torch has cached as taken.
        cached = torch.cuda.memory_reserved(self.place) - torch.cuda.memory_allocated(self.place)
        return torch.cuda.mem_get_info(self.place)[0] + cached


def as_tensor(x: Array) -> Tensor:
    """Shares the array's memory."""
    if isinstance(x, Tensor):
        return x
    if x.dtype == BF16:
        return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(x)


def as_array(x: Tensor) -> np.ndarray:
    """The inverse of `as_tensor`."""
    x = x.detach().cpu()
    return x.view(torch.int16).numpy().view(BF16) if x.dtype == torch.bfloat16 else x.numpy()


def _bound(op: Any, memory: Memory, start: int) -> ops.Op:
    """`op` for one text, whose rows begin at `start`."""
    arrays = {
        name: value.of(memory) if isinstance(value, ops.Slot) else value[start:]
        for name, value in vars(op).items()
        if isinstance(value, ops.Slot) or name in ops.buffers(op)
    }
    return replace(op, **arrays)
