"""Writes rows of weights into panels. Every start does this to the whole model."""

from typing import Any

from llvmlite import ir
from numba import types

from selfspec.kernels.cpu.llvm import I32, I64, instruction
from selfspec.kernels.cpu.machine import PANEL
from selfspec.kernels.cpu.primitives import entry_point

SIZES = 2, 4  # Of a weight, in bytes.


def _for_each_size(b: Any, size: Any) -> Any:
    """Yields each type of weight, inside the branch that runs for that `size`."""
    for known in SIZES:
        with b.if_then(b.icmp_signed("==", size, I64(known))):
            yield ir.IntType(8 * known)


@instruction(types.void(*[types.int64] * 5))
def _square(b: Any, source: Any, stride: Any, target: Any, size: Any, order: Any) -> None:
    """Transposes PANEL by PANEL weights. `order` points to the row that each lane takes."""
    half = PANEL // 2
    zips = [
        ir.VectorType(I32, PANEL)([first + i // 2 + i % 2 * PANEL for i in range(PANEL)])
        for first in (0, half)
    ]
    for weight in _for_each_size(b, size):
        pointer, rows = ir.VectorType(weight, PANEL).as_pointer(), []
        for lane in range(PANEL):
            row = b.load(b.gep(b.inttoptr(order, I64.as_pointer()), [I64(lane)]))
            rows.append(b.load(b.inttoptr(b.add(source, b.mul(row, stride)), pointer), align=1))
        for _ in range(half.bit_length()):  # So many perfect shuffles make a transpose.
            rows = [b.shuffle_vector(rows[i], rows[half + i], z) for i in range(half) for z in zips]
        for i, row in enumerate(rows):
            b.store(row, b.gep(b.inttoptr(target, pointer), [I64(i)]), align=1)


@instruction(types.void(*[types.int64] * 3))
def _single(b: Any, source: Any, target: Any, size: Any) -> None:
    for weight in _for_each_size(b, size):
        value = b.load(b.inttoptr(source, weight.as_pointer()), align=1)
        b.store(value, b.inttoptr(target, weight.as_pointer()), align=1)


@entry_point
def transpose(
    source: int, panels: int, size: int, inputs: int, first: int, count: int, lanes: Any, order: Any
) -> None:
    """The `count` rows at `source` become the outputs from `first` on. `order` inverts `lanes`."""
    stride, squared = inputs * size, 0
    for output in range(first, first + count):
        row, panel = source + (output - first) * stride, panels + output // PANEL * PANEL * stride
        if output % PANEL == 0:
            squared = inputs // PANEL * PANEL if output + PANEL <= first + count else 0
            for i in range(0, squared, PANEL):
                _square(row + i * size, stride, panel + i * PANEL * size, size, order.ctypes.data)
        for i in range(squared, inputs):  # What no whole square covers.
            _single(row + i * size, panel + (i * PANEL + lanes[output % PANEL]) * size, size)
