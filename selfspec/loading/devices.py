"""From a device's name to a backend."""

import logging
from importlib.util import find_spec

import torch

from selfspec.errors import SelfspecError, first_line
from selfspec.host.system import TRITON, wants_triton
from selfspec.kernels.backend import Backend
from selfspec.kernels.cpu.backend import CpuBackend
from selfspec.kernels.torch.backend import TorchBackend

AMPERE = 8, 0  # The first of NVIDIA's GPUs with bf16, and with the instructions of our kernels.
log = logging.getLogger(__name__)


def choose_device(name: str) -> torch.device:
    """`auto` takes a GPU that torch can run on, or else the CPU. MPS must be asked for."""
    available = {
        "cuda": torch.cuda.is_available(),
        "cpu": True,
        "mps": torch.backends.mps.is_available(),
    }
    usable = [kind for kind, present in available.items() if present]
    kind, _, index = (usable[0] if name == "auto" else name).partition(":")
    count = torch.cuda.device_count() if kind == "cuda" else 1
    if kind not in usable or (index and not (index.isdecimal() and int(index) < count)):
        raise SelfspecError(f"device {name!r} is not available; choose from {', '.join(usable)}")
    if kind != "cuda":
        return torch.device(kind)
    try:
        # With its number, since another thread may have another current device.
        device = torch.device(kind, int(index) if index else torch.cuda.current_device())
        _try_a_kernel(device)
    except RuntimeError as error:
        cause = f"this build of torch cannot run on the GPU ({first_line(error)})"
        if name != "auto":
            raise SelfspecError(cause) from error
        return cpu_because(cause)
    return device


def _try_a_kernel(device: torch.device) -> None:
    """torch calls a GPU available even if it has no code for one so old, or no room on it."""
    torch.ones(1, device=device).item()


def cpu_because(cause: str) -> torch.device:
    log.warning("Running on the CPU, because %s. Device cpu starts sooner.", cause)
    return torch.device("cpu")


def is_old(device: torch.device) -> bool:
    nvidia = device.type == "cuda" and not torch.version.hip
    return nvidia and torch.cuda.get_device_capability(device) < AMPERE


def backend_for(device: torch.device, dtype: torch.dtype, threads: int | None = None) -> Backend:
    """Numba on a CPU. Elsewhere torch or Triton, with products in the checkpoint's `dtype`."""
    if device.type == "cpu":
        return CpuBackend(threads)
    if dtype == torch.bfloat16 and is_old(device):
        log.warning("%s has no bf16, so a model that is on it in that dtype will be slow.", device)
    if device.type != "cuda" or not wants_triton():
        return TorchBackend(device, dtype)
    if torch.version.hip or is_old(device):
        raise SelfspecError(f"{TRITON} needs an NVIDIA GPU of compute capability 8.0 or later")
    if not find_spec("triton"):
        raise SelfspecError(f"{TRITON} needs Triton, which comes with torch's CUDA build on Linux")
    from selfspec.kernels.gpu.backend import TritonBackend

    return TritonBackend(device, dtype)
