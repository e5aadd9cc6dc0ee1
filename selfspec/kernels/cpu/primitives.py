"""How kernels are declared, and the few instructions that Numba has no words for."""

import sys
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from selfspec.kernels.cpu.llvm import (
    F32,
    I8,
    I32,
    I64,
    Decorator,
    call,
    exponential,
    instruction,
    prefetch,
)
from selfspec.kernels.cpu.machine import LANES

OPTIONS = {"error_model": "numpy", "_nrt": False}  # Kernels own no memory, so count no references.
_INTERNAL = OPTIONS | {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
kernel: Decorator = njit(**_INTERNAL)
# Sums may be reordered to vectorise. The order then depends on the length alone.
reduction: Decorator = njit(**_INTERNAL, fastmath={"reassoc", "nsz"})


@intrinsic
def invoke(_: Any, *arguments: Any) -> Any:
    """Calls the routine at the first argument with the others, whose types nothing checks."""

    def lower(context: Any, builder: Any, _: Any, packed: Any) -> Any:
        address, *values = cgutils.unpack_tuple(builder, packed[0])
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.inttoptr(address, kind.as_pointer()), values)
        return context.get_dummy_value()

    return types.void(types.StarArgTuple.from_types(arguments)), lower


@instruction(types.CPointer(types.float32)(types.int64))
def floats(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, F32.as_pointer())


@instruction(types.CPointer(types.int64)(types.int64))
def integers(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, I64.as_pointer())


@instruction(types.int64(types.int64, types.int64))
def fetch_add(builder: Any, address: Any, amount: Any) -> Any:
    return builder.atomic_rmw("add", builder.inttoptr(address, I64.as_pointer()), amount, "acq_rel")


@instruction(types.int64(types.int64))
def acquire(builder: Any, address: Any) -> Any:
    return builder.load_atomic(builder.inttoptr(address, I64.as_pointer()), "acquire", 8)


@instruction(types.int32())
def yield_thread(builder: Any) -> Any:
    return call(builder, "SwitchToThread" if sys.platform == "win32" else "sched_yield", I32)


@instruction(types.float32(types.float32, types.float32))
def larger(builder: Any, a: Any, b: Any) -> Any:
    return call(builder, "llvm.maxnum.f32", F32, a, b, fastmath=("nnan", "nsz"))


exp = instruction(types.float32(types.float32))(exponential)


@instruction(types.void(types.int64))
def fetch_line(builder: Any, address: Any) -> None:
    prefetch(builder, builder.inttoptr(address, I8.as_pointer()))


@kernel
def fetch(address: int, size: int) -> None:
    """Has the memory send these bytes, and does not wait for them. Any address will do."""
    for offset in range(0, size, 64):
        fetch_line(address + offset)


@instruction(types.void(*[types.CPointer(types.float32)] * 2, types.int64, types.int64))
def put(b: Any, y: Any, out: Any, width: Any, add: Any) -> None:
    """Copies or adds `y` to `out`. Numba's own loop would take a panel's few floats one by one."""
    whole = b.and_(width, I64(-LANES))
    for start, stop, lanes in (I64(0), whole, LANES), (whole, width, 1):
        with cgutils.for_range_slice(b, start, stop, I64(lanes)) as (index, _):
            pointer = ir.VectorType(F32, lanes).as_pointer()
            source, target = (b.bitcast(b.gep(x, [index]), pointer) for x in (y, out))
            with b.if_else(cgutils.is_not_null(b, add)) as (adding, copying):
                with adding:
                    b.store(
                        b.fadd(b.load(target, align=4), b.load(source, align=4)), target, align=4
                    )
                with copying:
                    b.store(b.load(source, align=4), target, align=4)


@kernel
def address_of(view: Any, index: int) -> int:
    """Of an item of the first axis, such as a panel."""
    return int(view.at + index * view.stride * view.size)


@kernel
def row_of(view: Any, row: int, column: int) -> Any:
    """A pointer into a 2-D fp32 tensor."""
    return floats(view.at + 4 * (row * view.stride + column))
