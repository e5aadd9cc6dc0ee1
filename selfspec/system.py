"""What this machine has, found out without importing torch."""

import ctypes
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

# The device files of NVIDIA's driver, of Jetson's, of AMD's and of Windows' under WSL.
GPU_FILES = "/dev/nvidiactl", "/dev/nvhost-gpu", "/dev/kfd", "/dev/dxg"
CGROUP = Path("/sys/fs/cgroup")
# In cgroups v2 and v1: the folder, the limit's file, and the statistic of what all processes hold.
CONTROLLERS = ("", "memory.max", "anon"), ("memory", "memory.limit_in_bytes", "total_rss")


def may_have_gpu() -> bool:
    """One that device `auto` would take, which a Mac's is not. If so, only torch can tell."""
    if sys.platform == "win32":
        return bool(shutil.which("nvidia-smi"))
    return any(map(os.path.exists, GPU_FILES))


def default_threads() -> int:
    """As many as torch would take: one for each physical core that we may use."""
    if torch := sys.modules.get("torch"):  # The program may have set its own number.
        return int(torch.get_num_threads())
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(asked):
        return int(asked)
    if sys.platform == "darwin" and (cores := _performance_cores()):
        return cores
    import psutil

    return psutil.cpu_count(logical=False) or os.cpu_count() or 1


def _performance_cores() -> int:
    """A Mac's, or 0 if it does not say. torch leaves out the efficiency cores too."""
    count, size = ctypes.pointer(ctypes.c_int32()), ctypes.pointer(ctypes.c_size_t(4))
    name = b"hw.perflevel0.physicalcpu"
    ctypes.CDLL(None).sysctlbyname(name, count, size, None, ctypes.c_size_t(0))
    return count.contents.value


def free_memory() -> int:
    """In bytes. In a container it is what is left under the container's limit."""
    import psutil

    free = int(psutil.virtual_memory().available)
    for folder, limit, held in CONTROLLERS:
        with suppress(OSError, ValueError, KeyError):  # There is no such file, or it says "max".
            most = int((CGROUP / folder / limit).read_text())
            free = min(free, most - psutil.Process().memory_info().rss)
            lines = (CGROUP / folder / "memory.stat").read_text().splitlines()
            free = min(free, most - int(dict(map(str.split, lines))[held]))
    return free
