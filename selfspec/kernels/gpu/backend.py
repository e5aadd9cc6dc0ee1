"""The backend of our own kernels on a GPU. Its arrays are torch's."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from selfspec.kernels.backend import Matrix
from selfspec.kernels.gpu import lookups, planes
from selfspec.kernels.gpu.file_blocks import take_apart
from selfspec.kernels.gpu.launch import Launch, across, view
from selfspec.kernels.gpu.program import Program
from selfspec.kernels.ops import Op
from selfspec.kernels.quantized import ROUNDED, Quantized
from selfspec.kernels.rows import MAX_ROWS, Array, Rows, chain
from selfspec.kernels.torch.backend import TorchBackend, as_tensor
from selfspec.kernels.torch.rounding import rounded

STEP = 32 * planes.OUTPUTS  # Outputs converted at a time, which bounds the memory that it takes.


class TritonBackend(TorchBackend):
    """Products of floats round their inputs to `dtype`, and sum in fp32."""

    chunk, own_kernels, graphs = MAX_ROWS, True, True
    captures = True  # If not, the programs that it compiles launch their kernels one by one.

    def _pack(self, parts: Sequence[Array], lasting: bool) -> Matrix:
        if not isinstance(first := parts[0], Quantized):
            matrix = super()._pack(parts, lasting)
            matrix.packed = matrix.packed.contiguous()
            return matrix
        stored = np.concatenate([x.blocks for x in parts]) if len(parts) > 1 else first.blocks
        shape, format = (len(stored), first.shape[1]), first.format
        blocks = (take_apart(stored[x], format, self.place) for x in _steps(len(stored)))
        order = None if first.order is None else torch.tensor(first.order, device=self.place)
        packed = planes.pack(blocks, format, shape, self.place)
        return Matrix(packed, *shape, format=format.number, order=order)

    def _round(
        self, matrix: Matrix, bits: int, importance: Tensor | None, stretch: Tensor | None
    ) -> planes.Planes:
        def blocks(outputs: slice) -> planes.Blocks:
            weight = self._values(matrix, range(matrix.outputs)[outputs])
            codes, *line = rounded(
                weight if stretch is None else weight * stretch, bits, importance
            )
            return planes.Blocks(codes.flatten(1).byte(), torch.cat(line, -1).half(), None)

        shape = matrix.outputs, matrix.inputs
        return planes.pack(map(blocks, _steps(matrix.outputs)), ROUNDED[bits], shape, self.place)

    def unpack(self, matrix: Matrix, outputs: Sequence[int]) -> np.ndarray:
        known = range(matrix.outputs)  # The kernel checks no index.
        return self.host(self._values(matrix, [known[x] for x in outputs]))

    def _values(self, matrix: Matrix, outputs: Sequence[int]) -> Tensor:
        index = torch.tensor(outputs, dtype=torch.int64, device=self.place)
        if not matrix.format:
            return torch.index_select(matrix.packed, 0, index).float()
        out, width = self.zeros(len(index), matrix.inputs), matrix.inputs
        with torch.cuda.device_of(out):
            Launch(lookups.unpack, across(width), matrix.packed, index, view(out), width)(len(out))
        return out

    def compile(self, steps: Sequence[Op]) -> Program:
        return Program(self, steps, self.captures)

    def multiply(self, matrix: Matrix, x: Array) -> np.ndarray:
        inputs = self.scratch("multiplied", matrix.inputs)
        if not matrix.note:  # It may never be used again, so it gets no graphs.
            out = self.buffer(matrix.outputs)
            matrix.note = Program(self, [matrix.matmul(inputs, out)], captures=False), out
        (program, out), found = matrix.note, np.empty((len(x), matrix.outputs), np.float32)
        for start in range(0, len(x), self.chunk):
            count = len(part := x[start : start + self.chunk])
            inputs[:count] = as_tensor(part)
            program([Rows(0, chain(count))])
            found[start : start + count] = self.host(out[:count])
        return found

    def fetch(self, arrays: Sequence[Tensor]) -> list[np.ndarray]:
        on_gpu = self.place.type == "cuda"
        found = [
            torch.empty(x.shape, dtype=x.dtype, device="cpu", pin_memory=on_gpu) for x in arrays
        ]
        for copy, x in zip(found, arrays, strict=True):
            copy.copy_(x, non_blocking=True)
        if on_gpu:
            torch.cuda.current_stream(self.place).synchronize()
        return [x.numpy() for x in found]


def _steps(outputs: int) -> Iterator[slice]:
    return (slice(start, start + STEP) for start in range(0, outputs, STEP))
