"""The ops around the experts' products.

For each sorted pick, `tiles` has its expert, and then the number of picks in the tile that it
begins, or zero. So a product needs a program for each pick, and none for an unused expert.
"""

import triton
import triton.language as tl

from selfspec.kernels import ops
from selfspec.kernels.backend import Backend
from selfspec.kernels.gpu.frame import Frame
from selfspec.kernels.gpu.launch import (
    TILE_ROWS,
    Launch,
    Launches,
    Setting,
    View,
    across,
    columns,
    launches,
    view,
)
from selfspec.kernels.rows import MAX_ROWS


def tiles(backend: Backend, each: int) -> View | None:
    return view(backend.scratch("tiles", 2, each))


@triton.jit
def pick(
    frame: Frame, x: View, chosen: View, times: View, scales: tl.tensor, experts: int,
    EACH: tl.constexpr, NORMALISE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    if row >= tl.load(frame.rows):
        return
    expert = tl.arange(0, BLOCK)
    scores = tl.load(x.start + row * x.stride + expert, expert < experts, -float("inf"))
    ordered = tl.where(scores == scores, scores, -float("inf"))
    ranks = tl.full([BLOCK], EACH, tl.int32)
    for rank in range(EACH):
        free = (ranks == EACH) & (expert < experts)
        top = tl.max(tl.where(free, ordered, -float("inf")))
        best = tl.min(tl.where(free & (ordered == top), expert, BLOCK))
        ranks = tl.where(expert == best, rank, ranks)
    weights, taken = tl.exp(scores - tl.max(ordered)), ranks < EACH
    total = tl.sum(tl.where(taken, weights, 0.0) if NORMALISE else weights)
    shares = weights / total * tl.load(scales + expert, taken, 0.0)
    tl.store(times.start + row * times.stride + ranks, shares, taken)
    tl.store(chosen.start + row * chosen.stride + ranks, expert.to(tl.float32), taken)


@triton.jit
def sort(
    frame: Frame, chosen: View, order: tl.tensor, tiles: View, EACH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A pick's place is the number of picks that come before it."""
    own, picks = tl.program_id(0), tl.load(frame.rows) * EACH
    if own >= picks:
        return
    other = tl.arange(0, BLOCK)
    source = chosen.start + other // EACH * chosen.stride + other % EACH
    theirs = tl.load(source, other < picks, float("inf"))
    expert = tl.load(chosen.start + own // EACH * chosen.stride + own % EACH)
    alike = tl.where(theirs == expert, 1, 0)
    before = tl.sum(tl.where(other < own, alike, 0))
    place = tl.sum(tl.where(theirs < expert, 1, 0)) + before
    rows = tl.where(before % TILE_ROWS == 0, tl.minimum(tl.sum(alike) - before, TILE_ROWS), 0)
    tl.store(order + own, place)
    tl.store(tiles.start + place * tiles.stride, expert)
    tl.store(tiles.start + place * tiles.stride + 1, rows.to(tl.float32))


@launches.register
def _pick(op: ops.Pick, setting: Setting) -> Launches:
    each, experts, backend = op.order.shape[1], op.x.shape[1], setting.backend
    chosen = view(backend.scratch("chosen", each))
    yield Launch(
        pick, (), setting.frame, view(op.x), chosen, view(op.times), op.scale, experts, each,
        op.normalise, triton.next_power_of_2(experts),
    )  # fmt: skip
    block = triton.next_power_of_2(MAX_ROWS * each)
    arguments = chosen, op.order, tiles(backend, each), each, block
    yield Launch(sort, (), setting.frame, *arguments, each=each)


@triton.jit
def scatter(
    frame: Frame, x: View, out: View, order: tl.tensor, width: int, EACH: tl.constexpr
) -> None:
    row = tl.program_id(0)
    if row >= tl.load(frame.rows):
        return
    own, inside = columns(width)
    y = tl.load(x.start + row * x.stride + own, inside)
    for rank in tl.static_range(EACH):
        tl.store(out.start + tl.load(order + row * EACH + rank) * out.stride + own, y, inside)


@launches.register
def _scatter(op: ops.Scatter, setting: Setting) -> Launches:
    width, each = op.x.shape[1], op.order.shape[1]
    arguments = view(op.x), view(op.out), op.order, width, each
    yield Launch(scatter, across(width), setting.frame, *arguments)


@triton.jit
def combine(
    frame: Frame, x: View, out: View, order: tl.tensor, times: View, width: int, EACH: tl.constexpr
) -> None:
    row = tl.program_id(0)
    if row >= tl.load(frame.rows):
        return
    own, inside = columns(width)
    y = tl.load(out.start + row * out.stride + own, inside)
    for rank in tl.static_range(EACH):
        source = x.start + tl.load(order + row * EACH + rank) * x.stride + own
        y += tl.load(source, inside) * tl.load(times.start + row * times.stride + rank)
    tl.store(out.start + row * out.stride + own, y, inside)


@launches.register
def _combine(op: ops.Combine, setting: Setting) -> Launches:
    width, each = op.x.shape[1], op.order.shape[1]
    arguments = view(op.x), view(op.out), op.order, view(op.times), width, each
    yield Launch(combine, across(width), setting.frame, *arguments)
