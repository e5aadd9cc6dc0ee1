"""The inner loop of a product with rounded weights. `rounded` explains the arithmetic.

In the layout that `rounding` writes, a vector has four bytes of codes for each of LANES outputs.
A group's codes are unpacked once, and stay in registers while each row is multiplied by them.
"""

from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from selfspec.kernels.cpu.machine import (
    F32,
    FEATURES,
    I8,
    I32,
    I64,
    LANES,
    PANEL,
    READS_FP16,
    ZEN,
    call,
    instruction,
    kernel,
    prefetch,
    spread,
)
from selfspec.kernels.cpu.rounding import HALVES, from_fp16, ints, offset
from selfspec.kernels.cpu.tile import FLOATS, INTS, lookahead
from selfspec.kernels.rounded import BITS, GROUP, LARGEST_ACTIVATION, LEAST_MAGNITUDE

CODE_WORDS = GROUP // 4
QUANTIZED = CODE_WORDS + 2  # Words for a group of activations: its codes, its scale and its sum.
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
    """With codes of 4 bits, a whole group's pairs of products fit in int16: 16 * 15 * 127."""
    names = ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512")
    multiply, widen = names if LANES == 16 else ("avx2.pmadd.ub.sw", "avx2.pmadd.wd")
    total = SHORTS(None)
    for pair in zip(codes, x, strict=True):
        products = call(b, f"llvm.x86.{multiply}", SHORTS, *(b.bitcast(v, BYTES) for v in pair))
        total = b.add(total, products)
    return call(b, f"llvm.x86.{widen}", INTS, total, SHORTS([1] * 2 * LANES))


def _neon(b: Any, codes: Words, x: Words) -> Any:
    """This instruction takes both as signed, which codes of 4 bits may be."""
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
LIGHT_ROWS = 1 if ZEN and dot is _vnni else 0  # Up to these, Zen's own prefetcher is the faster.


def _planes(b: Any, bits: int, words: Words) -> list[Words]:
    """The codes as `dot` takes them. Only VNNI takes 8 bits; others do the two halves in turn."""
    if bits == 8 and dot is _vnni:
        return [words]
    mask = ints(0x0F0F0F0F)
    low = [b.and_(word, mask) for word in words]
    high = [b.and_(b.lshr(word, ints(4)), mask) for word in words]
    return [low + high] if bits == 4 else [low, high]


def _load(b: Any, address: Any, at: int, kind: Any) -> Any:
    return b.load(b.bitcast(b.gep(address, [I64(at)]), kind.as_pointer()), align=2)


def _load_fp16(b: Any, address: Any, at: int) -> Any:
    if READS_FP16:
        return b.fpext(_load(b, address, at, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
    return from_fp16(b, _load(b, address, at, HALVES))


def _add_half(
    b: Any, bits: int, half: int, group: Any, ahead: Any, rows: Any, x: Any, x_stride: Any, y: Any
) -> None:
    """Adds one group's share to half of each row's outputs."""
    words, last = [], offset(bits, half, bits)
    for at in range(offset(bits, half, 0), last + 1, 4 * LANES):
        if ahead and at % 64 == 0:  # Prefetches in a burst would hold up the loads behind them.
            prefetch(b, b.gep(ahead, [I64(at)]))
        if at < last:
            words.append(_load(b, group, at, INTS))
    planes = _planes(b, bits, words)
    scale, minimum = _load_fp16(b, group, last), _load_fp16(b, group, last + 2 * LANES)
    with cgutils.for_range(b, rows) as loop:
        row = b.gep(x, [b.mul(loop.index, x_stride)])
        codes = [spread(b, _load(b, row, 4 * i, I32), LANES) for i in range(CODE_WORDS)]
        x_scale, x_sum = (spread(b, _load(b, row, GROUP + i, F32), LANES) for i in (0, 4))
        whole = dot(b, planes[0], codes)
        for high in planes[1:]:
            whole = b.add(whole, b.shl(dot(b, high, codes), ints(4)))
        target = b.gep(y, [b.add(b.mul(loop.index, I64(2)), I64(half))])
        total = b.load(target, align=4)
        for pair in (b.sitofp(whole, FLOATS), b.fmul(scale, x_scale)), (minimum, x_sum):
            total = call(b, f"llvm.fmuladd.v{LANES}f32", FLOATS, *pair, total)
        b.store(total, target, align=4)


def _loop(b: Any, bits: int, light: bool, rows: Any, *args: Any) -> None:
    """A `light` loop leaves prefetching to the processor, and shows it each line in order."""
    panel, groups, x, x_stride, y, ahead, pace = args
    panel, x, ahead = (b.inttoptr(address, I8.as_pointer()) for address in (panel, x, ahead))
    y, step = b.inttoptr(y, FLOATS.as_pointer()), offset(bits, 2, 0)
    with cgutils.for_range(b, groups) as loop:
        group = b.gep(panel, [b.mul(loop.index, I64(step))])
        for line in range(0, step, 64) if light else ():
            b.load_atomic(b.gep(group, [I64(line)]), "acquire", 1)  # Atomic, so that it stays.
        later = None if light else b.gep(ahead, [b.mul(loop.index, pace)])
        inputs = b.gep(x, [b.mul(loop.index, I64(4 * QUANTIZED))])
        for half in range(2):
            _add_half(b, bits, half, group, later, rows, inputs, x_stride, y)


@instruction(types.void(*[types.int64] * 9))
def _accumulate(b: Any, bits: Any, rows: Any, *args: Any) -> None:
    b.assume(b.icmp_signed(">", rows, I64(0)))
    light = b.icmp_signed("<=", rows, I64(LIGHT_ROWS))
    for known, is_light in product(BITS, (False, True)):
        wanted = light if is_light else b.not_(light)
        with b.if_then(b.and_(b.icmp_signed("==", bits, I64(known)), wanted)):
            _loop(b, known, is_light, rows, *args)


@kernel
def integer_tile(
    bits: int, rows: int, panel: int, groups: int, x: int, x_stride: int, y: int, turn: int,
    turns: int,
) -> None:  # fmt: skip
    """y[:rows, :PANEL] += x[:rows] @ panel, where `quantize` wrote x. The rest is as in `tile`."""
    ahead, pace = lookahead(panel, groups, 4 * (bits + 1) * PANEL, turn, turns)
    _accumulate(bits, rows, panel, groups, x, 4 * x_stride, y, ahead, pace)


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
    total = call(b, f"llvm.vector.reduce.add.v{GROUP}i32", I32, codes)
    scale = b.fdiv(top, F32(LARGEST_ACTIVATION))
    results = b.trunc(codes, ir.VectorType(I8, GROUP)), scale, b.fmul(scale, b.sitofp(total, F32))
    for at, value in zip((0, GROUP, GROUP + 4), results, strict=True):
        b.store(value, b.inttoptr(b.add(target, I64(at)), value.type.as_pointer()), align=4)
