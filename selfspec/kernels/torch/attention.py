"""Attention in torch, in forms that its fused kernels accept. A cache is [positions, width]."""
# mypy: disable-error-code="index, arg-type, attr-defined"

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

from selfspec.kernels import ops
from selfspec.kernels.torch.call import Call
from selfspec.kernels.torch.reference import run

# Not cuDNN's, which plans anew for every length of text.
KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@run.register
def _store(op: ops.Store, call: Call) -> None:
    for cache, x in (op.keys, op.k), (op.values, op.v):
        cache[call.rows.base :][call.new] = x[: call.n]


@run.register
def _attend(op: ops.Attend, call: Call) -> None:
    length = call.rows.base + call.end
    first = max(call.rows.base + 1 - op.window, 0) if op.window else 0
    keys, values = op.keys[first:length], op.values[first:length]
    q = op.q[: call.n].to(keys.dtype)
    mask: Tensor | None = None
    if not call.is_chain or op.sink > -math.inf or 0 < op.window < length:
        mask = _visible(call, first, op.window)
    elif 1 < call.n < length:
        mask = causal_lower_right(call.n, length)
    if op.sink > -math.inf:
        keys, values = F.pad(keys, (0, 0, 0, 1)), F.pad(values, (0, 0, 0, 1))
        mask = F.pad(torch.where(mask, 0, -math.inf).to(q.dtype), (0, 1), value=op.sink)

    def grouped(x: Tensor, members: int) -> Tensor:
        """[key heads, group, rows, width]. `enable_gqa` with a mask rules fused kernels out."""
        return x.unflatten(1, (op.heads, members, -1)).permute(1, 2, 0, 3)

    k, v = (grouped(x, 1).expand(-1, op.group, -1, -1) for x in (keys, values))
    with sdpa_kernel(KERNELS):
        y = F.scaled_dot_product_attention(
            grouped(q, op.group), k, v, mask, is_causal=mask is None and call.n > 1, scale=op.factor
        )
    grouped(op.out[: call.n], op.group).copy_(y)


def _visible(call: Call, first: int, window: int) -> Tensor:
    """Which keys, from position `first` on, each row attends to."""
    visible = F.pad(call.ancestry[call.new], (call.rows.base - first, 0), value=True)
    if window:
        committed = torch.arange(first, call.rows.base, device=call.device)
        visible &= call.positions[call.new, None] - torch.cat([committed, call.positions]) < window
    return visible


@run.register
def _keep_cache(op: ops.KeepCache, call: Call) -> None:
    call.close_gaps(op.keys)
    call.close_gaps(op.values)
