"""Tells whether a program has changed a model that it holds in memory."""

from typing import Any

import torch
from torch import Tensor, nn

from selfspec.adapters import describe

SUMS = 2039  # A prime, so that rows or columns which change places fall into other sums.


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
    """Nothing else shows an edit through `.data`. Its 64-bit words are dealt into `SUMS` sums."""
    raw = x.contiguous().as_strided([x.numel()], [1]).view(torch.uint8)
    dealt = len(raw) - len(raw) % (8 * SUMS)
    if dealt and not raw.storage_offset() % 8:
        sums = raw[:dealt].view(torch.int64).view(-1, SUMS).sum(0)
        raw = torch.cat([sums.view(torch.uint8), raw[dealt:]])
    return hash(raw.cpu().numpy().tobytes())
