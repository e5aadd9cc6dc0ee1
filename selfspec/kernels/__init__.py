"""The arithmetic. Blocks describe work as a list of `ops`; a backend runs such lists."""

import torch

from selfspec.kernels.backend import Backend
from selfspec.kernels.reference import TorchBackend


def backend_for(device: torch.device, dtype: torch.dtype, threads: int | None = None) -> Backend:
    """Numba on a CPU; elsewhere torch, with products in the checkpoint's `dtype`."""
    if device.type != "cpu":
        return TorchBackend(device, dtype)
    from selfspec.kernels.cpu.backend import CpuBackend

    return CpuBackend(threads)
