"""Attention in torch, in forms that its fused kernels accept. A cache is [positions, width]."""
# mypy: disable-error-code="index, arg-type, attr-defined"

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

from selfspec.kernels import ops
from selfspec.kernels.rounded import LARGEST_FP16
from selfspec.kernels.torch.call import Call
from selfspec.kernels.torch.reference import run

# Not cuDNN's, which plans anew for every length of text.
KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@run.register
def _store(op: ops.Store, call: Call) -> None:
    for cache, x in (op.keys, op.k), (op.values, op.v):
        y = x[: call.n]
        if cache.dtype == torch.float16:
            y = y.clamp(-LARGEST_FP16, LARGEST_FP16)
        cache[call.rows.base - call.dropped(op.slides) :][call.new] = y


@run.register
def _attend(op: ops.Attend, call: Call) -> None:
    length = call.rows.base + call.end
    first = max(call.rows.base + 1 - op.window, 0) if op.window else 0
    dropped, q = call.dropped(op.slides), op.q[: call.n]
    keys, values = (x[first - dropped : length - dropped] for x in (op.keys, op.values))
    if op.period and length > op.period:
        q = q * (1 + op.growth * (call.positions[call.new, None] // op.period).log1p())
    q = q.to(keys.dtype)
    mask: Tensor | None = None
    if not call.is_chain or op.sink > -math.inf or 0 < op.window < length - first:
        mask = call.visible(first, op.window)
    elif 1 < call.n < length:
        mask = causal_lower_right(call.n, length - first)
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


@run.register
def _keep_cache(op: ops.KeepCache, call: Call) -> None:
    for cache in op.keys, op.values:
        call.close_gaps(cache, call.dropped(op.slides))
