"""Ops that only move rows about. See `ops` for what each does."""

from typing import Any

from numpy import float32

from selfspec.kernels.cpu.machine import PANEL
from selfspec.kernels.cpu.primitives import address_of, floats, integers, invoke, put, row_of
from selfspec.kernels.cpu.tree import Task, depth, trace
from selfspec.kernels.rounded import GROUP


def embed(op: Any, task: Task) -> None:
    row = task.rows.first + task.number
    index = integers(task.rows.tokens)[row]
    if op.by_position:
        index = task.rows.base + depth(task.rows, row)
    panel, group = address_of(op.weight, index // PANEL), floats(task.scratch)
    for start in range(0, op.out.width, GROUP):
        out, count = row_of(op.out, task.number, start), min(op.out.width - start, GROUP)
        invoke(op.unpack, (panel, start // GROUP, count, task.scratch))
        for i in range(count):
            value = group[i * PANEL + index % PANEL] * op.factor
            out[i] = value + (out[i] if op.by_position else float32(0))


def pack(op: Any, task: Task) -> None:
    rows = address_of(op.weight, task.number * PANEL)
    invoke(op.loop, (rows, op.weight.width, address_of(op.out, task.number)))


def write(op: Any, task: Task) -> None:
    slot = task.rows.base + task.rows.first + task.number
    put(row_of(op.x, task.number, 0), row_of(op.out, slot, 0), op.x.width, False)


def copy(op: Any, task: Task) -> None:
    slot = task.rows.first + task.number
    put(row_of(op.x, task.number, 0), row_of(op.out, slot, 0), op.x.width, False)


def read(op: Any, task: Task) -> None:
    row = task.rows.first + task.number
    slot = task.rows.base + (integers(task.rows.parents)[row] if op.late else row)
    x, out = row_of(op.x, slot, 0), row_of(op.out, task.number, 0)
    for i in range(op.x.width):
        out[i] = x[i] if slot >= 0 else 0


def keep_rows(op: Any, task: Task) -> None:
    rows, path = task.rows, integers(task.scratch)
    for place in range(trace(rows, rows.count - 1, path)):
        if path[place] != place:
            old, new = row_of(op.x, rows.base + path[place], 0), row_of(op.x, rows.base + place, 0)
            put(old, new, op.x.width, False)
