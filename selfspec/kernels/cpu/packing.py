"""From [outputs, inputs] to panels, the layout that the tiles read, and back."""

import ctypes
import math
import mmap
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from selfspec.kernels.bf16 import BF16, narrow, widen
from selfspec.kernels.cpu.machine import LANES, PANEL, READS_FP16
from selfspec.kernels.cpu.transpose import transpose
from selfspec.kernels.quantized import Format, Quantized
from selfspec.kernels.rounded import GROUP

SLAB = 64 << 20
STEP = 32 * PANEL  # Outputs converted at a time, which bounds the memory that packing takes.
# Where each output of a panel lies. In bf16, outputs i and LANES + i share a 32-bit word.
IN_ORDER = np.arange(PANEL)
PAIRED = IN_ORDER % LANES * 2 + IN_ORDER // LANES


class Slabs:
    """Weights lie end to end in huge pages, which spares a TLB miss every 4 KiB."""

    def __init__(self) -> None:
        self._left = np.empty(0, np.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size > len(self._left):
            with suppress(AttributeError, OSError, TypeError):  # glibc keeps what packing freed.
                ctypes.CDLL(None).malloc_trim(0)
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
    steps = (widen(x[i : i + STEP]) for x in parts for i in range(0, len(x), STEP))
    widened = not any((x.view(np.uint32) << 16).any() for x in steps)  # bf16, loaded as fp32.
    return BF16 if widened else np.dtype(np.float32)


def fill(panels: np.ndarray, parts: Sequence[np.ndarray]) -> None:
    """Writes the outputs of `parts`, one after another, to [panels, inputs, PANEL]."""
    first, inputs, lanes = 0, panels.shape[1], _lanes(panels)
    target, order = panels.ctypes.data, lanes.argsort()
    for part in parts:
        for start in range(0, len(part), STEP):
            x = part[start : start + STEP]
            if x.dtype != panels.dtype:
                x = narrow(x) if panels.dtype == BF16 else widen(x)
            x = np.ascontiguousarray(x)
            output = first + start
            transpose(x.ctypes.data, target, x.itemsize, inputs, output, len(x), lanes, order)
        first += len(part)


def rows_of(panels: np.ndarray, outputs: Sequence[int]) -> np.ndarray:
    panel, lane = np.divmod(np.asarray(outputs, np.int64), PANEL)
    return widen(panels[panel, :, _lanes(panels)[lane]])


def integer_shape(outputs: int, inputs: int, format: Format) -> tuple[int, int, int]:
    """[panels, blocks, words]."""
    return -(-outputs // PANEL), -(-inputs // format.weights), format.size * PANEL // 4


def fill_blocks(panels: np.ndarray, parts: Sequence[Quantized]) -> None:
    """As `fill`, in the layout of `codes`."""
    format = parts[0].format
    blocks = np.concatenate([x.blocks for x in parts]) if len(parts) > 1 else parts[0].blocks
    layout = [
        ("fields", "u2", (format.fields, 2, LANES)),
        ("words", "u4", (2, format.words, LANES)),
    ]
    for start in range(0, len(blocks), STEP):
        x, target = blocks[start : start + STEP], panels[start // PANEL :][: STEP // PANEL]
        if len(x) % PANEL:
            x = np.concatenate([x, np.zeros((-len(x) % PANEL, x.shape[1]), x.dtype)])
        x, target = x.reshape(len(target), 2, LANES, -1), target.view(layout)[..., 0]
        target["fields"] = x["fields"].transpose(0, 3, 4, 1, 2)
        target["words"] = x["words"].transpose(0, 3, 1, 4, 2)
        if format.bits == 8:  # The kernels take unsigned codes.
            target["words"] ^= 0x80808080
        elif format.bits == 5 and format.weights == GROUP:
            fifth, table = target["words"][..., 0, :], _fifth_bits()
            fifth[:] = table[fifth & 0xFFFF] | table[fifth >> 16] << 4


@cache
def _fifth_bits() -> np.ndarray:
    """Moves bit 4i + j to bit i of byte j, so that one shift brings four bits to their codes."""
    halves = np.arange(1 << 16, dtype=np.uint32)
    return np.bitwise_or.reduce([(halves >> n & 1) << (n % 4 * 8 + n // 4) for n in range(16)])


def _lanes(panels: np.ndarray) -> np.ndarray:
    return PAIRED if panels.dtype == BF16 else IN_ORDER
