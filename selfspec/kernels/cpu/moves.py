"""Ops that only move rows about. See `ops` for what each does."""

from typing import Any

from llvmlite import ir
from numba import types
from numpy import float32

from selfspec.kernels.cpu.codes import dequantize_group
from selfspec.kernels.cpu.dense import emit
from selfspec.kernels.cpu.llvm import F32, I32, instruction
from selfspec.kernels.cpu.machine import LANES, PANEL
from selfspec.kernels.cpu.primitives import floats, integers, kernel, row_of
from selfspec.kernels.cpu.tile import BF16, FP16
from selfspec.kernels.cpu.tree import depth, trace
from selfspec.kernels.rounded import GROUP


@instruction(types.float32(types.int64))
def _read_bf16(b: Any, address: Any) -> Any:
    bits = b.load(b.inttoptr(address, ir.IntType(16).as_pointer()))
    return b.bitcast(b.shl(b.zext(bits, I32), I32(16)), F32)


@instruction(types.float32(types.int64))
def read_fp16(b: Any, address: Any) -> Any:
    return b.fpext(b.load(b.inttoptr(address, ir.HalfType().as_pointer())), F32)


@kernel
def embed(op: Any, rows: Any, row: int, scratch: int) -> None:
    index = integers(rows.tokens)[rows.first + row]
    if op.by_position:
        index = rows.base + depth(rows, rows.first + row)
    lane, out = index % PANEL, row_of(op.out, row, 0)
    if op.weight.kind == BF16:
        lane = lane % LANES * 2 + lane // LANES
    for i in range(op.out.width):
        at = index // PANEL * op.weight.stride + i * PANEL + lane
        if op.format:
            if i % GROUP == 0:
                panel = op.weight.at + index // PANEL * op.weight.stride * 4
                dequantize_group(op.format, panel, i // GROUP, scratch)
            value = floats(scratch)[i % GROUP * PANEL + lane]
        elif op.weight.kind == BF16:
            value = _read_bf16(op.weight.at + 2 * at)
        elif op.weight.kind == FP16:
            value = read_fp16(op.weight.at + 2 * at)
        else:
            value = floats(op.weight.at)[at]
        out[i] = value * op.factor + (out[i] if op.by_position else float32(0))


@kernel
def copy(op: Any, row: int, target: int) -> None:
    emit(row_of(op.x, row, 0), row_of(op.out, target, 0), op.x.width, op.add)


@kernel
def read(op: Any, rows: Any, row: int) -> None:
    slot = rows.base + (integers(rows.parents)[rows.first + row] if op.late else rows.first + row)
    x, out = row_of(op.x, slot, 0), row_of(op.out, row, 0)
    for i in range(op.x.width):
        out[i] = x[i] if slot >= 0 else 0


@kernel
def keep_rows(op: Any, rows: Any, scratch: int) -> None:
    path = integers(scratch)
    for place in range(trace(rows, rows.count - 1, path)):
        if path[place] != place:
            old, new = row_of(op.x, rows.base + path[place], 0), row_of(op.x, rows.base + place, 0)
            emit(old, new, op.x.width, op.add)
