"""The instructions that the host has, and the width of its vectors."""

import os

from llvmlite import binding
from numba import config
from numba.core.codegen import get_host_cpu_features, initialize_llvm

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


def _avoid_oryon() -> None:
    """LLVM's model of Snapdragon X is incomplete, and aborts the process on a simple loop.

    Numba fixes its target at the first `njit`. It would forget a change to `config` alone.
    """
    if config.CPU_NAME is None and binding.get_host_cpu_name() == "oryon-1":
        os.environ["NUMBA_CPU_NAME"] = "generic"
        if config.CPU_FEATURES is None:
            os.environ["NUMBA_CPU_FEATURES"] = "+dotprod"
        config.reload_config()


_avoid_oryon()
CPU = config.CPU_NAME or binding.get_host_cpu_name()
FEATURES = target_features(
    binding.get_process_triple(),
    CPU,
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
VECTOR_REGISTER = "w" if "+neon" in FEATURES else "v"  # As inline assembly asks for one.
READS_FP16 = bool({"+f16c", "+neon"} & FEATURES)
# Before Zen 5, AMD's own prefetcher beats ours in a light loop. Instructions tell the cores apart.
EARLY_ZEN = "+clzero" in FEATURES and "+avx512vp2intersect" not in FEATURES
