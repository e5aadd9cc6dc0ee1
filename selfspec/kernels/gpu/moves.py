"""Rows on their way between the buffers and a text's memory."""

import triton
import triton.language as tl

from selfspec.kernels import ops, rounded
from selfspec.kernels.gpu.frame import PATH_STRIDE, Frame
from selfspec.kernels.gpu.launch import (
    Launch,
    Launches,
    Place,
    Setting,
    View,
    across,
    columns,
    launches,
    locate,
    view,
)
from selfspec.kernels.ops import Buffer, Slot

LARGEST_FP16 = tl.constexpr(rounded.LARGEST_FP16)


@triton.jit
def first_provisional(frame: Frame, row: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Where the provisional rows begin in a slot that is "pending", a "history", or "slides"."""
    first = tl.load(frame.base + row)
    if KIND == "pending":
        first *= 0
    elif KIND == "slides":
        first -= tl.load(frame.dropped + row)
    return first


@triton.jit
def save(
    frame: Frame, x: View, out: Place, width: int, KIND: tl.constexpr, DTYPE: tl.constexpr
) -> None:
    row = tl.program_id(0)
    if row >= tl.load(frame.rows):
        return
    own, inside = columns(width)
    at = first_provisional(frame, row, KIND) + tl.load(frame.number + row)
    y = tl.load(x.start + row * x.stride + own, inside)
    if tl.float16 == DTYPE:
        y = tl.where(y > LARGEST_FP16, LARGEST_FP16, tl.where(y < -LARGEST_FP16, -LARGEST_FP16, y))
    tl.store(locate(out, row, DTYPE) + at * out.stride + own, y.to(DTYPE), inside)


def _saving(x: Buffer, out: Slot, kind: str, setting: Setting) -> Launch:
    arguments = view(x), setting.place(out), x.shape[1], kind, setting.dtype(out)
    return Launch(save, across(x.shape[1]), setting.frame, *arguments)


@launches.register
def _write(op: ops.Write, setting: Setting) -> Launches:
    yield _saving(op.x, op.out, "history", setting)


@launches.register
def _copy(op: ops.Copy, setting: Setting) -> Launches:
    yield _saving(op.x, op.out, "pending", setting)


@launches.register
def _store(op: ops.Store, setting: Setting) -> Launches:
    for x, cache in (op.k, op.keys), (op.v, op.values):
        yield _saving(x, cache, cache_kind(op.slides), setting)


def cache_kind(slides: bool) -> str:
    return "slides" if slides else "history"


@triton.jit
def fetch(frame: Frame, x: Place, out: View, width: int, LATE: tl.constexpr) -> None:
    row = tl.program_id(0)
    if row >= tl.load(frame.rows):
        return
    own, inside = columns(width)
    at = tl.load(frame.base + row) + tl.load((frame.parent if LATE else frame.number) + row)
    y = tl.load(locate(x, row) + at * x.stride + own, inside & (at >= 0), 0.0)
    tl.store(out.start + row * out.stride + own, y, inside)


@launches.register
def _read(op: ops.Read, setting: Setting) -> Launches:
    width = op.out.shape[1]
    arguments = setting.place(op.x), view(op.out), width, op.late
    yield Launch(fetch, across(width), setting.frame, *arguments)


@triton.jit
def close_gaps(frame: Frame, x: Place, width: int, KIND: tl.constexpr, DTYPE: tl.constexpr) -> None:
    """Each row of the path moves back, if at all, and so never onto one that has yet to move."""
    row = tl.program_id(0)
    if row >= tl.load(frame.rows) or tl.load(frame.last + row) == 0:
        return
    own, inside = columns(width)
    provisional = locate(x, row, DTYPE) + first_provisional(frame, row, KIND) * x.stride + own
    for depth in range(tl.load(frame.depth + row) + 1):
        number = tl.load(frame.path + row * PATH_STRIDE + depth).to(tl.int64)
        if number != depth:
            y = tl.load(provisional + number * x.stride, inside)
            tl.store(provisional + depth * x.stride, y, inside)


def _closing(x: Slot, kind: str, setting: Setting) -> Launch:
    width = setting.array(x).shape[1]
    arguments = setting.place(x), width, kind, setting.dtype(x)
    return Launch(close_gaps, across(width), setting.frame, *arguments)


@launches.register
def _keep_rows(op: ops.KeepRows, setting: Setting) -> Launches:
    yield _closing(op.x, "history", setting)


@launches.register
def _keep_cache(op: ops.KeepCache, setting: Setting) -> Launches:
    for cache in op.keys, op.values:
        yield _closing(cache, cache_kind(op.slides), setting)
