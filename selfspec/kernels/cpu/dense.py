"""The ops that treat each row by itself. See `ops` for what each computes."""

import math
from typing import Any

from numpy import float32

from selfspec.description import Activation
from selfspec.kernels.cpu.primitives import exp, floats, kernel, put, reduction, row_of
from selfspec.kernels.cpu.tree import Task, depth

SILU, SIGMOID, RELU, GELU, GELU_TANH = map(int, list(Activation)[1:])


@reduction
def total(x: Any, width: int) -> float32:
    result = float32(0)
    for i in range(width):
        result += x[i]
    return result


@reduction
def _squares(x: Any, width: int, mean: float32) -> float32:
    result = float32(0)
    for i in range(width):
        result += (x[i] - mean) * (x[i] - mean)
    return result


def norm(op: Any, task: Task) -> None:
    row, width, y = task.number, op.group, floats(task.scratch)
    for start in range(0, op.x.width, width):
        x, weight = row_of(op.x, row, start), row_of(op.weight, 0, start)
        mean = total(x, width) / float32(width) if op.centre else float32(0)
        factor = float32(1 / math.sqrt(_squares(x, width, mean) / width + op.eps))
        for i in range(width):
            y[i] = (x[i] - mean) * factor * weight[i]
        if op.bias.at:
            put(row_of(op.bias, 0, start), y, width, True)
        put(y, row_of(op.out, row, start), width, op.add)


def scale(op: Any, task: Task) -> None:
    out = row_of(op.out, task.number, 0)
    for i in range(op.out.width):
        out[i] *= op.factor


def clear(op: Any, task: Task) -> None:
    out = row_of(op.out, task.number, 0)
    for i in range(op.out.width):
        out[i] = 0


@kernel
def sigmoid(x: float32) -> float32:
    return float32(1) / (float32(1) + exp(-x))


def activate(op: Any, task: Task) -> None:
    row, width = task.number, op.x.width
    x, y = row_of(op.x, row, 0), floats(task.scratch)
    if op.activation == SILU:
        for i in range(width):
            y[i] = x[i] * sigmoid(x[i])
    elif op.activation == SIGMOID:
        for i in range(width):
            y[i] = sigmoid(x[i])
    elif op.activation == RELU:
        for i in range(width):
            y[i] = max(x[i], float32(0))
    elif op.activation == GELU:
        for i in range(width):
            y[i] = 0.5 * x[i] * (1 + math.erf(x[i] / math.sqrt(2)))
    elif op.activation == GELU_TANH:  # (1 + tanh(z)) / 2 is sigmoid(2z).
        for i in range(width):
            inner = x[i] + float32(0.044715) * x[i] * x[i] * x[i]
            y[i] = x[i] * sigmoid(float32(1.5957691216057308) * inner)
    else:
        for i in range(width):
            y[i] = x[i]
    for i in range(width, op.out.width):
        y[i] = y[0]
    if op.times.at:
        times = row_of(op.times, row, 0)
        for i in range(op.out.width):
            y[i] *= times[i]
    put(y, row_of(op.out, row, 0), op.out.width, op.add)


def angles(op: Any, task: Task) -> None:
    rows, out, half = task.rows, row_of(op.out, task.number, 0), op.frequencies.width
    position = rows.base + depth(rows, rows.first + task.number)
    frequencies = floats(op.long.at if rows.long and op.long.at else op.frequencies.at)
    for i in range(half):
        angle = float32(position) * frequencies[i]
        out[i], out[half + i] = math.cos(angle) * op.factor, math.sin(angle) * op.factor


def rotate(op: Any, task: Task) -> None:
    row, half = task.number, op.angles.width // 2
    cos, sin = row_of(op.angles, row, 0), row_of(op.angles, row, half)
    for start in range(0, op.x.width, op.group):
        a, b = row_of(op.x, row, start), row_of(op.x, row, start + half)
        for i in range(half):
            a[i], b[i] = a[i] * cos[i] - b[i] * sin[i], b[i] * cos[i] + a[i] * sin[i]
