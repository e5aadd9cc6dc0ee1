"""For writing inner loops in LLVM's own language."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from selfspec.kernels.cpu.machine import LANES

I8, I32, I64, F32 = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.FloatType()
Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def instruction(signature: Any) -> Decorator:
    """Makes `emit(builder, *values)`, which writes LLVM IR, callable from kernels."""

    def wrap(emit: Callable[..., Any]) -> Any:
        def lower(context: Any, builder: Any, _: Any, packed: Any) -> Any:
            values = [
                context.cast(builder, value, given, wanted)
                for value, given, wanted in zip(
                    cgutils.unpack_tuple(builder, packed[0]), _.args[0], signature.args, strict=True
                )
            ]
            return emit(builder, *values) or context.get_dummy_value()

        def typer(_: Any, *args: Any) -> Any:
            return signature.return_type(types.StarArgTuple.from_types(args)), lower

        return intrinsic(typer)

    return wrap


def call(builder: Any, name: str, result: Any, *args: Any, **options: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args, **options)


def multiply_add(builder: Any, x: Any, y: Any, total: Any) -> Any:
    """x * y + total, for fp32 or vectors of it."""
    lanes = f"v{x.type.count}" if isinstance(x.type, ir.VectorType) else ""
    return call(builder, f"llvm.fmuladd.{lanes}f32", x.type, x, y, total)


def prefetch(builder: Any, pointer: Any) -> None:
    """For reading, into L2."""
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(2), I32(1))


def align_stack(builder: Any) -> None:
    """Vectors that spill are otherwise misaligned, which at times triples a loop's cost."""
    slot = cgutils.alloca_once(builder, I8)
    slot.align = 4 * LANES
    builder.asm(ir.FunctionType(ir.VoidType(), [slot.type]), "", "r", [slot], True)  # Keeps it.


def spread(builder: Any, value: Any, lanes: int) -> Any:
    """A vector with `value` in every lane."""
    empty = ir.VectorType(value.type, lanes)(None)
    first = builder.insert_element(empty, value, I32(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(I32, lanes)(None))
