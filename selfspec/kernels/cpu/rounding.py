"""From any panel to one of our own integers, about as fast as it can be read.

`codes` explains the layout.
"""

from itertools import product
from typing import Any

from numba import int64, types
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
from selfspec.kernels.cpu.llvm import F32, I8, I64, instruction, prefetch, spread
from selfspec.kernels.cpu.machine import LANES, PANEL
from selfspec.kernels.cpu.primitives import kernel
from selfspec.kernels.cpu.tile import FLOATS, FP32, INTS, SIZES, tiles, widen
from selfspec.kernels.quantized import ROUNDED
from selfspec.kernels.rounded import BITS, GROUP

LARGEST_FP16 = 65504.0
REFITS = 4
LEAST_VARIANCE = 1e-4  # Of a group's codes, over their range squared. Less fixes no line.


def _floats(value: float) -> Any:
    return FLOATS([float(value)] * LANES)


def _to_fp16(b: Any, x: Any) -> Any:
    x = _clamp(b, x, -LARGEST_FP16, LARGEST_FP16)
    bits = b.bitcast(b.fmul(x, _floats(1 / REBIAS)), INTS)
    even = b.add(b.add(bits, ints(0xFFF)), b.and_(b.lshr(bits, ints(13)), ints(1)))
    sign = b.and_(b.lshr(bits, ints(16)), ints(0x8000))
    return b.trunc(b.or_(sign, b.and_(b.lshr(even, ints(13)), ints(0x7FFF))), HALVES)


def _pick(b: Any, order: str, x: Any, other: Any) -> Any:
    """`other` if x is NaN."""
    return b.select(b.fcmp_ordered(order, x, other), x, other)


def _clamp(b: Any, x: Any, least: float, most: float) -> Any:
    return _pick(b, "<", _pick(b, ">", x, _floats(least)), _floats(most))


class _Group:
    """`count` inputs of a panel of floats, for one `half` of its outputs."""

    def __init__(self, b: Any, kind: int, bits: int, source: Any, count: Any, half: int) -> None:
        self.b, self.kind, self.source, self.count, self.half = b, kind, source, count, half
        self.top = 2.0**bits - 1

    def weights(self, index: Any) -> Any:
        """Padding repeats the last, and so does not stretch the group's range."""
        b = self.b
        index = b.select(b.icmp_signed("<", index, self.count), index, b.sub(self.count, I64(1)))
        at = b.mul(index, I64(PANEL * SIZES[self.kind]))
        return widen(b, self.kind, b.gep(self.source, [at]))[self.half]

    def codes(self, x: Any, inverse: Any, minimum: Any) -> Any:
        """The nearest, given the `inverse` of the scale."""
        b = self.b
        level = _clamp(b, b.fmul(b.fsub(x, minimum), inverse), 0.0, self.top)
        return b.fptosi(b.fadd(level, _floats(0.5)), INTS)

    def span(self) -> tuple[Any, Any]:
        """The scale and the minimum whose codes just reach every weight."""
        b = self.b
        low, high = (cgutils.alloca_once_value(b, self.weights(I64(0))) for _ in range(2))
        with cgutils.for_range(b, I64(GROUP)) as loop:
            x = self.weights(loop.index)
            b.store(_pick(b, "<", x, b.load(low)), low)
            b.store(_pick(b, ">", x, b.load(high)), high)
        return b.fdiv(b.fsub(b.load(high), b.load(low)), _floats(self.top)), b.load(low)

    def refitted(self, scale: Any, minimum: Any, importance: Any) -> tuple[Any, Any]:
        """The line from the present codes to the weights, by weighted least squares."""
        b = self.b
        inverse = b.fdiv(_floats(1), scale)
        sums = [cgutils.alloca_once_value(b, _floats(0)) for _ in range(5)]
        with cgutils.for_range(b, self.count) as loop:
            w = spread(b, b.load(b.gep(importance, [loop.index])), LANES)
            x = self.weights(loop.index)
            q, x = b.sitofp(self.codes(x, inverse, minimum), FLOATS), b.fsub(x, minimum)
            wq = b.fmul(w, q)
            terms = w, wq, b.fmul(w, x), b.fmul(wq, q), b.fmul(wq, x)
            for total, term in zip(sums, terms, strict=True):
                b.store(b.fadd(b.load(total), term), total)
        q, x, qq, qx = (b.fdiv(b.load(total), b.load(sums[0])) for total in sums[1:])
        variance = b.fsub(qq, b.fmul(q, q))
        slope = b.fdiv(b.fsub(qx, b.fmul(q, x)), variance)
        start = b.fadd(minimum, b.fsub(x, b.fmul(slope, q)))
        sound = b.fcmp_ordered(">", variance, _floats(LEAST_VARIANCE * self.top**2))
        return b.select(sound, slope, scale), b.select(sound, start, minimum)


def _round(b: Any, group: _Group, bits: int, importance: Any, target: Any) -> None:
    def store(value: Any, at: int) -> None:
        b.store(value, b.bitcast(b.gep(target, [I64(at)]), value.type.as_pointer()), align=2)

    line = [cgutils.alloca_once_value(b, x) for x in group.span()]
    with cgutils.for_range(b, b.select(cgutils.is_null(b, importance), I64(0), I64(REFITS))):
        scale, minimum = map(b.load, line)
        for value, kept in zip(group.refitted(scale, minimum, importance), line, strict=True):
            b.store(value, kept)
    fields = [_to_fp16(b, b.load(x)) for x in line]
    for i, field in enumerate(fields):
        store(field, field_at(group.half, i))

    inverse, minimum = b.fdiv(_floats(1), from_fp16(b, fields[0])), from_fp16(b, fields[1])
    codes = cgutils.alloca_once(b, INTS, CODE_WORDS)
    with cgutils.for_range(b, I64(CODE_WORDS)) as loop:
        word = INTS(None)
        for byte in range(4):
            x = group.weights(b.add(b.mul(loop.index, I64(4)), I64(byte)))
            word = b.or_(word, b.shl(group.codes(x, inverse, minimum), ints(8 * byte)))
        b.store(word, b.gep(codes, [loop.index]))
    words = _squeezed(b, bits, [b.load(b.gep(codes, [I64(i)])) for i in range(CODE_WORDS)])
    for i, word in enumerate(words):
        store(word, word_at(ROUNDED[bits], group.half, i))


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


@instruction(types.void(*[types.int64] * 6))
def _round_group(
    b: Any, kind: Any, bits: Any, source: Any, count: Any, importance: Any, target: Any
) -> None:
    importance = b.inttoptr(importance, F32.as_pointer())
    source, target = (b.inttoptr(address, I8.as_pointer()) for address in (source, target))
    for known in product(range(len(SIZES)), BITS):
        matches = (b.icmp_signed("==", x, I64(y)) for x, y in zip((kind, bits), known, strict=True))
        with b.if_then(b.and_(*matches)):
            step = GROUP * PANEL * SIZES[known[0]]
            for line in range(4 * step, 5 * step, 64):
                prefetch(b, b.gep(source, [I64(line)]))
            for half in range(2):
                _round(b, _Group(b, *known, source, count, half), known[1], importance, target)


@kernel
def round_panel(op: Any, panel: int, scratch: int) -> None:
    kind, target = FP32 if op.format else op.weight.kind, op.out.at + 4 * panel * op.out.stride
    weights = op.weight.at + panel * op.weight.stride * SIZES[kind]
    for start in range(0, op.inputs, GROUP):
        if op.format:
            dequantize_group(op.format, weights, start // GROUP, scratch)
        source = scratch if op.format else weights + start * PANEL * SIZES[kind]
        count, source_kind = min(op.inputs - start, GROUP), kind
        if op.stretch.at:
            _stretch(kind, source, count, op.stretch.at + 4 * start, scratch)
            source, source_kind = scratch, FP32
        importance = op.importance.at and op.importance.at + 4 * start
        _round_group(source_kind, op.bits, source, count, importance, target)
        target += 4 * op.out.width


@kernel
def _stretch(kind: int, source: int, count: int, factors: int, target: int) -> None:
    """Multiplies each input's weights by its factor, into fp32, as a product with one input."""
    for i in range(count):
        weights, out = source + i * PANEL * SIZES[kind], target + 4 * i * PANEL
        tiles(kind, int64(1), weights, int64(1), factors + 4 * i, int64(0), out, int64(0))
