"""The inner loop of both recurrences. Columns of a state never mix, so they go in strips."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from selfspec.kernels.cpu.llvm import F32, I64, instruction, multiply_add, spread
from selfspec.kernels.cpu.machine import LANES
from selfspec.kernels.cpu.primitives import kernel


def _strip(lanes: int, vectors: int) -> Any:
    """Code for `vectors` vectors of `lanes` columns, starting at `column`."""
    vector = ir.VectorType(F32, lanes)
    zero = vector([0.0] * lanes)

    @instruction(types.void(*[types.int64] * 9, types.float32, types.float32, types.int64))
    def strip(b: Any, column: Any, *args: Any) -> None:
        source, target, height, width, k, v, q, out, decay, gain, delta = args

        def at(address: Any, index: Any) -> Any:
            return b.gep(b.inttoptr(address, F32.as_pointer()), [index])

        def part(address: Any, row: Any, i: int) -> Any:
            index = b.add(b.add(b.mul(row, width), column), I64(i * lanes))
            return b.bitcast(at(address, index), vector.as_pointer())

        decay, gain = spread(b, decay, lanes), spread(b, gain, lanes)
        held, sums = ([cgutils.alloca_once_value(b, zero) for _ in range(vectors)] for _ in "ab")
        with b.if_then(b.icmp_signed("!=", delta, I64(0))), cgutils.for_range(b, height) as loop:
            key = spread(b, b.load(at(k, loop.index)), lanes)
            for i, total in enumerate(held):
                old = b.load(part(source, loop.index, i), align=4)
                b.store(multiply_add(b, key, old, b.load(total)), total)
        updates = [
            b.fmul(gain, b.fsub(b.load(part(v, I64(0), i), align=4), b.fmul(decay, b.load(total))))
            for i, total in enumerate(held)
        ]
        with cgutils.for_range(b, height) as loop:
            key, query = (spread(b, b.load(at(x, loop.index)), lanes) for x in (k, q))
            for i, total in enumerate(sums):
                old = b.load(part(source, loop.index, i), align=4)
                new = multiply_add(b, key, updates[i], b.fmul(decay, old))
                b.store(new, part(target, loop.index, i), align=4)
                b.store(multiply_add(b, query, new, b.load(total)), total)
        for i, total in enumerate(sums):
            b.store(b.load(total), part(out, I64(0), i), align=4)

    return strip


_wide, _narrow, _single = _strip(LANES, 4), _strip(LANES, 1), _strip(1, 1)


@kernel
def sweep(
    source: int, target: int, height: int, width: int, k: int, v: int, q: int, out: int,
    decay: float, gain: float, delta: int,
) -> None:  # fmt: skip
    """target = decay * source + outer(k, u), and out = q @ target.

    u is gain * v, or gain * (v - decay * k @ source) if `delta`.
    """
    column = 0
    while column < width:
        if width - column >= 4 * LANES:
            _wide(column, source, target, height, width, k, v, q, out, decay, gain, delta)
            column += 4 * LANES
        elif width - column >= LANES:
            _narrow(column, source, target, height, width, k, v, q, out, decay, gain, delta)
            column += LANES
        else:
            _single(column, source, target, height, width, k, v, q, out, decay, gain, delta)
            column += 1
