"""The exponentials of a softmax, in whole vectors. Numba's own loops would end in scalars."""

from collections.abc import Iterator
from typing import Any

from numba import types
from numba.core import cgutils

from selfspec.kernels.cpu.llvm import (
    F32,
    FLOATS,
    I32,
    I64,
    INTS,
    call,
    exponential,
    instruction,
    spread,
)
from selfspec.kernels.cpu.machine import LANES


@instruction(types.float32(types.int64, types.int64, types.float32))
def exponentiate(b: Any, address: Any, count: Any, sink: Any) -> Any:
    """Softmax in place, but for the division: returns the divisor. `sink` is one more score.

    It may put zeros in the LANES floats that follow.
    """
    scores = b.inttoptr(address, FLOATS.as_pointer())

    def vectors() -> Iterator[tuple[Any, Any]]:
        """The address of each, and which of its lanes count."""
        with cgutils.for_range(b, b.udiv(b.add(count, I64(LANES - 1)), I64(LANES))) as loop:
            left = spread(b, b.trunc(b.sub(count, b.mul(loop.index, I64(LANES))), I32), LANES)
            yield b.gep(scores, [loop.index]), b.icmp_signed("<", INTS(list(range(LANES))), left)

    tops = cgutils.alloca_once_value(b, spread(b, sink, LANES))
    for at, counts in vectors():
        x, old = b.load(at, align=4), b.load(tops)
        b.store(b.select(b.and_(counts, b.fcmp_ordered(">", x, old)), x, old), tops)
    top = call(b, f"llvm.vector.reduce.fmax.v{LANES}f32", F32, b.load(tops), fastmath=("nnan",))

    sums = cgutils.alloca_once_value(b, FLOATS(None))
    for at, counts in vectors():
        x = exponential(b, b.fsub(b.load(at, align=4), spread(b, top, LANES)))
        b.store(x := b.select(counts, x, FLOATS(None)), at, align=4)
        b.store(b.fadd(b.load(sums), x), sums)
    name, rest = f"llvm.vector.reduce.fadd.v{LANES}f32", exponential(b, b.fsub(sink, top))
    return call(b, name, F32, rest, b.load(sums), fastmath=("reassoc",))
