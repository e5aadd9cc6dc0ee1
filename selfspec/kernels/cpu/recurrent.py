"""Causal convolution and the recurrences. Running a row and replaying it share their code."""

import math
from typing import Any

from numpy import float32

from selfspec.kernels.cpu.dense import sigmoid
from selfspec.kernels.cpu.primitives import floats, integers, kernel, row_of
from selfspec.kernels.cpu.sweep import sweep
from selfspec.kernels.cpu.tree import Task, trace
from selfspec.kernels.rows import MAX_ROWS


def convolve(op: Any, task: Task) -> None:
    rows, row = task.rows, task.number
    out, bias, width = row_of(op.out, row, 0), floats(op.bias.at), op.x.width
    for i in range(width):
        out[i] = bias[i] if op.bias.at else 0
    source, kept = rows.first + row, op.state.height
    for tap in range(kept, -1, -1):
        weight = row_of(op.weight, tap, 0)
        x = row_of(op.x, source, 0) if source >= 0 else row_of(op.state, kept + source, 0)
        for i in range(width):
            out[i] += weight[i] * x[i]
        source = integers(rows.parents)[source] if source >= 0 else source - 1


def keep_window(op: Any, task: Task) -> None:
    rows, path, kept = task.rows, integers(task.scratch), op.state.height
    length = trace(rows, rows.count - 1, path)
    for place in range(kept):
        old, out = place + length, row_of(op.state, place, 0)
        x = row_of(op.state, old, 0) if old < kept else row_of(op.x, path[old - kept], 0)
        for i in range(op.x.width):
            out[i] = x[i]


@kernel
def _step(op: Any, head: int, row: int, source: int, target: int, q: int, out: int) -> None:
    """Takes one head's state from `source` to `target` by one row, and reads it out with `q`."""
    height, width = op.k.width * op.group // op.heads, op.v.width // op.heads
    raw = row_of(op.step, row, 0)[head] + floats(op.bias.at)[head]
    dt = raw if raw > 20 else float32(math.log1p(math.exp(raw)))
    dt = min(max(dt, op.least), op.most)
    decay = float32(math.exp(dt * floats(op.rate.at)[head]))
    gain = sigmoid(row_of(op.beta, row, 0)[head]) if op.beta.at else dt
    k = op.k.at + 4 * (row * op.k.stride + head // op.group * height)
    v = op.v.at + 4 * (row * op.v.stride + head * width)
    sweep(source, target, height, width, k, v, q, out, decay, gain, op.beta.at)


def scan(op: Any, task: Task) -> None:
    """One head's rows, through one working copy of its state."""
    rows, head = task.rows, task.number
    path, working = integers(task.scratch), task.scratch + 8 * MAX_ROWS
    committed = op.state.at + 4 * head * op.state.stride
    height, width = op.k.width * op.group // op.heads, op.v.width // op.heads
    for i in range(rows.count):
        row, source = rows.first + i, working
        q = op.q.at + 4 * (i * op.q.stride + head // op.group * height)
        out = op.out.at + 4 * (i * op.out.stride + head * width)
        if i == 0 or integers(rows.parents)[row] != row - 1:  # Another branch: start again.
            source = committed
            for place in range(trace(rows, row, path) - 1):
                _step(op, head, path[place], source, working, q, out)
                source = working
        _step(op, head, row, source, working, q, out)
        if op.skip.at:
            y, v, skip = floats(out), row_of(op.v, row, head * width), floats(op.skip.at)[head]
            for j in range(width):
                y[j] += skip * v[j]


def keep_scan(op: Any, task: Task) -> None:
    rows, head = task.rows, task.number
    path, state = integers(task.scratch), op.state.at + 4 * head * op.state.stride
    unread = task.scratch + 8 * MAX_ROWS  # Nobody wants this read-out, so any query will do.
    for place in range(trace(rows, rows.count - 1, path)):
        _step(op, head, path[place], state, state, op.k.at, unread)
