"""The convolution and the recurrence, on a tree."""

import triton
import triton.language as tl

from selfspec.kernels import ops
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

VALUE_COLUMNS = tl.constexpr(32)  # Of one head's state, that a program keeps in registers.


@triton.jit
def earlier(
    frame: Frame, x: Place, state: Place, row: tl.tensor, tap: int, KEPT: tl.constexpr
) -> tl.tensor:
    """Where a row's input for this tap lies. Tap KEPT is the row's own."""
    depth = tl.load(frame.depth + row) + tap - KEPT
    number = tl.load(frame.path + row * PATH_STRIDE + depth, depth >= 0, 0).to(tl.int32)
    committed = locate(state, row) + (KEPT + depth) * state.stride
    return tl.where(depth >= 0, locate(x, row) + number * x.stride, committed)


@triton.jit
def convolve(
    frame: Frame, x: Place, state: Place, out: View, weight: View, bias: tl.tensor, width: int,
    KEPT: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    if row >= tl.load(frame.rows):
        return
    own, inside = columns(width)
    y = tl.zeros(own.shape, tl.float32)
    for tap in tl.static_range(KEPT + 1):
        inputs = tl.load(earlier(frame, x, state, row, tap, KEPT) + own, inside)
        y += inputs * tl.load(weight.start + tap * weight.stride + own, inside)
    if bias is not None:
        y += tl.load(bias + own, inside)
    tl.store(out.start + row * out.stride + own, y, inside)


@launches.register
def _convolve(op: ops.Convolve, setting: Setting) -> Launches:
    taps, width = op.weight.shape
    yield Launch(
        convolve, across(width), setting.frame, setting.place(op.x), setting.place(op.state),
        view(op.out), view(op.weight), op.bias, width, taps - 1,
    )  # fmt: skip


@triton.jit
def keep_window(frame: Frame, x: Place, state: Place, width: int, KEPT: tl.constexpr) -> None:
    row = tl.program_id(0)
    if row >= tl.load(frame.rows) or tl.load(frame.last + row) == 0:
        return
    own, inside = columns(width)
    for tap in tl.static_range(KEPT):
        y = tl.load(earlier(frame, x, state, row, tap + 1, KEPT) + own, inside)
        tl.store(locate(state, row) + tap * state.stride + own, y, inside)


@launches.register
def _keep_window(op: ops.KeepWindow, setting: Setting) -> Launches:
    kept, width = setting.array(op.state).shape
    places = setting.place(op.x), setting.place(op.state)
    yield Launch(keep_window, across(width), setting.frame, *places, width, kept)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """The quotient undoes the rounding of 1 + e, which would swamp a small result."""
    e = tl.exp(tl.minimum(x, 20.0))
    whole = 1 + e
    return tl.where(x > 20, x, tl.where(whole == 1, e, tl.log(whole) * e / (whole - 1)))


# A commit must give the state the very bits that the scan had. So the two are one compiled kernel,
# and what tells them apart is not compiled in.
@triton.jit(do_not_specialize=["keeps", "q", "q_stride", "out", "out_stride", "skip", "skips"])
def scan(
    frame: Frame, k: Place, v: Place, step: Place, beta: Place, state: Place, bias: tl.tensor,
    rate: tl.tensor, least: float, most: float, GROUP: tl.constexpr, KEY: tl.constexpr,
    VALUE: tl.constexpr, KEY_COLUMNS: tl.constexpr, keeps: int, q: tl.tensor, q_stride: int,
    out: tl.tensor, out_stride: int, skip: tl.tensor, skips: int,
) -> None:  # fmt: skip
    """A run's first row replays the run's whole path. If it `keeps`, the text's last row does."""
    row, head = tl.program_id(0), tl.program_id(1)
    if row >= tl.load(frame.rows):
        return
    if tl.where(keeps != 0, tl.load(frame.last + row) == 0, tl.load(frame.before + row) != 0):
        return
    own_depth, left = tl.load(frame.depth + row), tl.load(frame.left + row)
    path = frame.path + (row + left - 1) * PATH_STRIDE
    key = tl.arange(0, KEY_COLUMNS)
    value = tl.program_id(2) * VALUE_COLUMNS + tl.arange(0, VALUE_COLUMNS)
    key_column, value_column = head // GROUP * KEY + key, head * VALUE + value
    inside = (key < KEY)[:, None] & (value < VALUE)[None, :]
    committed = locate(state, row) + head * state.stride + key[:, None] * VALUE + value[None, :]
    summary = tl.load(committed, inside, 0.0)
    own_k, own_v = locate(k, row) + key_column, locate(v, row) + value_column
    own_step, own_skip = locate(step, row) + head, tl.load(skip + head, skips != 0, 0.0)

    for depth in range(own_depth + left):
        number = tl.load(path + depth).to(tl.int32)
        dt = softplus(tl.load(own_step + number * step.stride) + tl.load(bias + head))
        dt = tl.where(dt < least, least, tl.where(dt > most, most, dt))
        keys = tl.load(own_k + number * k.stride, key < KEY, 0.0)[:, None]
        values = tl.load(own_v + number * v.stride, value < VALUE, 0.0)
        summary *= tl.exp(dt * tl.load(rate + head))
        if beta is None:
            u = dt * values
        else:
            share = tl.sigmoid(tl.load(locate(beta, row) + head + number * beta.stride))
            u = share * (values - tl.sum(keys * summary, 0))
        summary += keys * u[None, :]
        if keeps == 0 and depth >= own_depth:
            later = row + depth - own_depth
            queries = tl.load(q + later * q_stride + key_column, key < KEY, 0.0)
            y = tl.sum(queries[:, None] * summary, 0) + own_skip * values
            tl.store(out + later * out_stride + value_column, y, value < VALUE)
    tl.store(committed, summary, inside & (keeps != 0))


@launches.register
def _scan(op: ops.Recurrence, setting: Setting) -> Launches:
    _, key, value = setting.array(op.state).shape
    places = (x and setting.place(x) for x in (op.k, op.v, op.step, op.beta, op.state))
    q, out, skip = op.rate, op.rate, None  # A commit touches none of them.
    if isinstance(op, ops.Scan):
        q, out, skip = op.q, op.out, op.skip
    yield Launch(
        scan, (op.heads, triton.cdiv(value, VALUE_COLUMNS.value)), setting.frame, *places, op.bias,
        op.rate, op.least, op.most, op.group, key, value, triton.next_power_of_2(key),
        keeps=int(isinstance(op, ops.KeepScan)), q=q, q_stride=q.stride(0), out=out,
        out_stride=out.stride(0), skip=op.rate if skip is None else skip,
        skips=int(skip is not None),
    )  # fmt: skip
