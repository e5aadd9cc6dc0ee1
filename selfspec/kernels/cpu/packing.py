"""The memory for panels, the layout that the tiles read, and the rows that go into them."""

import math
import mmap
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from selfspec.host.heap import release_freed_memory
from selfspec.kernels.bf16 import BF16, narrow, widen
from selfspec.kernels.cpu.machine import PANEL, READS_FP16
from selfspec.kernels.quantized import Format

SLAB = 64 << 20
STEP = 32 * PANEL  # Outputs converted at a time, which bounds the memory that packing takes.


class Slabs:
    """Weights lie end to end in huge pages, which spares a TLB miss every 4 KiB."""

    def __init__(self) -> None:
        self._left = np.empty(0, np.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size > len(self._left):
            release_freed_memory()
            private = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
            memory = mmap.mmap(-1, max(size, SLAB), **private)
            with suppress(AttributeError, OSError):
                memory.madvise(mmap.MADV_HUGEPAGE)
            self._left = np.frombuffer(memory, np.uint8)
        taken, self._left = self._left[:size], self._left[-(-size // 64) * 64 :]
        return taken.view(dtype).reshape(shape)


def narrowest(parts: Sequence[np.ndarray]) -> np.dtype:
    """A dtype that the kernels read, and that holds every weight exactly."""
    dtypes = {part.dtype for part in parts}
    if len(dtypes) == 1 and parts[0].itemsize < 4 and (READS_FP16 or parts[0].dtype != np.float16):
        return dtypes.pop()
    # It may have been bf16 before it was widened.
    exact = not any((widen(x).view(np.uint32) << 16).any() for x in _steps(parts))
    return BF16 if exact else np.dtype(np.float32)


def whole_panels(parts: Sequence[np.ndarray], dtype: np.dtype) -> Iterator[np.ndarray]:
    """The outputs of `parts` in `dtype`, a multiple of PANEL at a time. Zeros end the last."""
    left = np.empty((0, parts[0].shape[1]), dtype)
    for x in _steps(parts):
        if x.dtype != dtype:
            x = narrow(x) if dtype == BF16 else widen(x)
        x = np.ascontiguousarray(np.concatenate([left, x]) if len(left) else x)
        whole, left = np.split(x, [len(x) // PANEL * PANEL])
        yield whole
    if len(left):
        yield np.concatenate([left, np.zeros((PANEL - len(left), left.shape[1]), dtype)])


def _steps(parts: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
    return (x[start : start + STEP] for x in parts for start in range(0, len(x), STEP))


def integer_shape(outputs: int, inputs: int, format: Format) -> tuple[int, int, int]:
    """[panels, blocks, words]."""
    return -(-outputs // PANEL), -(-inputs // format.weights), format.size * PANEL // 4
