"""Exact sums of products of bytes, with the best instruction that the processor has."""

from functools import reduce
from typing import Any

from llvmlite import ir

from selfspec.kernels.cpu.codes import CODE_WORDS
from selfspec.kernels.cpu.llvm import I8, I32, call
from selfspec.kernels.cpu.machine import FEATURES, LANES
from selfspec.kernels.cpu.tile import INTS
from selfspec.kernels.rounded import GROUP

I16 = ir.IntType(16)
BYTES, SHORTS = ir.VectorType(I8, 4 * LANES), ir.VectorType(I16, 2 * LANES)
Words = list[Any]  # A group's, as vectors: the weights' unsigned codes, or a row's signed ones.


def _vnni(b: Any, codes: Words, x: Words, start: Any) -> Any:
    """In two sums, since each instruction waits for the last one of its own sum."""
    sums = [start, INTS(None)]
    for i, pair in enumerate(zip(codes, x, strict=True)):
        sums[i % 2] = call(b, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", INTS, sums[i % 2], *pair)
    return b.add(*sums)


def _avx(b: Any, codes: Words, x: Words, start: Any) -> Any:
    """It adds in int16, so `group_sum` and `q6_k_start` keep its sums in range."""
    names = ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512")
    multiply, widen = names if LANES == 16 else ("avx2.pmadd.ub.sw", "avx2.pmadd.wd")
    total = b.bitcast(start, SHORTS)
    for pair in zip(codes, x, strict=True):
        products = call(b, f"llvm.x86.{multiply}", SHORTS, *(b.bitcast(v, BYTES) for v in pair))
        total = b.add(total, products)
    return call(b, f"llvm.x86.{widen}", INTS, total, SHORTS([1] * 2 * LANES))


def _neon(b: Any, codes: Words, x: Words, start: Any) -> Any:
    """This instruction takes both as signed, which codes of under 8 bits may be."""
    total = start
    for pair in zip(codes, x, strict=True):
        operands = (b.bitcast(v, BYTES) for v in pair)
        total = call(b, "llvm.aarch64.neon.sdot.v4i32.v16i8", INTS, total, *operands)
    return total


def _portable(b: Any, codes: Words, x: Words, start: Any) -> Any:
    def halves(v: Any, shift: Any, kind: Any) -> tuple[Any, Any]:
        by = kind([kind.element.width // 2] * kind.count)
        return shift(b.shl(b.bitcast(v, kind), by), by), shift(b.bitcast(v, kind), by)

    total = b.bitcast(start, SHORTS)  # It fits, as in `_avx`.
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


def has_vnni() -> bool:
    return dot is _vnni


def _short_sums() -> bool:
    """Whether `dot` keeps two sums in a word, each for two of its bytes."""
    return dot in (_avx, _portable)


def group_sum(b: Any, bits: int, codes: Words, x: Words) -> Any:
    """At 4 bits, a group's pairs of products fit in int16: 16 * 15 * 127. A bit more, half do."""
    most, zero = CODE_WORDS >> (bits - 4) if _short_sums() else CODE_WORDS, INTS(None)
    sums = [dot(b, codes[i : i + most], x[i : i + most], zero) for i in range(0, len(x), most)]
    return reduce(b.add, sums)


def q6_k_start(b: Any, codes: Any, half: int) -> Any:
    """Where `dot` starts on half a group of activations, to take 32 from each of Q6_K's codes.

    Sums in int16 then stay within 8 * 32 * 127.
    """
    parts, count = (2, GROUP // 4) if _short_sums() else (1, GROUP // 2)
    word = ir.VectorType(ir.IntType(32 // parts), parts)(None)
    for part in range(parts):
        own = [half * GROUP // 2 + i for i in range(GROUP // 2) if i // 2 % parts == part]
        chosen = b.shuffle_vector(codes, codes, ir.VectorType(I32, count)(own))
        total = b.mul(call(b, f"llvm.vector.reduce.add.v{count}i32", I32, chosen), I32(-32))
        word = b.insert_element(word, b.trunc(total, word.type.element), I32(part))
    return word
