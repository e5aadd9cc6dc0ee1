"""A product's task is one panel of outputs, for all the rows, or for one expert's picks."""

from typing import Any

from selfspec.kernels.cpu.activations import quantize_group
from selfspec.kernels.cpu.experts import count_groups, read_group
from selfspec.kernels.cpu.machine import PANEL
from selfspec.kernels.cpu.primitives import (
    address_of,
    floats,
    integers,
    invoke,
    kernel,
    put,
    row_of,
)
from selfspec.kernels.cpu.tile import lookahead
from selfspec.kernels.cpu.tree import Task
from selfspec.kernels.rounded import GROUP, QUANTIZED

RUN = 128  # fp32 weights are summed in runs. One long sum would round more than they are rounded.


@kernel
def _panels(op: Any) -> int:
    return int((op.out.width + PANEL - 1) // PANEL)


@kernel
def count_tasks(op: Any, rows: Any) -> int:
    groups = count_groups(op, rows.count * op.each) if op.groups.at else 1
    return int(groups * _panels(op))


def matmul(op: Any, task: Task) -> None:
    panel, column, first, count = task.number, task.number * PANEL, 0, task.rows.count
    if op.groups.at:
        group, own = divmod(task.number, _panels(op))
        expert, first, count = read_group(op, group)
        panel, column = expert * (op.weight.height // op.groups.height) + own, own * PANEL
    if not count:
        return
    weights, sums = address_of(op.weight, panel), task.scratch
    if op.format:
        x, stride = op.x.at + 4 * QUANTIZED * first, 4 * QUANTIZED * task.rows.count * op.each
        invoke(op.loop, (count, weights, op.x.width // QUANTIZED, x, stride, sums))
    else:
        _sum_floats(op, weights, address_of(op.x, first), count, sums)
    width = min(PANEL, op.out.width - column)
    scale, bias = row_of(op.scale, 0, column), row_of(op.bias, 0, column)
    for row in range(count):
        y = floats(sums + 4 * row * PANEL)
        if op.scale.at:
            for i in range(width):
                y[i] *= scale[i]
        if op.bias.at:
            for i in range(width):
                y[i] += bias[i]
        put(y, row_of(op.out, first + row, column), width, op.add)


@kernel
def _sum_floats(op: Any, weights: int, x: int, count: int, y: int) -> None:
    inputs = op.x.width
    run = RUN if op.weight.size == 4 else inputs
    for done in range(0, inputs, run):
        part, length = weights + done * PANEL * op.weight.size, min(run, inputs - done)
        sums = y + 4 * count * PANEL if done else y
        following = part + lookahead(count, length * PANEL * op.weight.size)
        invoke(op.loop, (count, part, length, x + 4 * done, op.x.stride, sums, PANEL, following))
        if done:
            put(floats(sums), floats(y), count * PANEL, True)


def quantize(op: Any, task: Task) -> None:
    """It writes the first group of every row, then the second, and so on."""
    x, out = address_of(op.x, task.number), op.out.at + 4 * QUANTIZED * task.number
    whole, rest = divmod(op.x.width, GROUP)
    for group in range(whole):
        source = integers(op.order.at)[group] if op.order.at else group
        quantize_group(x + 4 * GROUP * source, out)
        out += 4 * QUANTIZED * task.total
    if rest:
        last, padded = row_of(op.x, task.number, whole * GROUP), floats(task.scratch)
        for i in range(GROUP):
            padded[i] = last[i] if i < rest else 0
        quantize_group(task.scratch, out)
