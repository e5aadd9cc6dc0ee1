"""Norms, activations and RoPE: a kernel for each, with a program for each row."""

import triton
import triton.language as tl

from selfspec.description import Activation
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
    write,
)


@triton.jit
def norm(
    frame: Frame, x: View, out: View, weight: tl.tensor, bias: tl.tensor, eps: float, group: int,
    BLOCK: tl.constexpr, CENTRE: tl.constexpr, ADD: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    if row >= tl.load(frame.rows):
        return
    own, inside = tl.program_id(1) * group + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < group
    y = tl.load(x.start + row * x.stride + own, inside, 0.0)
    if CENTRE:
        y = tl.where(inside, y - tl.sum(y) / group, 0.0)
    y = y * tl.rsqrt(tl.sum(y * y) / group + eps) * tl.load(weight + own, inside, 0.0)
    if bias is not None:
        y += tl.load(bias + own, inside, 0.0)
    write(out.start + row * out.stride + own, y, inside, ADD)


@launches.register
def _norm(op: ops.Norm, setting: Setting) -> Launches:
    yield Launch(
        norm, (op.x.shape[1] // op.group,), setting.frame, view(op.x), view(op.out), op.weight,
        op.bias, op.eps, op.group, triton.next_power_of_2(op.group), op.centre, op.add,
    )  # fmt: skip


@triton.jit
def activate(
    frame: Frame, x: View, out: View, times: View, width: int, NAME: tl.constexpr,
    SPREAD: tl.constexpr, ADD: tl.constexpr, EACH: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    if row >= tl.load(frame.rows) * EACH:
        return
    own, inside = columns(width)
    y = tl.load(x.start + row * x.stride + (0 * own if SPREAD else own), inside, 0.0)
    if NAME == "SILU":
        y *= tl.sigmoid(y)
    elif NAME == "SIGMOID":
        y = tl.sigmoid(y)
    elif NAME == "RELU":
        y = tl.where(y < 0, 0.0, y)
    elif NAME == "GELU":
        y *= 0.5 + 0.5 * tl.erf(y * 0.7071067811865476)
    elif NAME == "GELU_TANH":  # (1 + tanh(z)) / 2 is sigmoid(2 z).
        y *= tl.sigmoid(1.5957691216057308 * (y + 0.044715 * y * y * y))
    else:
        tl.static_assert(NAME == "NONE")
    if times is not None:
        y *= tl.load(times.start + row * times.stride + own, inside, 0.0)
    write(out.start + row * out.stride + own, y, inside, ADD)


@launches.register
def _activate(op: ops.Activate, setting: Setting) -> Launches:
    width = op.out.shape[1]
    yield Launch(
        activate, across(width), setting.frame, view(op.x), view(op.out), view(op.times), width,
        Activation(op.activation).name, op.x.shape[1] == 1, op.add, op.each, each=op.each,
    )  # fmt: skip


@triton.jit
def scale(frame: Frame, out: View, width: int, factor: float) -> None:
    """A factor of zero clears a NaN too."""
    row = tl.program_id(0)
    if row >= tl.load(frame.rows):
        return
    own, inside = columns(width)
    target = out.start + row * out.stride + own
    tl.store(target, tl.load(target, inside & (factor != 0), 0.0) * factor, inside)


@launches.register
def _scale(op: ops.Scale | ops.Clear, setting: Setting) -> Launches:
    width, factor = op.out.shape[1], op.factor if isinstance(op, ops.Scale) else 0.0
    yield Launch(scale, across(width), setting.frame, view(op.out), width, factor)


@triton.jit
def angles(
    frame: Frame, out: View, short: tl.tensor, long: tl.tensor, half: int, factor: float,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    if row >= tl.load(frame.rows):
        return
    own = tl.arange(0, BLOCK)
    inside, is_long = own < half, tl.load(frame.long + row) != 0
    frequencies = tl.where(is_long, tl.load(long + own, inside), tl.load(short + own, inside))
    turned = (tl.load(frame.base + row) + tl.load(frame.depth + row)).to(tl.float32) * frequencies
    target = out.start + row * out.stride + own
    tl.store(target, tl.cos(turned) * factor, inside)
    tl.store(target + half, tl.sin(turned) * factor, inside)


@launches.register
def _angles(op: ops.Angles, setting: Setting) -> Launches:
    half, long = len(op.frequencies), op.frequencies if op.long is None else op.long
    yield Launch(
        angles, (), setting.frame, view(op.out), op.frequencies, long, half, op.factor,
        triton.next_power_of_2(half),
    )  # fmt: skip


@triton.jit
def rotate(frame: Frame, x: View, turns: View, pairs: int, half: int, group: int) -> None:
    row = tl.program_id(0)
    if row >= tl.load(frame.rows):
        return
    pair, inside = columns(pairs)
    first = x.start + row * x.stride + pair // half * group + pair % half
    angle = turns.start + row * turns.stride + pair % half
    a, b = tl.load(first, inside), tl.load(first + half, inside)
    cos, sin = tl.load(angle, inside), tl.load(angle + half, inside)
    write(first, a * cos - b * sin, inside, False)
    tl.store(first + half, a * sin + b * cos, inside)


@launches.register
def _rotate(op: ops.Rotate, setting: Setting) -> Launches:
    half = op.angles.shape[1] // 2
    pairs = op.x.shape[1] // op.group * half
    arguments = view(op.x), view(op.angles), pairs, half, op.group
    yield Launch(rotate, across(pairs), setting.frame, *arguments)
