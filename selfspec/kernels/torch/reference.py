"""The ops in torch: the reference for the CPU kernels. Slots arrive here as tensors."""
# mypy: disable-error-code="index, list-item, arg-type, attr-defined, operator"

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial, singledispatch

import torch
import torch.nn.functional as F
from torch import Tensor

from selfspec.description import Activation
from selfspec.kernels import ops
from selfspec.kernels.rows import Rows, path

ACTIVATIONS: dict[int, Callable[[Tensor], Tensor]] = {
    Activation.NONE: lambda x: x,
    Activation.SILU: F.silu,
    Activation.SIGMOID: torch.sigmoid,
    Activation.RELU: F.relu,
    Activation.GELU: F.gelu,
    Activation.GELU_TANH: partial(F.gelu, approximate="tanh"),
}


class Call:
    """One text's rows as tensors, each made once."""

    def __init__(self, rows: Rows, device: torch.device) -> None:
        self.rows, self.device, self.n = rows, device, rows.count
        self.end = len(rows.parents)
        self.new = slice(rows.first, self.end)

    @cached_property
    def ancestry(self) -> Tensor:
        """[i, j] tells whether provisional row j is row i or an ancestor of it."""
        table = torch.eye(self.end, dtype=torch.bool)
        for row, parent in enumerate(self.rows.parents):
            if parent >= 0:
                table[row] |= table[parent]
        return self._send(table)

    @cached_property
    def positions(self) -> Tensor:
        return self.ancestry.sum(1) + (self.rows.base - 1)

    @cached_property
    def visible(self) -> Tensor:
        return F.pad(self.ancestry[self.new], (self.rows.base, 0), value=True)

    @cached_property
    def distances(self) -> Tensor:
        committed = torch.arange(self.rows.base, device=self.device)
        return self.positions[self.new, None] - torch.cat([committed, self.positions])

    @cached_property
    def parents(self) -> Tensor:
        return self.tensor(self.rows.parents)

    @cached_property
    def path(self) -> Tensor:
        return self.tensor(path(self.rows.parents, self.end - 1))

    def tensor(self, values: Sequence[int]) -> Tensor:
        return self._send(torch.tensor(list(values)))

    def _send(self, x: Tensor) -> Tensor:
        """Only CUDA promises to have read `x` by the time that it is freed."""
        return x.to(self.device, non_blocking=self.device.type == "cuda")


def by_head(x: Tensor, heads: int) -> Tensor:
    """[rows, heads * width] -> [heads, rows, width]"""
    return x.unflatten(1, (heads, -1)).transpose(0, 1)


def write(out: Tensor, y: Tensor, add: bool = False) -> None:
    (out[: len(y)].add_ if add else out[: len(y)].copy_)(y)


@singledispatch
def run(op: object, call: Call) -> None:
    raise NotImplementedError(op)


@run.register
def _embed(op: ops.Embed, call: Call) -> None:
    ids = call.positions if op.by_position else call.tensor(call.rows.tokens)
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
    write(op.x[call.rows.base :], op.x[call.rows.base + call.path])


@run.register
def _norm(op: ops.Norm, call: Call) -> None:
    x = op.x[: call.n].unflatten(1, (-1, op.group))
    if op.centre:
        x = x - x.mean(-1, keepdim=True)
    y = F.rms_norm(x, (op.group,), eps=op.eps).flatten(1) * op.weight
    write(op.out, y if op.bias is None else y + op.bias)


@run.register
def _matmul(op: ops.MatMul, call: Call) -> None:
    y = F.linear(op.x[: call.n].to(op.weight.dtype), op.weight).float()
    y = y if op.scale is None else y * op.scale
    write(op.out, y if op.bias is None else y + op.bias, op.add)


@run.register
def _activate(op: ops.Activate, call: Call) -> None:
    y = ACTIVATIONS[op.activation](op.x[: call.n])
    write(op.out, y if op.times is None else y * op.times[: call.n], op.add)


@run.register
def _angles(op: ops.Angles, call: Call) -> None:
    angles = call.positions[call.new, None] * op.frequencies
    write(op.out, torch.cat([angles.cos(), angles.sin()], 1) * op.factor)


@run.register
def _rotate(op: ops.Rotate, call: Call) -> None:
    x = op.x[: call.n].unflatten(1, (-1, op.group))[..., : op.angles.shape[1]]
    (a, b), (cos, sin) = x.chunk(2, -1), op.angles[: call.n, None].chunk(2, -1)
    x.copy_(torch.cat([a * cos - b * sin, b * cos + a * sin], -1))


@run.register
def _store(op: ops.Store, call: Call) -> None:
    for cache, x in (op.keys, op.k), (op.values, op.v):
        cache[:, call.rows.base :][:, call.new] = by_head(x[: call.n], op.heads)


@run.register
def _attend(op: ops.Attend, call: Call) -> None:
    visible = call.visible & (call.distances < op.window) if op.window else call.visible
    keys, values = (cache[:, : visible.shape[1]] for cache in (op.keys, op.values))
    q = by_head(op.q[: call.n], op.heads * op.group).to(keys.dtype)
    mask = visible
    if op.sink > -math.inf:
        keys, values = F.pad(keys, (0, 0, 0, 1)), F.pad(values, (0, 0, 0, 1))
        mask = F.pad(torch.where(visible, 0, -math.inf).to(q.dtype), (0, 1), value=op.sink)
    y = F.scaled_dot_product_attention(
        q[None], keys[None], values[None], mask, scale=op.factor, enable_gqa=True
    )
    write(op.out, y[0].transpose(0, 1).flatten(1))


@run.register
def _keep_cache(op: ops.KeepCache, call: Call) -> None:
    for cache in op.keys, op.values:
        provisional = cache[:, call.rows.base :]
        provisional[:, : len(call.path)] = provisional[:, call.path]


@run.register
def _copy(op: ops.Copy, call: Call) -> None:
    op.out[call.new] = op.x[: call.n]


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
    op.state.copy_(torch.cat([op.state, op.x[call.path]])[len(call.path) :])


def _updates(op: ops.Recurrence, rows: Tensor | slice, ancestry: Tensor) -> tuple[Tensor, ...]:
    """The chunked form of the recurrence, which holds on a tree as it does on a chain.

    After row i the state is start[i] * S + the sum over j of between[i, j] * outer(k[j], u[j]).
    """
    k = by_head(op.k[rows], op.heads // op.group).repeat_interleave(op.group, 0)
    v = by_head(op.v[rows], op.heads)
    dt = F.softplus(op.step[rows] + op.bias).clamp(op.least, op.most).T[..., None]
    decay, reach = dt * op.rate[:, None, None], ancestry.float()
    start = (reach @ decay).exp()
    # Summing each span by itself avoids the cancellation in a difference of running sums.
    between = (reach @ (decay * reach.tril(-1))).exp() * reach
    if op.beta is None:
        return k, dt * v, start, between
    beta = op.beta[rows].sigmoid().T[..., None]
    u = torch.linalg.solve_triangular(
        beta * between * (k @ k.mT),
        beta * (v - start * (k @ op.state)),
        upper=False,
        unitriangular=True,
    )
    return k, u, start, between


@run.register
def _scan(op: ops.Scan, call: Call) -> None:
    k, u, start, between = _updates(op, slice(call.end), call.ancestry)
    q = by_head(op.q[: call.n], op.heads // op.group).repeat_interleave(op.group, 0)
    y = start[:, call.new] * (q @ op.state) + (between[:, call.new] * (q @ k.mT)) @ u
    if op.skip is not None:
        y = y + op.skip[:, None, None] * by_head(op.v[call.new], op.heads)
    write(op.out, y.transpose(0, 1).flatten(1))


@run.register
def _keep_scan(op: ops.KeepScan, call: Call) -> None:
    k, u, start, between = _updates(op, call.path, call.ancestry[call.path][:, call.path])
    op.state.mul_(start[:, -1:]).add_((k.mT * between[:, -1:]) @ u)
