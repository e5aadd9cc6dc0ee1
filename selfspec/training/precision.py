"""Where bf16 products are faster than fp32's. Elsewhere they are emulated, and crawl."""

import torch

from selfspec.kernels.cpu.machine import FEATURES


def product_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and "+avx512bf16" in FEATURES
    return torch.bfloat16 if native else torch.float32


def fast_products(device: torch.device) -> torch.autocast:
    """Casts are not cached: one made under `no_grad` would cut a weight off from its gradient."""
    enabled = product_dtype(device) == torch.bfloat16
    return torch.autocast(device.type, torch.bfloat16, enabled, cache_enabled=False)
