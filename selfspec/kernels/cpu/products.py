"""A product's task is one panel of outputs, for all the rows, or for one expert's picks."""

from typing import Any

from selfspec.kernels.cpu.activations import QUANTIZED, quantize_group
from selfspec.kernels.cpu.dense import emit
from selfspec.kernels.cpu.experts import count_groups, read_group
from selfspec.kernels.cpu.integer_tile import INTEGER_TILE, integer_tile
from selfspec.kernels.cpu.machine import PANEL, TILE
from selfspec.kernels.cpu.primitives import floats, integers, kernel, row_of
from selfspec.kernels.cpu.tile import FP32, SIZES, tile
from selfspec.kernels.rounded import GROUP

RUN = 128  # fp32 weights are summed in runs. One long sum would round more than they are rounded.


@kernel
def _panels(op: Any) -> int:
    return int((op.out.width + PANEL - 1) // PANEL)


@kernel
def count_tasks(op: Any, rows: Any) -> int:
    groups = count_groups(op, rows.count * op.each) if op.groups.at else 1
    return int(groups * _panels(op))


@kernel
def matmul(op: Any, rows: Any, task: int, scratch: int) -> None:
    panel, column, first, total = task, task * PANEL, 0, rows.count
    if op.groups.at:
        group, own = divmod(task, _panels(op))
        expert, first, total = read_group(op, group)
        panel, column = expert * (op.weight.height // op.groups.height) + own, own * PANEL
    width = min(PANEL, op.out.width - column)
    scale, bias = row_of(op.scale, 0, column), row_of(op.bias, 0, column)
    most = INTEGER_TILE if op.format else TILE
    turns = (total + most - 1) // most
    for turn in range(turns):  # Evenly: a tile of one row waits on its own sums, and is no faster.
        start = first + total * turn // turns
        count, x = first + total * (turn + 1) // turns - start, op.x.at + 4 * start * op.x.stride
        if op.format:
            _sum_integers(op, panel, x, count, scratch, turn, turns)
        else:
            _sum_floats(op, panel, x, count, scratch, turn, turns)
        for row in range(count):
            y, out = floats(scratch + 4 * row * PANEL), row_of(op.out, start + row, column)
            if op.scale.at:
                for i in range(width):
                    y[i] *= scale[i]
            if op.bias.at:
                for i in range(width):
                    y[i] += bias[i]
            emit(y, out, width, op.add)


@kernel
def _sum_floats(op: Any, panel: int, x: int, count: int, y: int, turn: int, turns: int) -> None:
    inputs, kind = op.x.width, op.weight.kind
    weights = op.weight.at + panel * op.weight.stride * SIZES[kind]
    run = RUN if kind == FP32 else inputs
    for done in range(0, inputs, run):
        part, length = weights + done * PANEL * SIZES[kind], min(run, inputs - done)
        sums = y + 4 * TILE * PANEL if done else y
        tile(kind, count, part, length, x + 4 * done, op.x.stride, sums, PANEL, turn, turns)
        if done:
            emit(floats(sums), floats(y), count * PANEL, done)


@kernel
def _sum_integers(op: Any, panel: int, x: int, count: int, y: int, turn: int, turns: int) -> None:
    sums, weights = floats(y), op.weight.at + 4 * panel * op.weight.stride
    for i in range(count * PANEL):
        sums[i] = 0
    integer_tile(op.format, count, weights, op.x.width // QUANTIZED, x, op.x.stride, y, turn, turns)


@kernel
def quantize(op: Any, row: int, scratch: int) -> None:
    x, out = op.x.at + 4 * row * op.x.stride, op.out.at + 4 * row * op.out.stride
    whole, rest = divmod(op.x.width, GROUP)
    for group in range(whole):
        source = integers(op.order.at)[group] if op.order.at else group
        quantize_group(x + 4 * GROUP * source, out + 4 * QUANTIZED * group)
    if rest:
        last, padded = row_of(op.x, row, whole * GROUP), floats(scratch)
        for i in range(GROUP):
            padded[i] = last[i] if i < rest else 0
        quantize_group(scratch, out + 4 * QUANTIZED * whole)
