"""How a panel holds blocks of integers, and the instructions that read one.

A panel's block has the same bits as its outputs' blocks, with a lane of a vector for each output.
First come the fields, each for PANEL outputs. The words follow: those of any smaller scales, and
then those of each group. Of each of these, the first LANES outputs have theirs, and then the rest.

Of a group's 4-bit codes, a byte has numbers i and 16 + i. Any higher bits come before them.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from selfspec.kernels.cpu.llvm import FLOATS, I8, I16, I64, INTS, load
from selfspec.kernels.cpu.machine import LANES, PANEL, READS_FP16
from selfspec.kernels.quantized import FORMATS, Format
from selfspec.kernels.rounded import GROUP

CODE_WORDS = GROUP // 4
HALVES = ir.VectorType(I16, LANES)
REBIAS = 2.0**112  # Between the exponents of fp16 and of fp32.


def field_at(half: int, field: int) -> int:
    """In bytes, within a block, like `word_at`."""
    return 2 * LANES * (2 * field + half)


def word_at(format: Format, half: int, word: int, group: int | None = None) -> int:
    """A word of a group's codes, or else of the smaller scales."""
    if group is None:
        return 4 * LANES * (format.fields + half * format.factor_words + word)
    return word_at(format, 2, (2 * group + half) * format.bits + word)


def take(b: Any, word: Any, first: int, count: int) -> Any:
    """`count` bits of each byte, from `first` on."""
    return b.and_(b.lshr(word, INTS(first)), INTS((2**count - 1) * 0x01010101))


def squeezed(b: Any, bits: int, codes: list[Any]) -> list[Any]:
    """From a code in each byte to a group's words."""
    if bits == 8:
        return codes
    more, words = bits - 4, [INTS(0)] * bits
    for i, word in enumerate(codes):
        words[more + i % 4] = b.or_(
            words[more + i % 4], b.shl(take(b, word, 0, 4), INTS(i // 4 * 4))
        )
        if more:
            at, shift = divmod(i * more, 8)
            words[at] = b.or_(words[at], b.shl(take(b, word, 4, more), INTS(shift)))
    return words


def from_fp16(b: Any, halves: Any) -> Any:
    """For any processor: not all have an instruction for it."""
    moved = b.and_(b.shl(b.sext(halves, INTS), INTS(13)), INTS(~0x70000000))
    return b.fmul(b.bitcast(moved, FLOATS), FLOATS(REBIAS))


class Block:
    """Reads the block at `address`. A `group` is a number within it, known only as the code runs.

    A *span* is the weights with one scale: a whole group, or in Q6_K half of one.
    """

    def __init__(self, b: Any, format: Format, address: Any) -> None:
        self.b, self.format, self.address = b, format, address
        if format.factor_words:  # Its groups' factors share their bytes, so are read together.
            read = self._signed_scales if format.centred else self._six_bit_factors
            self._factors = [cgutils.alloca_once(b, FLOATS, 16) for _ in range(2)]
            for half, table in enumerate(self._factors):
                for index, factor in enumerate(read(half)):
                    b.store(factor, b.gep(table, [I64(index)]))

    def codes(self, group: Any, half: int, i: int) -> Any:
        """Those for the four inputs from 4 * i on, unsigned, one to a byte."""
        b, more = self.b, self.format.bits - 4
        address = b.gep(self.address, [b.mul(group, I64(4 * PANEL * self.format.bits))])

        def word(index: int) -> Any:
            return load(b, address, word_at(self.format, half, index, 0), INTS)

        if more == 4:
            return word(i)
        low = take(b, word(more + i % 4), i // 4 * 4, 4)
        return _topped(b, low, word(i * more // 8), i * more % 8, more) if more else low

    def scale(self, group: Any, half: int, span: int) -> Any:
        if not self.format.factor_words:
            return self._field(half, 0)
        return self._factor(half, self.b.mul(group, I64(self.format.spans)), span)

    def minimum(self, group: Any, half: int, span: int) -> Any:
        if self.format.centred:
            middle = FLOATS(-(2.0 ** (self.format.bits - 1)))
            return self.b.fmul(self.scale(group, half, span), middle)
        return self._factor(half, group, 8) if self.format.factor_words else self._field(half, 1)

    def _six_bit_factors(self, half: int) -> Iterator[Any]:
        """Eight scales, then eight minimums. The last four lie in what the first four leave."""
        b, rest = self.b, self._factor_word(half, 2)
        for field, unit in enumerate((self._field(half, 0), b.fneg(self._field(half, 1)))):
            own = self._factor_word(half, field)
            late = _topped(b, take(b, rest, 4 * field, 4), own, 6, 2)
            for four, byte in product((take(b, own, 0, 6), late), range(4)):
                yield b.fmul(unit, _byte(b, four, byte))

    def _signed_scales(self, half: int) -> Iterator[Any]:
        """Q6_K's sixteen, each a byte."""
        b, unit = self.b, self._field(half, 0)
        for word, above in product(range(4), (24, 16, 8, 0)):
            factor = b.ashr(b.shl(self._factor_word(half, word), INTS(above)), INTS(24))
            yield b.fmul(unit, b.sitofp(factor, FLOATS))

    def _factor_word(self, half: int, word: int) -> Any:
        return load(self.b, self.address, word_at(self.format, half, word), INTS)

    def _factor(self, half: int, index: Any, further: int) -> Any:
        return self.b.load(self.b.gep(self._factors[half], [self.b.add(index, I64(further))]))

    def _field(self, half: int, field: int) -> Any:
        b, at = self.b, field_at(half, field)
        if READS_FP16:
            return b.fpext(load(b, self.address, at, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
        return from_fp16(b, load(b, self.address, at, HALVES))


def _topped(b: Any, low: Any, word: Any, first: int, count: int) -> Any:
    """Puts those bits of `word` above four `low` ones."""
    return b.or_(low, b.shl(take(b, word, first, count), INTS(4)))


def _byte(b: Any, word: Any, byte: int) -> Any:
    return b.sitofp(b.and_(b.lshr(word, INTS(8 * byte)), INTS(0xFF)), FLOATS)


def unpack_integers(number: int, b: Any, panel: Any, index: Any, _: Any, target: Any) -> None:
    """Writes the group at `index` as an fp32 panel."""
    format = FORMATS[number - 1]
    panel, target = b.inttoptr(panel, I8.as_pointer()), b.inttoptr(target, FLOATS.as_pointer())
    start = b.mul(b.udiv(index, I64(format.groups)), I64(format.size * PANEL))
    block, group = Block(b, format, b.gep(panel, [start])), b.urem(index, I64(format.groups))
    for half, word in product(range(2), range(CODE_WORDS)):
        span, codes = word * format.spans // CODE_WORDS, block.codes(group, half, word)
        scale, minimum = block.scale(group, half, span), block.minimum(group, half, span)
        for byte in range(4):
            value = b.fadd(b.fmul(scale, _byte(b, codes, byte)), minimum)
            b.store(value, b.gep(target, [I64(2 * (4 * word + byte) + half)]), align=4)
