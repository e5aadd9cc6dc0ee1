"""The inner loop of a product with integer weights. `rounded` explains the arithmetic.

In the layout that `codes` reads, a vector has four bytes of codes for each of LANES outputs.
A group's codes are unpacked once, and stay in registers while each row is multiplied by them.
"""

from functools import partial, reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from selfspec.kernels.cpu.codes import CODE_WORDS, Reader, Run, for_each_format, ints, load
from selfspec.kernels.cpu.machine import (
    EARLY_ZEN,
    F32,
    FEATURES,
    I8,
    I32,
    I64,
    LANES,
    PANEL,
    align_stack,
    call,
    instruction,
    kernel,
    prefetch,
    spread,
)
from selfspec.kernels.cpu.tile import FLOATS, INTS, lookahead
from selfspec.kernels.quantized import FORMATS, Format
from selfspec.kernels.rounded import GROUP, LARGEST_ACTIVATION, LEAST_MAGNITUDE

# Words for a group of activations: its codes, its scale, its sum and the sum of its first half.
QUANTIZED = CODE_WORDS + 3
GROUP_BYTES = 0, *(PANEL * x.size * GROUP // x.weights for x in FORMATS)  # In a panel, by format.
INTEGER_TILE = 48  # Rows that share one unpacking. Their sums are in memory, unlike `tile`'s.
I16 = ir.IntType(16)
BYTES, SHORTS = ir.VectorType(I8, 4 * LANES), ir.VectorType(I16, 2 * LANES)
Words = list[Any]  # A group's, as vectors: the weights' unsigned codes, or a row's signed ones.


def _vnni(b: Any, codes: Words, x: Words) -> Any:
    """In two sums, since each instruction waits for the last one of its own sum."""
    sums = [INTS(None), INTS(None)]
    for i, pair in enumerate(zip(codes, x, strict=True)):
        sums[i % 2] = call(b, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", INTS, sums[i % 2], *pair)
    return b.add(*sums)


def _avx(b: Any, codes: Words, x: Words) -> Any:
    """It adds in int16, so `_sum` gives it no more than fits."""
    names = ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512")
    multiply, widen = names if LANES == 16 else ("avx2.pmadd.ub.sw", "avx2.pmadd.wd")
    total = SHORTS(None)
    for pair in zip(codes, x, strict=True):
        products = call(b, f"llvm.x86.{multiply}", SHORTS, *(b.bitcast(v, BYTES) for v in pair))
        total = b.add(total, products)
    return call(b, f"llvm.x86.{widen}", INTS, total, SHORTS([1] * 2 * LANES))


def _neon(b: Any, codes: Words, x: Words) -> Any:
    """This instruction takes both as signed, which codes of under 8 bits may be."""
    total = INTS(None)
    for pair in zip(codes, x, strict=True):
        operands = (b.bitcast(v, BYTES) for v in pair)
        total = call(b, "llvm.aarch64.neon.sdot.v4i32.v16i8", INTS, total, *operands)
    return total


def _portable(b: Any, codes: Words, x: Words) -> Any:
    def halves(v: Any, shift: Any, kind: Any) -> tuple[Any, Any]:
        by = kind([kind.element.width // 2] * kind.count)
        return shift(b.shl(b.bitcast(v, kind), by), by), shift(b.bitcast(v, kind), by)

    total = SHORTS(None)  # It fits, as in `_avx`.
    for weights, row in zip(codes, x, strict=True):
        for pair in zip(halves(weights, b.lshr, SHORTS), halves(row, b.ashr, SHORTS), strict=True):
            total = b.add(total, b.mul(*pair))
    return b.add(*halves(total, b.ashr, INTS))


if LANES >= 8 and {"+avxvnni" if LANES == 8 else "+avx512vnni"} <= FEATURES:
    dot = _vnni
elif LANES >= 8 and {"+avx2" if LANES == 8 else "+avx512bw"} <= FEATURES:
    dot = _avx
else:
    dot = _neon if "+dotprod" in FEATURES else _portable
LIGHT_ROWS = 1 if EARLY_ZEN and dot is _vnni else 0  # Up to these, a loop is light.


def _plane(b: Any, run: Run, *, high: bool) -> Run:
    """Four bits of each of its 8-bit codes. The high and the low plane add up to the run."""
    codes = [b.and_(b.lshr(word, ints(4 * high)), ints(0x0F0F0F0F)) for word in run.codes]
    if high:
        return Run(codes, b.fmul(run.scale, FLOATS([16.0] * LANES)), run.minimum)
    return Run(codes, run.scale, minimum=None)


def _sum(b: Any, bits: int, codes: Words, x: Words) -> Any:
    """At 4 bits, a group's pairs of products fit in int16: 16 * 15 * 127. A bit more, half do."""
    most = CODE_WORDS >> (bits - 4) if dot in (_avx, _portable) else CODE_WORDS
    sums = [dot(b, codes[i : i + most], x[i : i + most]) for i in range(0, len(x), most)]
    return reduce(b.add, sums)


def _add_runs(b: Any, bits: int, runs: list[Run], rows: Any, x: Any, x_stride: Any, y: Any) -> None:
    """Adds one group's share to half of each row's outputs."""
    length, last = CODE_WORDS // len(runs), runs[-1].minimum
    # What multiplies the sum of a row's group, and that of its first half.
    minimums = [] if last is None else [last, *(b.fsub(run.minimum, last) for run in runs[:-1])]
    with cgutils.for_range(b, rows) as loop:
        row = b.gep(x, [b.mul(loop.index, x_stride)])
        codes = [spread(b, load(b, row, 4 * i, I32), LANES) for i in range(CODE_WORDS)]
        x_scale, *x_sums = (spread(b, load(b, row, GROUP + i, F32), LANES) for i in (0, 4, 8))
        target = b.gep(y, [b.mul(loop.index, I64(2))])
        total = b.load(target, align=4)
        for pair in zip(minimums, x_sums, strict=False):  # First, as they wait for nothing.
            total = _multiply_add(b, *pair, total)
        for i, run in enumerate(runs):
            products = b.sitofp(_sum(b, bits, run.codes, codes[i * length :][:length]), FLOATS)
            total = _multiply_add(b, products, b.fmul(run.scale, x_scale), total)
        b.store(total, target, align=4)


def _multiply_add(b: Any, *terms: Any) -> Any:
    return call(b, f"llvm.fmuladd.v{LANES}f32", FLOATS, *terms)


class _Prefetcher:
    """Keeps pace with a group's loads. Prefetches in a burst would hold up those behind them."""

    def __init__(self, b: Any, ahead: Any, size: int) -> None:
        self.b, self.ahead, self.size, self.read = b, ahead, size, 0

    def __call__(self, more: int) -> None:
        for at in range(-(-self.read // 64) * 64, min(self.read + more, self.size), 64):
            prefetch(self.b, self.b.gep(self.ahead, [I64(at)]))
        self.read += more


def _loop(b: Any, format: Format, light: bool, rows: Any, *args: Any) -> None:
    """A `light` loop leaves prefetching to the processor, and shows it each line in order."""
    panel, groups, x, x_stride, y, ahead, pace = args
    panel, x, ahead = (b.inttoptr(address, I8.as_pointer()) for address in (panel, x, ahead))
    y, step = b.inttoptr(y, FLOATS.as_pointer()), GROUP_BYTES[format.number]
    with cgutils.for_range(b, groups) as loop:
        group = b.gep(panel, [b.mul(loop.index, I64(step))])
        for line in range(0, step, 64) if light else ():
            b.load_atomic(b.gep(group, [I64(line)]), "acquire", 1)  # Atomic, so that it stays.
        reading = _Prefetcher(b, b.gep(ahead, [b.mul(loop.index, pace)]), 0 if light else step)
        inputs = b.gep(x, [b.mul(loop.index, I64(4 * QUANTIZED))])
        for half in range(2):
            reader = partial(Reader, b, format, panel, loop.index, half)
            runs = reader(reading).runs()
            operands = rows, inputs, x_stride, b.gep(y, [I64(half)])
            if format.bits < 8 or dot is _vnni:
                _add_runs(b, format.bits, runs, *operands)
            else:  # Only VNNI takes 8 bits. AVX2 has registers for one plane, so read twice.
                _add_runs(b, 4, [_plane(b, x, high=True) for x in runs], *operands)
                _add_runs(b, 4, [_plane(b, x, high=False) for x in reader().runs()], *operands)


@instruction(types.void(*[types.int64] * 9))
def _accumulate(b: Any, number: Any, rows: Any, *args: Any) -> None:
    align_stack(b)
    b.assume(b.icmp_signed(">", rows, I64(0)))
    for format in for_each_format(b, number):
        with b.if_else(b.icmp_signed("<=", rows, I64(LIGHT_ROWS))) as branches:
            for light, branch in zip((True, False), branches, strict=True):
                with branch:
                    _loop(b, format, light, rows, *args)


@kernel
def integer_tile(
    format: int, rows: int, panel: int, groups: int, x: int, x_stride: int, y: int, turn: int,
    turns: int,
) -> None:  # fmt: skip
    """y[:rows, :PANEL] += x[:rows] @ panel, where `quantize` wrote x. The rest is as in `tile`."""
    ahead, pace = lookahead(panel, groups, GROUP_BYTES[format], turn, turns)
    _accumulate(format, rows, panel, groups, x, 4 * x_stride, y, ahead, pace)


@instruction(types.void(types.int64, types.int64))
def quantize_group(b: Any, source: Any, target: Any) -> None:
    """A NaN or an infinity among the activations ends up in the scale, and so in the product."""
    floats, ints = ir.VectorType(F32, GROUP), ir.VectorType(I32, GROUP)
    x = b.load(b.inttoptr(source, floats.as_pointer()), align=4)
    magnitudes = b.and_(b.bitcast(x, ints), ints([0x7FFFFFFF] * GROUP))  # They order as integers.
    top = b.bitcast(call(b, f"llvm.vector.reduce.smax.v{GROUP}i32", I32, magnitudes), F32)
    top = b.select(b.fcmp_ordered("<", top, F32(LEAST_MAGNITUDE)), F32(LEAST_MAGNITUDE), top)
    scaled = b.fmul(x, spread(b, b.fdiv(F32(LARGEST_ACTIVATION), top), GROUP))
    scaled = b.select(b.fcmp_ordered("==", scaled, scaled), scaled, floats(None))
    codes = b.fptosi(call(b, f"llvm.rint.v{GROUP}f32", floats, scaled), ints)
    scale = b.fdiv(top, F32(LARGEST_ACTIVATION))
    results = [b.trunc(codes, ir.VectorType(I8, GROUP)), scale]
    for count in GROUP, GROUP // 2:
        first = b.shuffle_vector(codes, codes, ir.VectorType(I32, count)(list(range(count))))
        total = call(b, f"llvm.vector.reduce.add.v{count}i32", I32, first)
        results.append(b.fmul(scale, b.sitofp(total, F32)))
    for at, value in zip((0, GROUP, GROUP + 4, GROUP + 8), results, strict=True):
        b.store(value, b.inttoptr(b.add(target, I64(at)), value.type.as_pointer()), align=4)
