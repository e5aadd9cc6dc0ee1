"""From a device's name to a backend."""

import logging

import torch

from selfspec.errors import SelfspecError
from selfspec.kernels.backend import Backend
from selfspec.kernels.cpu.backend import CpuBackend
from selfspec.kernels.torch.backend import TorchBackend


def choose_device(name: str) -> torch.device:
    """`auto` takes the first that is present, so MPS runs only when it is asked for."""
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
    return torch.device(kind, int(index)) if index and kind == "cuda" else torch.device(kind)


def backend_for(device: torch.device, dtype: torch.dtype, threads: int | None = None) -> Backend:
    """Numba on a CPU; elsewhere torch, with products in the checkpoint's `dtype`."""
    if device.type == "cpu":
        return CpuBackend(threads)
    logging.getLogger(__name__).warning("On %s, selfspec's speed has not been measured.", device)
    return TorchBackend(device, dtype)
