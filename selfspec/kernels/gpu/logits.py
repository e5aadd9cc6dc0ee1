"""What is done to the LM head's products before the host gets them."""

import triton
import triton.language as tl

from selfspec.kernels import ops
from selfspec.kernels.gpu.frame import Frame
from selfspec.kernels.gpu.launch import (
    Launch,
    Launches,
    Setting,
    View,
    across,
    columns,
    launches,
    view,
)

PILES, TURNS = tl.constexpr(32), tl.constexpr(128)  # That a shortlist's program reads at once.


@triton.jit
def cap(frame: Frame, out: View, width: int, limit: float) -> None:
    row = tl.program_id(0)
    if row >= tl.load(frame.rows):
        return
    own, inside = columns(width)
    target = out.start + row * out.stride + own
    tl.store(target, limit * (2 * tl.sigmoid(2 * tl.load(target, inside) / limit) - 1), inside)


@launches.register
def _cap(op: ops.Cap, setting: Setting) -> Launches:
    width = op.out.shape[1]
    yield Launch(cap, across(width), setting.frame, view(op.out), width, float(op.cap))


@triton.jit
def shortlist(frame: Frame, x: View, out: View, width: int, piles: int) -> None:
    row = tl.program_id(0)
    if row >= tl.load(frame.rows):
        return
    pile = tl.program_id(1) * PILES + tl.arange(0, PILES)
    best = tl.full([TURNS, PILES], -float("inf"), tl.float32)
    first = tl.arange(0, TURNS)[:, None] * piles + pile[None, :]
    column = first
    for start in range(0, width, piles * TURNS):
        y = tl.load(x.start + row * x.stride + start + first, start + first < width, -float("inf"))
        y = tl.where(y == y, y, float("inf"))  # So that a NaN comes out on top.
        column = tl.where(y > best, start + first, column)
        best = tl.maximum(y, best)
    top = tl.max(best, 0)
    column = tl.min(tl.where(best == top[None, :], column, width), 0)
    source = x.start + row * x.stride + column
    target = out.start + row * out.stride + pile
    tl.store(target, tl.load(source, pile < piles), pile < piles)
    tl.store(target + piles, column.to(tl.float32), pile < piles)


@launches.register
def _shortlist(op: ops.Shortlist, setting: Setting) -> Launches:
    piles = op.out.shape[1] // 2
    arguments = view(op.x), view(op.out), op.x.shape[1], piles
    yield Launch(shortlist, (triton.cdiv(piles, PILES.value),), setting.frame, *arguments)
