"""The convolution and the recurrence in torch."""
# mypy: disable-error-code="index, list-item, arg-type, attr-defined, operator"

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
    row = torch.arange(call.rows.first, call.end, device=call.device)  # Negative: committed.
    y = 0 if op.bias is None else op.bias
    for tap in op.weight.flip(0):
        y = y + tap * inputs[row + len(op.state)]
        row = torch.where(row < 0, row - 1, call.parents[row.clamp(min=0)])
    op.out[: call.n] = y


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


def _solve(op: ops.Recurrence, rows: Tensor | slice, ancestry: Tensor | None) -> Solved:
    """With no `ancestry`, the rows are a chain."""
    k, v = _spans(op.k[rows], op.heads, op.group), _spans(op.v[rows], op.heads)
    dt = _spans(F.softplus(op.step[rows] + op.bias).clamp(op.least, op.most), op.heads)
    reach = (causal(k.shape[2], k.device) if ancestry is None else ancestry).float()
    decay = dt * op.rate[:, None, None]
    start = (reach @ decay).exp()
    # Summing each stretch by itself avoids the cancellation in a difference of running sums.
    between = (reach @ (decay * reach.tril(-1))).exp() * reach
    if op.beta is None:
        u, recall = dt * v, None
    else:  # u is linear in S, so all spans can be solved before any S is known.
        beta = _spans(op.beta[rows].sigmoid(), op.heads)
        u, recall = torch.linalg.solve_triangular(
            beta * between * (k @ k.mT),
            beta * torch.cat([v, start * k], -1),
            upper=False,
            unitriangular=True,
        ).split([v.shape[-1], k.shape[-1]], -1)
    states, written = [op.state], k.mT * between[:, :, -1:]
    for span in range(len(k)):
        if recall is not None:
            u[span] -= recall[span] @ states[-1]
        states.append(torch.baddbmm(start[span, :, -1:] * states[-1], written[span], u[span]))
    return Solved(k, u, start, between, torch.stack(states))


def _spans(x: Tensor, heads: int, group: int = 1) -> Tensor:
    """[rows, columns] -> [spans, heads, rows, width]. Rows of zeros leave a state as it is."""
    span = min(len(x), SPAN)
    x = F.pad(x, (0, 0, 0, -len(x) % span)).unflatten(0, (-1, span))
    return x.unflatten(2, (heads // group, -1)).transpose(1, 2).repeat_interleave(group, 1)


@run.register
def _scan(op: ops.Scan, call: Call) -> None:
    k, u, start, between, states = _solve(
        op, slice(call.end), None if call.is_chain else call.ancestry
    )
    q = _spans(F.pad(op.q[: call.n], (0, 0, call.rows.first, 0)), op.heads, op.group)
    y = start * (q @ states[:-1]) + (between * (q @ k.mT)) @ u
    y = y.transpose(1, 2).flatten(0, 1)[call.new]
    if op.skip is not None:
        y = y + op.skip[:, None] * op.v[call.new].unflatten(1, (op.heads, -1))
    write(op.out, y.flatten(1))


@run.register
def _keep_scan(op: ops.KeepScan, call: Call) -> None:
    op.state.copy_(_solve(op, call.path, None).states[-1])
