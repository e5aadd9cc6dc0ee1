"""Rounds a group of activations to int8, for a product with integer weights."""

from typing import Any

from llvmlite import ir
from numba import types

from selfspec.kernels.cpu.codes import CODE_WORDS
from selfspec.kernels.cpu.dots import q6_k_start
from selfspec.kernels.cpu.llvm import F32, I8, I32, I64, call, instruction, spread
from selfspec.kernels.rounded import GROUP, LARGEST_ACTIVATION, LEAST_MAGNITUDE

# Words for a group: its codes, its scale, its scaled sum and each half's `q6_k_start`.
QUANTIZED = CODE_WORDS + 4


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
    total = b.sitofp(call(b, f"llvm.vector.reduce.add.v{GROUP}i32", I32, codes), F32)
    results = [b.trunc(codes, ir.VectorType(I8, GROUP)), scale, b.fmul(scale, total)]
    results += (q6_k_start(b, codes, half) for half in range(2))
    for at, value in zip((0, *range(GROUP, 4 * QUANTIZED, 4)), results, strict=True):
        b.store(value, b.inttoptr(b.add(target, I64(at)), value.type.as_pointer()), align=4)
