"""From any panel to one of our own integers, about as fast as it can be read.

`codes` explains the layout.
"""

from itertools import product
from typing import Any

from numba import types
from numba.core import cgutils

from selfspec.kernels.cpu.codes import (
    CODE_WORDS,
    EACH_BYTE,
    HALVES,
    REBIAS,
    dequantize_group,
    field_at,
    from_fp16,
    ints,
    word_at,
)
from selfspec.kernels.cpu.machine import I8, I64, LANES, PANEL, instruction, kernel, prefetch
from selfspec.kernels.cpu.tile import FLOATS, FP32, INTS, SIZES, widen
from selfspec.kernels.quantized import ROUNDED
from selfspec.kernels.rounded import BITS, GROUP

LARGEST_FP16 = 65504.0


def _to_fp16(b: Any, x: Any) -> Any:
    x = _clamp(b, x, -LARGEST_FP16, LARGEST_FP16)
    bits = b.bitcast(b.fmul(x, FLOATS([1 / REBIAS] * LANES)), INTS)
    even = b.add(b.add(bits, ints(0xFFF)), b.and_(b.lshr(bits, ints(13)), ints(1)))
    sign = b.and_(b.lshr(bits, ints(16)), ints(0x8000))
    return b.trunc(b.or_(sign, b.and_(b.lshr(even, ints(13)), ints(0x7FFF))), HALVES)


def _pick(b: Any, order: str, x: Any, other: Any) -> Any:
    """`other` if x is NaN."""
    return b.select(b.fcmp_ordered(order, x, other), x, other)


def _clamp(b: Any, x: Any, least: float, most: float) -> Any:
    return _pick(b, "<", _pick(b, ">", x, FLOATS([least] * LANES)), FLOATS([most] * LANES))


def _round(b: Any, kind: int, bits: int, source: Any, count: Any, target: Any) -> None:
    def weights(index: Any) -> list[Any]:
        """Padding repeats the last, and so does not stretch the group's range."""
        index = b.select(b.icmp_signed("<", index, count), index, b.sub(count, I64(1)))
        return widen(b, kind, b.gep(source, [b.mul(index, I64(PANEL * SIZES[kind]))]))

    def store(value: Any, at: Any) -> None:
        b.store(value, b.bitcast(b.gep(target, [at]), value.type.as_pointer()), align=2)

    lows, highs = ([cgutils.alloca_once_value(b, x) for x in weights(I64(0))] for _ in range(2))
    with cgutils.for_range(b, I64(GROUP)) as loop:
        for x, low, high in zip(weights(loop.index), lows, highs, strict=True):
            b.store(_pick(b, "<", x, b.load(low)), low)
            b.store(_pick(b, ">", x, b.load(high)), high)

    top, ranges = 2.0**bits - 1, []
    for half, (low, high) in enumerate(zip(map(b.load, lows), map(b.load, highs), strict=True)):
        scale = _to_fp16(b, b.fdiv(b.fsub(high, low), FLOATS([top] * LANES)))
        minimum = _to_fp16(b, low)
        store(scale, I64(field_at(half, 0)))
        store(minimum, I64(field_at(half, 1)))
        ranges.append((from_fp16(b, minimum), b.fdiv(FLOATS([1.0] * LANES), from_fp16(b, scale))))

    codes = [cgutils.alloca_once(b, INTS, CODE_WORDS) for _ in range(2)]
    with cgutils.for_range(b, I64(CODE_WORDS)) as loop:
        words = [INTS(None), INTS(None)]
        for byte in range(4):
            inputs = weights(b.add(b.mul(loop.index, I64(4)), I64(byte)))
            for half, (x, (minimum, inverse)) in enumerate(zip(inputs, ranges, strict=True)):
                level = _clamp(b, b.fmul(b.fsub(x, minimum), inverse), 0.0, top)
                code = b.fptosi(b.fadd(level, FLOATS([0.5] * LANES)), INTS)
                words[half] = b.or_(words[half], b.shl(code, ints(8 * byte)))
        for word, kept in zip(words, codes, strict=True):
            b.store(word, b.gep(kept, [loop.index]))
    for half, kept in enumerate(codes):
        words = [b.load(b.gep(kept, [I64(i)])) for i in range(CODE_WORDS)]
        for i, word in enumerate(_squeezed(b, bits, words)):
            store(word, I64(word_at(ROUNDED[bits], half, i)))


def _squeezed(b: Any, bits: int, codes: list[Any]) -> list[Any]:
    """From a code in each byte to the words that `codes.Reader` takes apart."""
    if bits == 8:
        return codes
    more, words = bits - 4, [INTS(None)] * bits
    for i, word in enumerate(codes):
        low = b.and_(word, ints(0x0F * EACH_BYTE))
        words[more + i % 4] = b.or_(words[more + i % 4], b.shl(low, ints(i // 4 * 4)))
        if more:
            at, shift = divmod(i * more, 8)
            words[at] = b.or_(words[at], b.shl(b.lshr(b.xor(word, low), ints(4)), ints(shift)))
    return words


@instruction(types.void(*[types.int64] * 5))
def _round_group(b: Any, kind: Any, bits: Any, source: Any, count: Any, target: Any) -> None:
    source, target = (b.inttoptr(address, I8.as_pointer()) for address in (source, target))
    for known in product(range(len(SIZES)), BITS):
        matches = (b.icmp_signed("==", x, I64(y)) for x, y in zip((kind, bits), known, strict=True))
        with b.if_then(b.and_(*matches)):
            step = GROUP * PANEL * SIZES[known[0]]
            for line in range(4 * step, 5 * step, 64):
                prefetch(b, b.gep(source, [I64(line)]))
            _round(b, *known, source, count, target)


@kernel
def round_panel(op: Any, panel: int, scratch: int) -> None:
    kind, target = FP32 if op.format else op.weight.kind, op.out.at + 4 * panel * op.out.stride
    weights = op.weight.at + panel * op.weight.stride * SIZES[kind]
    for start in range(0, op.inputs, GROUP):
        if op.format:
            dequantize_group(op.format, weights, start // GROUP, scratch)
        source = scratch if op.format else weights + start * PANEL * SIZES[kind]
        _round_group(kind, op.bits, source, op.inputs - start, target)
        target += 4 * (op.bits + 1) * PANEL
