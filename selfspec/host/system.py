"""What this machine has, found out without importing torch."""

import ctypes
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

# The device files of NVIDIA's driver, of Jetson's, of AMD's and of Windows' under WSL.
GPU_FILES = "/dev/nvidiactl", "/dev/nvhost-gpu", "/dev/kfd", "/dev/dxg"
TRITON = "SELFSPEC_TRITON"
OWN_KERNELS = f"the CPU, or an NVIDIA GPU with {TRITON}=1"
CGROUP, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# In cgroups v2 and v1: the files that hold the quota and its period.
CPU_FILES = ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
# In cgroups v2 and v1: the limit's file, and the statistic of what all processes hold.
MEMORY_FILES = ("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss")


def may_have_gpu() -> bool:
    """One that device `auto` would take, which a Mac's is not. If so, only torch can tell."""
    if sys.platform == "win32":
        return bool(shutil.which("nvidia-smi"))
    return any(map(os.path.exists, GPU_FILES))


def is_on(variable: str) -> bool:
    return os.environ.get(variable, "0") not in ("", "0")


def wants_triton() -> bool:
    return is_on(TRITON)


def default_threads() -> int:
    """One for each physical core that we may use, unless OMP_NUM_THREADS says otherwise."""
    torch = sys.modules.get("torch")  # Through it, the program may have set its own number.
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(asked):
        return int(torch.get_num_threads() if torch else asked)
    return min([int(torch.get_num_threads()) if torch else _cores(), *_cpu_limits()])


def _cores() -> int:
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


def _cpu_limits() -> Iterator[int]:
    """In whole CPUs. Threads that pass a quota are stopped, and the others then wait for them."""
    if sys.platform == "linux":
        yield len(os.sched_getaffinity(0))
    for folder in _cgroups("cpu"):
        for names in CPU_FILES:
            with suppress(OSError, ValueError):  # There is no such file, or it says "max".
                quota, period = " ".join((folder / name).read_text() for name in names).split()
                if int(quota) > 0:
                    yield max(int(quota) // int(period), 1)


def free_memory() -> int:
    """In bytes. In a container it is what is left under the container's limit."""
    import psutil

    free = int(psutil.virtual_memory().available)
    for folder in _cgroups("memory"):
        for limit, held in MEMORY_FILES:
            with suppress(OSError, ValueError, KeyError):  # As above.
                most = int((folder / limit).read_text())
                free = min(free, most - psutil.Process().memory_info().rss)
                lines = (folder / "memory.stat").read_text().splitlines()
                free = min(free, most - int(dict(map(str.split, lines))[held]))
    return free


def _cgroups(controller: str) -> list[Path]:
    """The folders whose limits bind this process: its own group's, and those above it."""
    folders = [CGROUP, CGROUP / controller]
    with suppress(OSError):
        for line in OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)  # In v2, `controllers` is empty.
            if not controllers or controller in controllers.split(","):
                own = PurePosixPath(path.lstrip("/"))
                folders += [CGROUP / controllers / group for group in (own, *own.parents)]
    return list(dict.fromkeys(folders))
