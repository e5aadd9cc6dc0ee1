"""The host's vector width, and the few instructions that Numba has no words for."""

import hashlib
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from llvmlite import binding, ir
from numba import config, njit, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features, initialize_llvm
from numba.extending import intrinsic

from selfspec.kernels.cpu.disk_cache import keep_on_disk

_PROBE = """
declare i32 @llvm.vector.reduce.add.v16i32(<16 x i32>)
define i32 @probe(<16 x i8> %bytes) {
  %wide = sext <16 x i8> %bytes to <16 x i32>
  %squares = mul <16 x i32> %wide, %wide
  %sum = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %squares)
  ret i32 %sum
}"""


def target_features(triple: str, cpu: str, listed: str) -> set[str]:
    """On Arm, LLVM does not list what the processor's name implies, and on a Mac it lists nothing.

    An instruction that its target lacks would abort the process, so we see what it emits itself.
    """
    features = set(listed.split(","))
    if not triple.startswith(("aarch64", "arm64")):
        return features
    initialize_llvm()
    machine = binding.Target.from_triple(triple).create_target_machine(cpu, listed)
    has_dot = "sdot" in machine.emit_assembly(binding.parse_assembly(_PROBE))
    return features | {"+neon", "+dotprod" if has_dot else "-dotprod"}


FEATURES = target_features(
    binding.get_process_triple(),
    config.CPU_NAME or binding.get_host_cpu_name(),
    get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES,
)
_NAMED_NARROW = config.CPU_NAME and config.CPU_FEATURES is None and "512" not in config.CPU_NAME

# A tile is two vectors of outputs by TILE rows, and its sums must stay in registers.
if "+avx512f" in FEATURES and not _NAMED_NARROW:
    LANES, TILE = 16, 12
elif "+avx" in FEATURES:
    LANES, TILE = 8, 6
else:
    LANES, TILE = 4, 12 if "+neon" in FEATURES else 6
PANEL = 2 * LANES
READS_FP16 = bool({"+f16c", "+neon"} & FEATURES)
# Before Zen 5, AMD's own prefetcher beats ours in a light loop. Instructions tell the cores apart.
EARLY_ZEN = "+clzero" in FEATURES and "+avx512vp2intersect" not in FEATURES

I8, I32, I64, F32 = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.FloatType()

# Kernels own no memory, so they need no reference counts; nor does Python ever call them.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cpython_wrapper": True}
Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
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
