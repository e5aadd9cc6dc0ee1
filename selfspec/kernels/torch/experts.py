"""The ops around the experts' products, with no wait for the host."""

import torch

from selfspec.kernels import ops
from selfspec.kernels.torch.call import Call, write
from selfspec.kernels.torch.grouped import ends
from selfspec.kernels.torch.reference import run


@run.register
def _pick(op: ops.Pick, call: Call) -> None:
    scores = op.x[: call.n]
    best, chosen = scores.topk(op.order.shape[1])
    shares = best.softmax(1) if op.normalise else scores.softmax(1).gather(1, chosen)
    write(op.times, shares, scale=op.scale[chosen])
    experts, picks = chosen.flatten().sort()
    write(op.order, picks.argsort().view_as(chosen))
    everyone = torch.arange(len(op.groups), device=call.device)
    torch.searchsorted(experts, everyone, right=True, out_int32=True, out=ends(op.groups))


@run.register
def _scatter(op: ops.Scatter, call: Call) -> None:
    op.out[op.order[: call.n]] = op.x[: call.n, None]


@run.register
def _combine(op: ops.Combine, call: Call) -> None:
    op.out[: call.n, None].baddbmm_(op.times[: call.n, None], op.x[op.order[: call.n]])
