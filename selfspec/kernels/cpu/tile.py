"""The inner loop of a product with floats: one panel of weights times up to TILE rows.

A panel holds PANEL outputs' weights, input by input, so it is read straight through. Each output
is one running sum in input order, whatever the number of rows: that is the row invariance.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from selfspec.kernels.cpu.llvm import F32, I8, I32, I64, instruction, multiply_add, prefetch, spread
from selfspec.kernels.cpu.machine import EARLY_ZEN, LANES, PANEL, TILE
from selfspec.kernels.cpu.primitives import kernel

FP32, BF16, FP16 = range(3)
SIZES = (4, 2, 2)
AHEAD = 16384  # Bytes between a load and the prefetch, into L2, that goes with it.
LIGHT = 1  # Up to this many multiply-adds a byte, a loop is light: see `EARLY_ZEN`.
FLOATS, INTS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)


def widen(b: Any, kind: int, source: Any) -> list[Any]:
    """One input's weights, as two vectors of fp32."""

    def load(element: Any, index: int) -> Any:
        vectors = b.bitcast(source, ir.VectorType(element, LANES).as_pointer())
        return b.load(b.gep(vectors, [I64(index)]), align=1)

    if kind == BF16:  # Each 32-bit word holds a weight of the first vector and one of the second.
        pair = load(I32, 0)
        halves = b.shl(pair, INTS([16] * LANES)), b.and_(pair, INTS([-65536] * LANES))
        return [b.bitcast(half, FLOATS) for half in halves]
    if kind == FP16:
        return [b.fpext(load(ir.HalfType(), half), FLOATS) for half in range(2)]
    return [load(F32, half) for half in range(2)]


def _opaque(b: Any, pointer: Any) -> Any:
    """Hides a pointer's origin. LLVM would keep one for each row, and run out of registers."""
    return b.asm(ir.FunctionType(pointer.type, [pointer.type]), "", "=r,0", [pointer], False)


def _loop(b: Any, kind: int, rows: int, *args: Any) -> None:
    panel, inputs, x, x_stride, y, y_stride, ahead, pace = args
    panel, ahead = b.inttoptr(panel, I8.as_pointer()), b.inttoptr(ahead, I8.as_pointer())
    x, y = b.inttoptr(x, F32.as_pointer()), b.inttoptr(y, F32.as_pointer())
    step, zero = PANEL * SIZES[kind], FLOATS([0.0] * LANES)
    sums = [[cgutils.alloca_once_value(b, zero) for _ in range(2)] for _ in range(rows)]
    with cgutils.for_range(b, inputs) as loop:
        source = b.gep(panel, [b.mul(loop.index, I64(step))])
        weights = widen(b, kind, source)
        for row in range(rows):
            if row % 3 == 0:
                trio = _opaque(b, b.gep(x, [b.add(b.mul(I64(row), x_stride), loop.index)]))
            value = spread(b, b.load(b.gep(trio, [b.mul(I64(row % 3), x_stride)])), LANES)
            for weight, total in zip(weights, sums[row], strict=True):
                b.store(multiply_add(b, weight, value, b.load(total)), total)
        for line in range(0, step, 64):
            prefetch(b, b.gep(ahead, [b.add(b.mul(loop.index, pace), I64(line))]))
    for row in range(rows):
        for half, total in enumerate(sums[row]):
            target = b.gep(y, [b.add(b.mul(I64(row), y_stride), I64(half * LANES))])
            b.store(b.load(total), b.bitcast(target, FLOATS.as_pointer()), align=4)


@instruction(types.void(*[types.int64] * 9))
def _dispatch(b: Any, case: Any, *args: Any) -> None:
    done = b.append_basic_block()
    switch = b.switch(case, done)
    for kind in range(len(SIZES)):
        for rows in range(1, TILE + 1):
            block = b.append_basic_block()
            switch.add_case(I64(kind * TILE + rows), block)
            b.position_at_end(block)
            _loop(b, kind, rows, *args)
            b.branch(done)
    b.position_at_end(done)


@kernel
def lookahead(panel: int, steps: int, step: int, turn: int, turns: int) -> tuple[int, int]:
    """Where a tile that reads `steps` times `step` bytes begins to prefetch, and its pace.

    If `turns` tiles share the panel, each prefetches its part of the next, so memory never idles.
    """
    size = steps * step
    ahead = panel + (AHEAD if turns == 1 else max(size, AHEAD) + size * turn // turns)
    return ahead, (step + turns - 1) // turns


@kernel
def tile(
    kind: int, rows: int, panel: int, inputs: int, x: int, x_stride: int, y: int, y_stride: int,
    turn: int, turns: int,
) -> None:  # fmt: skip
    """y[:rows, :PANEL] = x[:rows, :inputs] @ panel. Addresses count bytes; strides, floats."""
    ahead, pace = lookahead(panel, inputs, PANEL * SIZES[kind], turn, turns)
    if EARLY_ZEN and turns == 1 and rows <= LIGHT * SIZES[kind]:
        ahead, pace = x, 0  # So it prefetches nothing new.
    _dispatch(kind * TILE + rows, panel, inputs, x, x_stride, y, y_stride, ahead, pace)


@kernel
def tiles(
    kind: int, rows: int, panel: int, inputs: int, x: int, x_stride: int, y: int, y_stride: int
) -> None:
    """`tile`, for any number of rows."""
    turns, first = (rows + TILE - 1) // TILE, 0
    for turn in range(turns):
        count = rows * (turn + 1) // turns - first
        own_x, own_y = x + 4 * first * x_stride, y + 4 * first * y_stride
        tile(kind, count, panel, inputs, own_x, x_stride, own_y, y_stride, turn, turns)
        first += count
