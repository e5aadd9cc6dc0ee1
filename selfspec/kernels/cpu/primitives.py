"""How kernels are compiled, and the few instructions that Numba has no words for."""

import hashlib
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from numba import njit, types

from selfspec.kernels.cpu.disk_cache import keep_on_disk
from selfspec.kernels.cpu.llvm import F32, I32, I64, Decorator, call, instruction, multiply_add
from selfspec.kernels.cpu.machine import PANEL

# Kernels own no memory, so they need no reference counts; nor does Python ever call them.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cpython_wrapper": True}
kernel: Decorator = njit(**_OPTIONS, no_cfunc_wrapper=True)
# Sums may be reordered to vectorise. The order then depends on the length alone.
reduction: Decorator = njit(**_OPTIONS, no_cfunc_wrapper=True, fastmath={"reassoc", "nsz"})

_SOURCE = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
_VERSION = f"_{PANEL}_{hashlib.sha256(_SOURCE).hexdigest()[:12]}"


def entry_point(function: Callable[..., Any], **options: Any) -> Any:
    """Compiled code that Python calls. It is kept on disk."""
    # Numba's cache watches one file only, but is named after the function.
    function.__qualname__ += _VERSION
    keep_on_disk(compiled := njit(**options, nogil=True)(function))
    return compiled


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


def _exp(builder: Any, x: Any) -> Any:
    """exp(x) = 2^n * exp(r) with |r| <= ln(2) / 2, branch-free so that loops vectorise."""
    fma = partial(multiply_add, builder)
    for order, limit in ("<", F32(-87.0)), (">", F32(88.0)):
        x = builder.select(builder.fcmp_ordered(order, x, limit), limit, x)
    n = call(builder, "llvm.rint.f32", F32, builder.fmul(x, F32(1.4426950408889634)))
    r = fma(n, F32(2.12194440e-4), fma(n, F32(-0.693359375), x))  # ln(2), in two parts.
    series = F32(1 / 5040)
    for factorial in 720, 120, 24, 6, 2, 1, 1:
        series = fma(series, r, F32(1 / factorial))
    power = builder.shl(builder.add(builder.fptosi(n, I32), I32(127)), I32(23))
    return builder.fmul(series, builder.bitcast(power, F32))


exp = instruction(types.float32(types.float32))(_exp)


@kernel
def row_of(view: Any, row: int, column: int) -> Any:
    """A pointer into a 2-D fp32 tensor."""
    return floats(view.at + 4 * (row * view.stride + column))
