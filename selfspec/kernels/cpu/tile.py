"""The inner loop of a product with floats: one panel of weights times some rows, TILE at a time.

A panel holds PANEL outputs' weights, input by input, so it is read straight through. Each output
is one running sum in input order, whatever the number of rows: that is the row invariance.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from selfspec.kernels.cpu.llvm import (
    F32,
    FLOATS,
    I8,
    I32,
    I64,
    INTS,
    cases,
    multiply_add,
    opaque,
    prefetch,
    spread,
)
from selfspec.kernels.cpu.machine import EARLY_ZEN, LANES, PANEL, TILE
from selfspec.kernels.cpu.primitives import kernel
from selfspec.kernels.rounded import GROUP

FP32, BF16, FP16 = range(3)
SIZES = (4, 2, 2)
AHEAD = 16384  # Bytes between a load and the prefetch, into L2, that goes with it.
LIGHT = 1  # Up to this many multiply-adds a byte, a loop is light: see `EARLY_ZEN`.


def outputs_by_lane(kind: int) -> list[int]:
    """In bf16, outputs i and LANES + i share a 32-bit word."""
    return [i // 2 + i % 2 * LANES if kind == BF16 else i for i in range(PANEL)]


def widen(b: Any, kind: int, source: Any) -> list[Any]:
    """One input's weights, as two vectors of fp32."""

    def load(element: Any, index: int) -> Any:
        vectors = b.bitcast(source, ir.VectorType(element, LANES).as_pointer())
        return b.load(b.gep(vectors, [I64(index)]), align=1)

    if kind == BF16:
        pair = load(I32, 0)
        halves = b.shl(pair, INTS(16)), b.and_(pair, INTS(-65536))
        return [b.bitcast(half, FLOATS) for half in halves]
    if kind == FP16:
        return [b.fpext(load(ir.HalfType(), half), FLOATS) for half in range(2)]
    return [load(F32, half) for half in range(2)]


def _multiply(b: Any, kind: int, rows: int, *args: Any) -> None:
    panel, inputs, x, x_stride, y, y_stride, ahead, pace = args
    step, zero = PANEL * SIZES[kind], FLOATS(0.0)
    sums = [[cgutils.alloca_once_value(b, zero) for _ in range(2)] for _ in range(rows)]
    with cgutils.for_range(b, inputs) as loop:
        source = b.gep(panel, [b.mul(loop.index, I64(step))])
        weights = widen(b, kind, source)
        for row in range(rows):
            if row % 3 == 0:  # One pointer serves three rows.
                trio = opaque(b, b.gep(x, [b.add(b.mul(I64(row), x_stride), loop.index)]))
            value = spread(b, b.load(b.gep(trio, [b.mul(I64(row % 3), x_stride)])), LANES)
            for weight, total in zip(weights, sums[row], strict=True):
                b.store(multiply_add(b, weight, value, b.load(total)), total)
        for line in range(0, step, 64):
            prefetch(b, b.gep(ahead, [b.add(b.mul(loop.index, pace), I64(line))]))
    for row in range(rows):
        for half, total in enumerate(sums[row]):
            target = b.gep(y, [b.add(b.mul(I64(row), y_stride), I64(half * LANES))])
            b.store(b.load(total), b.bitcast(target, FLOATS.as_pointer()), align=4)


def float_tile(
    kind: int, b: Any, rows: Any, panel: Any, inputs: Any, x: Any, x_stride: Any, y: Any,
    y_stride: Any, following: Any,
) -> None:  # fmt: skip
    """y[:rows, :PANEL] = x[:rows, :inputs] @ panel. Addresses count bytes; strides, floats.

    Tiles share the rows evenly, since a tile of one row waits on its own sums and is no faster.
    Meanwhile they prefetch as many bytes from `following` on, each its part, so memory never idles.
    """
    panel, following = (b.inttoptr(address, I8.as_pointer()) for address in (panel, following))
    x, y = b.inttoptr(x, F32.as_pointer()), b.inttoptr(y, F32.as_pointer())
    turns, step = b.udiv(b.add(rows, I64(TILE - 1)), I64(TILE)), I64(PANEL * SIZES[kind])
    pace = b.udiv(b.add(step, b.sub(turns, I64(1))), turns)
    if EARLY_ZEN:  # A light loop prefetches nothing new.
        light = b.icmp_signed("<=", rows, I64(LIGHT * SIZES[kind]))
        following, pace = b.select(light, panel, following), b.select(light, I64(0), pace)
    with cgutils.for_range(b, turns) as loop:
        first, end = (b.udiv(b.mul(rows, b.add(loop.index, I64(i))), turns) for i in range(2))
        own_x, own_y = b.gep(x, [b.mul(first, x_stride)]), b.gep(y, [b.mul(first, y_stride)])
        ahead = b.gep(following, [b.udiv(b.mul(b.mul(inputs, step), loop.index), turns)])
        for count in cases(b, b.sub(end, first), range(1, TILE + 1)):
            _multiply(b, kind, count, panel, inputs, own_x, x_stride, own_y, y_stride, ahead, pace)


@kernel
def lookahead(rows: int, size: int) -> int:
    """How far ahead to prefetch. If tiles take turns on a panel of `size`, it is a whole one."""
    return max(size, AHEAD) if rows > TILE else AHEAD


def unpack_floats(kind: int, b: Any, panel: Any, group: Any, count: Any, target: Any) -> None:
    """Writes the first `count` inputs of a group as an fp32 panel."""
    panel, target = b.inttoptr(panel, I8.as_pointer()), b.inttoptr(target, FLOATS.as_pointer())
    step = PANEL * SIZES[kind]
    with cgutils.for_range(b, count) as loop:
        source = b.gep(panel, [b.mul(b.add(b.mul(group, I64(GROUP)), loop.index), I64(step))])
        for line in range(0, step, 64):
            prefetch(b, b.gep(source, [I64(AHEAD + line)]))
        for half, weights in enumerate(widen(b, kind, source)):
            b.store(weights, b.gep(target, [b.add(b.mul(loop.index, I64(2)), I64(half))]), align=4)
