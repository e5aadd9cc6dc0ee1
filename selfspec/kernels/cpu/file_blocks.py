"""From a file's blocks, as llama.cpp defines them, to the panels that `codes` explains.

Each format scatters a group's codes in a way of its own. In a panel they all lie alike.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from selfspec.kernels.cpu.codes import CODE_WORDS, field_at, squeezed, take, word_at
from selfspec.kernels.cpu.llvm import I8, I16, I32, I64, INTS, load, store
from selfspec.kernels.cpu.machine import LANES, PANEL
from selfspec.kernels.quantized import FORMATS, GGUF_FORMATS, Format


def pack_blocks(number: int, b: Any, source: Any, blocks: Any, target: Any) -> None:
    """Writes a panel, from PANEL outputs that each have so many `blocks`."""
    format = FORMATS[number - 1]
    source, target = b.inttoptr(source, I8.as_pointer()), b.inttoptr(target, I8.as_pointer())
    stride = b.mul(blocks, I64(format.size))
    fields_at, words_at, factors_at = 0, 2 * format.fields, 0
    if format == GGUF_FORMATS["Q6_K"]:  # Its codes come first.
        fields_at, words_at, factors_at = 4 * format.words, 0, format.words - format.factor_words
    with cgutils.for_range(b, blocks) as loop:
        block = b.gep(target, [b.mul(loop.index, I64(format.size * PANEL))])
        for half in range(2):
            first = b.add(b.mul(loop.index, I64(format.size)), b.mul(stride, I64(half * LANES)))
            words = _transposed(b, b.gep(source, [first]), stride, words_at, format.words, I32)
            fields = _transposed(b, b.gep(source, [first]), stride, fields_at, format.fields, I16)
            for i in range(format.fields):
                store(b, fields(i), block, field_at(half, i))
            for i in range(format.factor_words):
                store(b, words(factors_at + i), block, word_at(format, half, i))
            for group in range(format.groups):
                codes = [_codes(b, format, words, group, i) for i in range(CODE_WORDS)]
                for i, word in enumerate(squeezed(b, format.bits, codes)):
                    store(b, word, block, word_at(format, half, i, group))


def _transposed(b: Any, source: Any, stride: Any, at: int, count: int, kind: Any) -> Any:
    """Reads `count` numbers from each of LANES outputs. The result gives a vector of any one."""
    vector = ir.VectorType(kind, LANES)
    vectors = cgutils.alloca_once(b, vector, count)
    with cgutils.for_range(b, I64(LANES)) as lane, cgutils.for_range(b, I64(count)) as loop:
        offset = b.add(b.mul(lane.index, stride), b.mul(loop.index, I64(kind.width // 8)))
        place = b.add(b.mul(loop.index, I64(LANES)), lane.index)
        value = load(b, b.gep(source, [offset]), at, kind)
        b.store(value, b.gep(b.bitcast(vectors, kind.as_pointer()), [place]))
    return cache(lambda index: b.load(b.gep(vectors, [I64(index)])))


def _codes(b: Any, format: Format, words: Callable[[int], Any], group: int, i: int) -> Any:
    """Those for a group's four inputs from 4 * i on, unsigned, one to a byte."""
    if format.bits == 8:
        return b.xor(words(i), INTS(0x80808080))
    if format.groups == 1:  # A byte has codes j and 16 + j. Bit j of a first word is j's fifth.
        low = take(b, words(format.bits - 4 + i % 4), i // 4 * 4, 4)
        four = b.and_(b.lshr(words(0), INTS(4 * i)), INTS(0xF))
        top = take(b, b.mul(four, INTS(0x204081)), 0, 1)  # The product has bit j in byte j.
    elif format.bits < 6:  # Two groups share their bytes, and all eight those of the fifth bits.
        low = take(b, words(format.words - 32 + group // 2 * 8 + i), group % 2 * 4, 4)
        top = take(b, words(3 + i), group, 1)
    else:  # In Q6_K's two halves, groups j and 2 + j share bytes, and all four the top bits'.
        half, own = divmod(group, 4)
        low = take(b, words(16 * half + own % 2 * 8 + i), own // 2 * 4, 4)
        top = take(b, words(32 + 8 * half + i), 2 * own, 2)
    return low if format.bits == 4 else b.or_(low, b.shl(top, INTS(4)))
