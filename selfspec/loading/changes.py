"""Tells whether a program has changed a model that it holds in memory."""

from typing import Any

import torch
from torch import Tensor, nn

from selfspec.adapters import describe


def snapshot(module: Any) -> object:
    """Equal to an earlier one if the model is as it was. It takes one reading of the weights."""
    tensors = [x for x in (*module.parameters(), *module.buffers()) if not x.is_meta]
    values = [(x.data_ptr(), _checksum(x.detach())) for x in tensors]
    return describe(module), structure(module), hooks(module), values


def structure(module: Any) -> tuple[str, list[str]]:
    """Its configuration, and the classes of its parts."""
    return module.config.to_json_string(), [type(x).__qualname__ for x in module.modules()]


def hooks(module: nn.Module) -> list[int]:
    """The ids of the forward hooks on a model."""
    return [key for x in module.modules() for key in (*x._forward_pre_hooks, *x._forward_hooks)]


def _checksum(x: Tensor) -> int:
    """Nothing else shows an edit through `.data`. A matrix's rows are summed as 64-bit words."""
    raw = torch.atleast_1d(x).contiguous().view(torch.uint8)
    if raw.ndim > 1 and not raw.shape[-1] % 8 and not raw.storage_offset() % 8:
        raw = raw.view(torch.int64).sum(-1)
    return hash(raw.cpu().numpy().tobytes())
