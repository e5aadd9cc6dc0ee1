"""The experts' products. Each expert multiplies its own picks, which lie together."""

import torch
import torch.nn.functional as F
from torch import Tensor

from selfspec.kernels import ops

MOST_GATHERED = 64 << 20  # The bytes of weights that a product may copy, to spare a wait.


def ends(groups: Tensor) -> Tensor:
    """All that we keep in `groups`: where each expert's picks end, in int32."""
    return groups.view(torch.int32).flatten()[: len(groups)]


def grouped_product(x: Tensor, op: ops.MatMul) -> Tensor:
    """It waits for the device only if there are many picks, and torch has no kernel for them."""
    assert op.groups is not None
    experts, stops = op.weight.unflatten(0, (len(op.groups), -1)), ends(op.groups)
    if _never_waits(x) and _aligned(x) and _aligned(op.weight):
        y = F.grouped_mm(x, experts.mT, offs=stops)
    elif len(x) * experts[0].nbytes <= MOST_GATHERED:
        picks = torch.arange(len(x), dtype=stops.dtype, device=x.device)
        y = (x[:, None] @ experts[torch.searchsorted(stops, picks, right=True)].mT)[:, 0]
    else:
        parts = zip(x.tensor_split(stops[:-1].tolist()), experts, strict=True)
        y = torch.cat([F.linear(picks, expert) for picks, expert in parts if len(picks)])
    return y[:, : op.out.shape[1]]


def _never_waits(x: Tensor) -> bool:
    """Whether `grouped_mm` does not. On most GPUs it is a loop that reads the ends on the host."""
    if x.is_cuda and x.dtype == torch.bfloat16:
        return torch.cuda.get_device_capability(x.device)[0] in (9, 10)
    return x.is_cpu


def _aligned(x: Tensor) -> bool:
    return x.data_ptr() % 16 == 0 and x.stride(0) * x.itemsize % 16 == 0
