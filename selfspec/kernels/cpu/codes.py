"""How a panel holds blocks of integers, and the instructions that read a group from one.

A panel's block is its outputs' blocks, transposed. First come the fields, each for PANEL outputs.
Then come the words of the first LANES outputs, a vector for each word, and those of the others.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types

from selfspec.kernels.cpu.llvm import I8, I32, I64, instruction, spread
from selfspec.kernels.cpu.machine import LANES, PANEL, READS_FP16
from selfspec.kernels.cpu.tile import FLOATS, INTS
from selfspec.kernels.quantized import FORMATS, Format
from selfspec.kernels.rounded import GROUP

CODE_WORDS = GROUP // 4
EACH_BYTE = 0x01010101
HALVES = ir.VectorType(ir.IntType(16), LANES)
REBIAS = 2.0**112  # Between the exponents of fp16 and of fp32.


def ints(value: int) -> Any:
    return INTS([value] * LANES)


def field_at(half: int, field: int) -> int:
    """In bytes, within a block, like `word_at`."""
    return 2 * LANES * (2 * field + half)


def word_at(format: Format, half: int, word: int) -> int:
    return 4 * LANES * (format.fields + half * format.words + word)


def load(b: Any, address: Any, at: int, kind: Any) -> Any:
    return b.load(b.bitcast(b.gep(address, [I64(at)]), kind.as_pointer()), align=2)


def from_fp16(b: Any, halves: Any) -> Any:
    """For any processor: not all have an instruction for it."""
    moved = b.and_(b.shl(b.sext(halves, INTS), ints(13)), ints(~0x70000000))
    return b.fmul(b.bitcast(moved, FLOATS), FLOATS([REBIAS] * LANES))


def for_each_format(b: Any, number: Any) -> Iterator[Format]:
    """Yields each format, inside the branch that runs for that `number`."""
    for format in FORMATS:
        with b.if_then(b.icmp_signed("==", number, I64(format.number))):
            yield format


class Span(NamedTuple):
    """Weights with one scale and minimum, for LANES outputs: a whole group, or half of one."""

    codes: list[Any]  # Unsigned, one to a byte, in the order of the inputs.
    scale: Any
    minimum: Any


class Reader:
    """Reads the group at `index` of a panel, for one `half` of its outputs.

    It tells `reading` how many bytes each load takes.
    """

    def __init__(
        self, b: Any, format: Format, panel: Any, index: Any, half: int,
        reading: Callable[[int], None] = lambda size: None,
    ) -> None:  # fmt: skip
        self.b, self.format, self.half, self.reading = b, format, half, reading
        groups = I64(format.weights // GROUP)
        self.block = b.gep(panel, [b.mul(b.udiv(index, groups), I64(format.size * PANEL))])
        self.group = b.trunc(b.urem(index, groups), I32)

    def spans(self) -> list[Span]:
        if self.format.weights == GROUP:
            return [self._small()]
        return self._six_bits() if self.format.bits == 6 else [self._large()]

    def _small(self) -> Span:
        """A byte has the low four bits of codes i and 16 + i. Any higher bits come first."""
        bits, scale = self.format.bits, self._field(0)
        minimum = self._field(1) if self.format.fields == 2 else self._centring(scale)
        codes = [self._word(i) for i in range(self.format.words)]
        if bits < 8:
            words, more = codes, bits - 4
            codes = [self._bits(x, I32(shift), 4) for shift in (0, 4) for x in words[more:]]
            for i in range(CODE_WORDS) if more else ():
                codes[i] = self._topped(codes[i], words[i * more // 8], I32(i * more % 8), more)
        return Span(codes, scale, minimum)

    def _large(self) -> Span:
        """Q4_K and Q5_K. Two groups share their bytes, and all eight share those of fifth bits."""
        b, group = self.b, self.group
        pair, shift = self._index(1, 2, CODE_WORDS), self._index(0, 1, 4)
        first = self.format.words - 4 * CODE_WORDS
        codes = [self._bits(self._word(first + i, pair), shift, 4) for i in range(CODE_WORDS)]
        if self.format.bits == 5:
            codes = [self._topped(x, self._word(3 + i), group, 1) for i, x in enumerate(codes)]

        def factor(field: int) -> Any:
            """It has 6 bits. Those of the last four groups lie in what the first four leave."""
            own, byte = self._word(field), self._index(0, 2, 8)
            early = self._bits(own, I32(0), 6)
            late = self._topped(self._bits(self._word(2), I32(4 * field), 4), own, I32(6), 2)
            four = b.select(b.icmp_signed("<", group, I32(4)), early, late)
            small = b.and_(b.lshr(four, spread(b, byte, LANES)), ints(0xFF))
            return b.fmul(self._field(field), b.sitofp(small, FLOATS))

        return Span(codes, factor(0), b.fneg(factor(1)))

    def _six_bits(self) -> list[Span]:
        """Q6_K. Groups i and 2 + i share their low bytes, and four groups those of the top bits."""
        b = self.b
        low = b.add(self._index(2, 1, 2 * CODE_WORDS), self._index(0, 1, CODE_WORDS))
        codes = [
            self._topped(
                self._bits(self._word(i, low), self._index(1, 1, 4), 4),
                self._word(4 * CODE_WORDS + i, self._index(2, 1, CODE_WORDS)),
                self._index(0, 2, 2),
                2,
            )
            for i in range(CODE_WORDS)
        ]
        factors, spans = self._word(6 * CODE_WORDS, self._index(1, 2, 1)), []
        for part in range(2):  # Each has a signed byte.
            above = b.sub(I32(24 - 8 * part), self._index(0, 1, 16))
            factor = b.ashr(b.shl(factors, spread(b, above, LANES)), ints(24))
            scale = b.fmul(self._field(0), b.sitofp(factor, FLOATS))
            spans.append(Span(codes[4 * part : 4 * part + 4], scale, self._centring(scale)))
        return spans

    def _centring(self, scale: Any) -> Any:
        """The minimum at which the middle code is zero."""
        return self.b.fmul(scale, FLOATS([-(2.0 ** (self.format.bits - 1))] * LANES))

    def _index(self, first: int, count: int, times: int) -> Any:
        """`count` bits of the group's number in its block, from `first` on, multiplied."""
        b = self.b
        return b.mul(b.and_(b.lshr(self.group, I32(first)), I32(2**count - 1)), I32(times))

    def _bits(self, word: Any, first: Any, count: int) -> Any:
        """`count` bits of each byte, from `first` on."""
        b = self.b
        return b.and_(b.lshr(word, spread(b, first, LANES)), ints((2**count - 1) * EACH_BYTE))

    def _topped(self, low: Any, word: Any, first: Any, count: int) -> Any:
        """Puts those bits of `word` above four `low` ones."""
        return self.b.or_(low, self.b.shl(self._bits(word, first, count), ints(4)))

    def _word(self, word: int, further: Any = None) -> Any:
        self.reading(4 * LANES)
        block = self.block
        if further is not None:
            block = self.b.gep(block, [self.b.mul(further, I32(4 * LANES))])
        return load(self.b, block, word_at(self.format, self.half, word), INTS)

    def _field(self, field: int) -> Any:
        self.reading(2 * LANES)
        b, at = self.b, field_at(self.half, field)
        if READS_FP16:
            return b.fpext(load(b, self.block, at, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
        return from_fp16(b, load(b, self.block, at, HALVES))


@instruction(types.void(*[types.int64] * 4))
def dequantize_group(b: Any, number: Any, panel: Any, index: Any, target: Any) -> None:
    """Writes the group at `index` as an fp32 panel of GROUP inputs."""
    panel, target = b.inttoptr(panel, I8.as_pointer()), b.inttoptr(target, FLOATS.as_pointer())
    for format in for_each_format(b, number):
        for half in range(2):
            spans = Reader(b, format, panel, index, half).spans()
            for i, (span, word) in enumerate((x, word) for x in spans for word in x.codes):
                for byte in range(4):
                    code = b.sitofp(b.and_(b.lshr(word, ints(8 * byte)), ints(0xFF)), FLOATS)
                    value = b.fadd(b.fmul(span.scale, code), span.minimum)
                    b.store(value, b.gep(target, [I64(2 * (4 * i + byte) + half)]), align=4)
