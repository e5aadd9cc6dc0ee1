"""The ops that treat each row by itself. See `ops` for what each computes."""

import math
from typing import Any

from numpy import float32

from selfspec.description import Activation
from selfspec.kernels.cpu.primitives import exp, floats, kernel, reduction, row_of

SILU, SIGMOID, RELU, GELU, GELU_TANH = map(int, list(Activation)[1:])


@kernel
def emit(y: Any, out: Any, width: int, add: int) -> None:
    if add:
        for i in range(width):
            out[i] += y[i]
    else:
        for i in range(width):
            out[i] = y[i]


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


@kernel
def norm(op: Any, row: int, scratch: int) -> None:
    width, y = op.group, floats(scratch)
    for start in range(0, op.x.width, width):
        x, weight = row_of(op.x, row, start), row_of(op.weight, 0, start)
        mean = total(x, width) / float32(width) if op.centre else float32(0)
        factor = float32(1 / math.sqrt(_squares(x, width, mean) / width + op.eps))
        for i in range(width):
            y[i] = (x[i] - mean) * factor * weight[i]
        if op.bias.at:
            emit(row_of(op.bias, 0, start), y, width, op.bias.at)
        emit(y, row_of(op.out, row, start), width, op.add)


@kernel
def scale(op: Any, row: int) -> None:
    out = row_of(op.out, row, 0)
    for i in range(op.out.width):
        out[i] *= op.factor


@kernel
def clear(op: Any, row: int) -> None:
    out = row_of(op.out, row, 0)
    for i in range(op.out.width):
        out[i] = 0


@kernel
def sigmoid(x: float32) -> float32:
    return float32(1) / (float32(1) + exp(-x))


@kernel
def activate(op: Any, row: int, scratch: int) -> None:
    x, y, width = row_of(op.x, row, 0), floats(scratch), op.x.width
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
    emit(y, row_of(op.out, row, 0), op.out.width, op.add)


@kernel
def angles(op: Any, row: int, position: int, long: int) -> None:
    out, half = row_of(op.out, row, 0), op.frequencies.width
    frequencies = floats(op.long.at if long and op.long.at else op.frequencies.at)
    for i in range(half):
        angle = float32(position) * frequencies[i]
        out[i], out[half + i] = math.cos(angle) * op.factor, math.sin(angle) * op.factor


@kernel
def rotate(op: Any, row: int) -> None:
    half = op.angles.width // 2
    cos, sin = row_of(op.angles, row, 0), row_of(op.angles, row, half)
    for start in range(0, op.x.width, op.group):
        a, b = row_of(op.x, row, start), row_of(op.x, row, start + half)
        for i in range(half):
            a[i], b[i] = a[i] * cos[i] - b[i] * sin[i], b[i] * cos[i] + a[i] * sin[i]
