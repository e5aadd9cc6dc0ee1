"""The convolution and the recurrence in torch."""
# mypy: disable-error-code="index, list-item, arg-type, attr-defined, operator"

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from selfspec.kernels import ops
from selfspec.kernels.torch.call import Call, causal, write
from selfspec.kernels.torch.reference import run

SPAN = 128  # Rows of a chain that are solved together. No fewer than the largest tree has.


@run.register
def _convolve(op: ops.Convolve, call: Call) -> None:
    inputs = torch.cat([op.state, op.x[: call.end]])
    if call.is_chain:
        taps = inputs[call.rows.first :].unfold(0, len(op.weight), 1).mT
    else:
        taps = inputs[call.taps(len(op.state))]
    write(op.out, (taps * op.weight).sum(1), bias=op.bias)


@run.register
def _keep_window(op: ops.KeepWindow, call: Call) -> None:
    kept = op.x[call.path]
    op.state.copy_(torch.cat([op.state, kept])[len(kept) :])


class Solved(NamedTuple):
    """The chunked form of the recurrence, which holds on a tree as it does on a chain.

    Tensors are [spans, heads, ...]. After row i of a span that began with the state S, the state is
    start[i] * S + the sum over j of between[i, j] * outer(k[j], u[j]).
    """

    k: Tensor
    u: Tensor
    start: Tensor
    between: Tensor
    states: Tensor  # Before each span, and after the last if it is a chain.


def _steps(op: ops.Recurrence, rows: Tensor | slice) -> Tensor:
    dt = F.softplus(op.step[rows] + op.bias)
    return dt.clamp(op.least, op.most) if op.least or op.most < math.inf else dt


def _advance(op: ops.Recurrence, out: Tensor | None = None) -> Tensor:
    """The state after a lone row, as [key heads, group, key width, value width]."""
    heads = op.heads // op.group, op.group
    dt, k = _steps(op, slice(1)).view(*heads, 1, 1), op.k[0].view(heads[0], 1, -1, 1)
    decay, v = (dt * op.rate.view_as(dt)).exp(), op.v[0].view(*heads, 1, -1)
    state = torch.mul(op.state, decay.flatten(0, 1), out=out).unflatten(0, heads)
    if op.beta is None:
        return state.addcmul_(k, dt * v)
    return state.addcmul_(k, op.beta[0].sigmoid().view_as(dt) * (v - (k * state).sum(2, True)))


def _between(reach: Tensor, decay: Tensor) -> Tensor:
    """[i, j] is the decay after j and up to i, or zero where i does not `reach` j."""
    # Summing each stretch by itself avoids the cancellation in a difference of running sums.
    return (reach @ (decay * reach.tril(-1))).exp() * reach


def _solve(op: ops.Recurrence, rows: Tensor | slice, ancestry: Tensor | None) -> Solved:
    """With no `ancestry`, the rows are a chain."""
    k, v = _spans(op.k[rows], op.heads, op.group), _spans(op.v[rows], op.heads)
    dt = _spans(_steps(op, rows), op.heads)
    reach = causal(k.shape[2], k.device, k.dtype) if ancestry is None else ancestry.float()
    decay = dt * op.rate[:, None, None]
    start, between = (reach @ decay).exp(), _between(reach, decay)
    written = k.mT * between[:, :, -1:]
    if op.beta is None:  # The spans are a recurrence too, and are solved in the same way.
        u = dt * v
        gained = torch.cat([op.state[None], written @ u]).transpose(0, 1)
        whole = F.pad(decay.sum(2), (0, 0, 0, 0, 1, 0)).transpose(0, 1)
        states = _between(causal(len(k) + 1, k.device, k.dtype), whole) @ gained.flatten(2)
        return Solved(k, u, start, between, states.view_as(gained).transpose(0, 1))

    # u is linear in S, so all spans can be solved before any S is known.
    beta, befores = _spans(op.beta[rows].sigmoid(), op.heads), [op.state]
    u, recall = torch.linalg.solve_triangular(
        beta * between * (k @ k.mT),
        beta * torch.cat([v, start * k], -1),
        upper=False,
        unitriangular=True,
    ).split([v.shape[-1], k.shape[-1]], -1)
    for span in range(len(k)):
        u[span].baddbmm_(recall[span], befores[-1], alpha=-1)
        befores.append(torch.baddbmm(start[span, :, -1:] * befores[-1], written[span], u[span]))
    return Solved(k, u, start, between, torch.stack(befores))


def _spans(x: Tensor, heads: int, group: int = 1) -> Tensor:
    """[rows, columns] -> [spans, heads, rows, width]. Rows of zeros leave a state as it is."""
    span = min(len(x), SPAN)
    x = F.pad(x, (0, 0, 0, padding)) if (padding := -len(x) % span) else x
    x = x.unflatten(0, (-1, span)).unflatten(2, (heads // group, -1)).transpose(1, 2)
    return x.repeat_interleave(group, 1) if group > 1 else x


@run.register
def _scan(op: ops.Scan, call: Call) -> None:
    if call.end == 1:
        state = _advance(op)
        y = (op.q[0].view(len(state), 1, -1, 1) * state).sum(2).view(1, op.heads, -1)
    else:
        ancestry = None if call.is_chain else call.ancestry
        k, u, start, between, states = _solve(op, slice(call.end), ancestry)
        q = _spans(F.pad(op.q[: call.n], (0, 0, call.rows.first, 0)), op.heads, op.group)
        y = torch.addcmul((between * (q @ k.mT)) @ u, start, q @ states[:-1])
        y = y.transpose(1, 2).flatten(0, 1)[call.new]
    out = op.out.unflatten(1, (op.heads, -1))
    if op.skip is None:
        write(out, y)
    else:
        write(out, op.v[call.new].unflatten(1, (op.heads, -1)), scale=op.skip[:, None], bias=y)


@run.register
def _keep_scan(op: ops.KeepScan, call: Call) -> None:
    if call.end == 1:
        _advance(op, out=op.state)
    elif op.beta is None:  # Each row adds its part, decayed by the rows after it.
        dt, k, v = _steps(op, call.path), op.k[call.path], op.v[call.path]
        left = F.pad(dt * op.rate, (0, 0, 0, 1)).flip(0).cumsum(0).flip(0).exp()
        u = v.unflatten(1, (op.heads, -1)) * (dt * left[1:])[..., None]
        keys = k.unflatten(1, (op.heads // op.group, -1)).repeat_interleave(op.group, 1)
        op.state.mul_(left[0, :, None, None]).baddbmm_(keys.permute(1, 2, 0), u.transpose(0, 1))
    else:
        op.state.copy_(_solve(op, call.path, None).states[-1])
