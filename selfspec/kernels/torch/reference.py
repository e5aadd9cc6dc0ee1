"""The ops in torch: the reference for the other kernels. Slots arrive here as tensors.

`attention`, `experts` and `recurrent` register the rest.
"""
# mypy: disable-error-code="index, list-item, arg-type, attr-defined, operator"

from collections.abc import Callable
from functools import partial, singledispatch

import torch
import torch.nn.functional as F
from torch import Tensor

from selfspec.description import Activation
from selfspec.kernels import ops
from selfspec.kernels.rounded import GROUP, LARGEST_ACTIVATION, LEAST_MAGNITUDE
from selfspec.kernels.torch.call import Call, write
from selfspec.kernels.torch.grouped import grouped_product

ACTIVATIONS: dict[int, Callable[[Tensor], Tensor]] = {
    Activation.NONE: lambda x: x,
    Activation.SILU: F.silu,
    Activation.SIGMOID: torch.sigmoid,
    Activation.RELU: F.relu,
    Activation.GELU: F.gelu,
    Activation.GELU_TANH: partial(F.gelu, approximate="tanh"),
}


@singledispatch
def run(op: object, call: Call) -> None:
    raise NotImplementedError(op)


@run.register
def _embed(op: ops.Embed, call: Call) -> None:
    ids = call.positions if op.by_position else call.tokens
    write(op.out, op.weight[ids[call.new]].float() * op.factor, op.by_position)


@run.register
def _write(op: ops.Write, call: Call) -> None:
    op.out[call.rows.base :][call.new] = op.x[: call.n]


@run.register
def _read(op: ops.Read, call: Call) -> None:
    if op.late:
        slots = call.parents[call.new] + call.rows.base
        write(op.out, op.x[slots].masked_fill_(slots[:, None] < 0, 0))
    else:
        write(op.out, op.x[call.rows.base :][call.new])


@run.register
def _keep_rows(op: ops.KeepRows, call: Call) -> None:
    call.close_gaps(op.x)


@run.register
def _norm(op: ops.Norm, call: Call) -> None:
    x = op.x[: call.n].unflatten(1, (-1, op.group))
    y = (F.layer_norm if op.centre else F.rms_norm)(x, (op.group,), eps=op.eps)
    write(op.out, y.flatten(1), op.add, op.weight, op.bias)


@run.register
def _scale(op: ops.Scale, call: Call) -> None:
    op.out[: call.n].mul_(op.factor)


@run.register
def _clear(op: ops.Clear, call: Call) -> None:
    op.out[: call.n].zero_()


@run.register
def _matmul(op: ops.MatMul, call: Call) -> None:
    x = op.x[: call.n * op.each]
    x = (quantized(x) if op.format else x).to(op.weight.dtype)
    y = F.linear(x, op.weight) if op.groups is None else grouped_product(x, op)
    write(op.out, y, op.add, op.scale, op.bias)


def quantized(x: Tensor) -> Tensor:
    groups = F.pad(x, (0, -x.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
    top = groups.abs().amax(-1, keepdim=True).clamp(min=LEAST_MAGNITUDE)
    codes = (groups * (top.new_tensor(LARGEST_ACTIVATION) / top)).round()
    return (codes * (top / LARGEST_ACTIVATION)).flatten(1)[:, : x.shape[1]]


@run.register
def _activate(op: ops.Activate, call: Call) -> None:
    y = ACTIVATIONS[op.activation](op.x[: call.n * op.each])
    write(op.out, y, op.add, None if op.times is None else op.times[: len(y)])


@run.register
def _cap(op: ops.Cap, call: Call) -> None:
    op.out[: call.n].div_(op.cap).tanh_().mul_(op.cap)


@run.register
def _shortlist(op: ops.Shortlist, call: Call) -> None:
    piles, x = op.out.shape[1] // 2, op.x[: call.n]
    best, turn = F.pad(x, (0, -x.shape[1] % piles), value=-torch.inf).view(len(x), -1, piles).max(1)
    write(op.out, torch.cat([best, turn * piles + torch.arange(piles, device=call.device)], 1))


@run.register
def _angles(op: ops.Angles, call: Call) -> None:
    frequencies = op.long if call.rows.long and op.long is not None else op.frequencies
    angles = call.positions[call.new, None] * frequencies
    write(op.out, torch.cat([angles.cos(), angles.sin()], 1) * op.factor)


@run.register
def _rotate(op: ops.Rotate, call: Call) -> None:
    x = op.x[: call.n].unflatten(1, (-1, op.group))[..., : op.angles.shape[1]]
    (a, b), (cos, sin) = x.chunk(2, -1), op.angles[: call.n, None].chunk(2, -1)
    old = b.clone()
    torch.addcmul(a * sin, b, cos, out=b)
    a.mul_(cos).addcmul_(old, sin, value=-1)


@run.register
def _copy(op: ops.Copy, call: Call) -> None:
    op.out[call.new] = op.x[: call.n]
