"""Whether a checkpoint goes to a GPU, and in which dtype. That is settled before a weight moves."""

import logging
from collections.abc import Mapping
from typing import Any

import torch

from selfspec.description import Linear
from selfspec.kernels.backend import Backend
from selfspec.kernels.quantized import GGUF_FORMATS, ROUNDED
from selfspec.loading import devices
from selfspec.loading.module_weights import text_parameters
from selfspec.loading.stored_weights import Place
from selfspec.precision import Rounding

SPARE = 1 << 30  # The least that a GPU must have left, for buffers and caches.
log = logging.getLogger(__name__)


def choose_backend(
    module: Any, stored: Mapping[str, Place], roundings: Mapping[Linear, Rounding],
    device: torch.device, may_pass_over: bool, threads: int | None,
) -> Backend:  # fmt: skip
    """The one on `device`, or the CPU's if it `may_pass_over` a GPU that is too small."""
    dtype = module.dtype
    if dtype == torch.bfloat16 and devices.is_old(device):
        log.warning("The GPU has no bf16, so there the weights take fp32, and twice the memory.")
        dtype = torch.float32  # Such a model's activations may be too large for fp16.
    backend = devices.backend_for(device, dtype=dtype, threads=threads)
    if device.type == "cpu" or not may_pass_over:
        return backend

    formats = {
        x.weight: ROUNDED[how.bits] for linear, how in roundings.items() for x in linear.slices
    }
    if backend.own_kernels:
        formats |= {
            name: GGUF_FORMATS[x.dtype] for name, x in stored.items() if x.dtype in GGUF_FORMATS
        }
    needed, free = float(SPARE), backend.free_bytes()
    for name, x in text_parameters(module).items():
        format = formats.get(name)
        needed += x.numel() * (format.size / format.weights if format else dtype.itemsize)
    if needed <= free:
        return backend
    cause = f"the model needs {needed / 1e9:.1f} GB on the GPU, which has {free / 1e9:.1f} GB free"
    return devices.backend_for(devices.cpu_because(cause), dtype=dtype, threads=threads)
