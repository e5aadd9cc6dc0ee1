"""Attention as two products, with the cache laid out as panels.

Keys are [head, slot // PANEL, width, PANEL] and values are [head, width // PANEL, slot, PANEL].
Provisional row i lives in slot base + i. A row gives weight zero to other branches' slots, and
adding zero changes no bits, so it sums the same terms in the same order as it would alone.
"""

import math
from typing import Any

from llvmlite import ir
from numba import types
from numpy import float32, int64

from selfspec.kernels.cpu.llvm import F32, instruction
from selfspec.kernels.cpu.machine import PANEL, READS_FP16, TILE
from selfspec.kernels.cpu.primitives import floats, integers, invoke, kernel, row_of
from selfspec.kernels.cpu.rounding import LARGEST_FP16
from selfspec.kernels.cpu.softmax import exponentiate
from selfspec.kernels.cpu.tile import AHEAD, lookahead
from selfspec.kernels.cpu.tree import Task, depth, retrace, trace
from selfspec.kernels.rows import MAX_ROWS

QUERIES = 4 * TILE  # The most in one task. They share a reading of their head's cache.
SHORT = 128 << 10  # Bytes. A panel of values up to this size is prefetched whole, one ahead.
PAD = 16  # Floats between two queries' scores, which keeps them in different sets of the cache.


@instruction(types.void(types.int64, types.float32))
def _write_fp16(b: Any, address: Any, x: Any) -> None:
    """Too large a value becomes the largest. Without the instruction there is no such cache."""
    for order, limit in (">", F32(LARGEST_FP16)), ("<", F32(-LARGEST_FP16)):
        x = b.select(b.fcmp_ordered(order, x, limit), limit, x)
    if READS_FP16:
        b.store(b.fptrunc(x, ir.HalfType()), b.inttoptr(address, ir.HalfType().as_pointer()))


@instruction(types.float32(types.int64))
def _read_fp16(b: Any, address: Any) -> Any:
    return b.fpext(b.load(b.inttoptr(address, ir.HalfType().as_pointer())), F32)


@kernel
def _write(size: int, x: Any, target: int, count: int, stride: int) -> None:
    if size == 2:
        for i in range(count):
            _write_fp16(target + 2 * i * stride, x[i])
    else:
        for i in range(count):
            floats(target)[i * stride] = x[i]


@kernel
def _move(size: int, source: int, target: int, count: int, stride: int) -> None:
    for at in range(0, count * stride, stride):
        if size == 2:
            _write_fp16(target + 2 * at, _read_fp16(source + 2 * at))
        else:
            floats(target)[at] = floats(source)[at]


@kernel
def _base(op: Any, rows: Any) -> int:
    """The slot of the first provisional row."""
    return int(rows.base - rows.dropped if op.slides else rows.base)


@kernel
def _key(op: Any, head: int, slot: int) -> int:
    """The address of a key, whose elements lie PANEL apart."""
    panel = slot // PANEL * op.keys.width * PANEL
    return int(op.keys.at + op.keys.size * (head * op.keys.stride + panel + slot % PANEL))


@kernel
def _value(op: Any, head: int, slot: int, column: int) -> int:
    """The address of PANEL elements of a value; `column` is a multiple of PANEL."""
    panel = column * op.values.width
    return int(op.values.at + op.keys.size * (head * op.values.stride + panel + slot * PANEL))


def store(op: Any, task: Task) -> None:
    rows, head = task.rows, task.number
    key_width, value_width = op.k.width // op.heads, op.v.width // op.heads
    for row in range(rows.count):
        slot = _base(op, rows) + rows.first + row
        k = row_of(op.k, row, head * key_width)
        _write(op.keys.size, k, _key(op, head, slot), key_width, int64(PANEL))
        for column in range(0, value_width, PANEL):
            v, count = row_of(op.v, row, head * value_width + column), value_width - column
            _write(op.keys.size, v, _value(op, head, slot, column), min(PANEL, count), int64(1))


def keep_cache(op: Any, task: Task) -> None:
    rows, head, path = task.rows, task.number, integers(task.scratch)
    for place in range(trace(rows, rows.count - 1, path)):
        old, new = _base(op, rows) + path[place], _base(op, rows) + place
        if old == new:
            continue
        _move(op.keys.size, _key(op, head, old), _key(op, head, new), op.keys.width, int64(PANEL))
        for column in range(0, op.values.stride // op.values.width, PANEL):
            source, target = _value(op, head, old, column), _value(op, head, new, column)
            _move(op.keys.size, source, target, int64(PANEL), int64(1))


@kernel
def _weigh(
    op: Any, base: int, address: int, low: int, high: int, path: Any, length: int
) -> float32:
    """Turns one query's scores for slots [low, high) into weights, and returns their sum."""
    scores, unmoved = floats(address), length
    while unmoved and path[unmoved - 1] != unmoved - 1:
        unmoved -= 1
    for place in range(unmoved, length):  # Close the gaps, so that the sum runs as in a chain.
        scores[base + place] = scores[base + path[place]]
    end = base + length
    start = max(0, end - op.window) if op.window else 0
    divisor = exponentiate(address + 4 * start, end - start, op.sink)
    for slot in range(low, start):
        scores[slot] = 0
    for slot in range(end, high):
        scores[slot] = 0
    for place in range(length - 1, unmoved - 1, -1):
        scores[base + path[place]], scores[base + place] = scores[base + place], 0
    return divisor


def workspace(key_width: int) -> int:
    """A task's floats, beside the scores: a path, sums, padding, queries and divisors."""
    return 2 * MAX_ROWS + QUERIES * (PANEL + (PANEL + PAD) + key_width + 1)


@kernel
def count_tasks(op: Any, rows: Any, threads: int) -> int:
    """A multiple of `threads`, so that an odd number of heads leaves none of them idle."""
    most = threads * QUERIES
    return int((op.heads * rows.count * op.group + most - 1) // most * threads)


def attend(op: Any, task: Task) -> None:
    """An equal share of all the heads' queries."""
    each = task.rows.count * op.group
    at = op.heads * each * task.number // task.total
    end = op.heads * each * (task.number + 1) // task.total
    while at < end:
        head, start = divmod(at, each)
        count = min(end - at, each - start)
        _attend_head(op, task.rows, head, start, count, task.scratch)
        at += count


@kernel
def _attend_head(op: Any, rows: Any, head: int, start: int, count: int, scratch: int) -> None:
    """All the queries take each panel in turn, so their arithmetic overlaps the next's reading."""
    key_width, value_width = op.keys.width, op.out.width // (op.heads * op.group)
    high = _base(op, rows) + rows.first + (start + count - 1) // op.group + 1
    low = max(0, _base(op, rows) + 1 - op.window) // PANEL * PANEL if op.window else 0
    stride = (high // PANEL + 1) * PANEL + PAD

    path, sums = integers(scratch), scratch + 8 * MAX_ROWS
    scores = sums + 4 * QUERIES * PANEL
    queries = scores + 4 * count * stride
    divisors = floats(queries + 4 * count * key_width)
    for j in range(count):
        row, member = divmod(start + j, op.group)
        q = row_of(op.q, row, (head * op.group + member) * key_width)
        query, factor = floats(queries + 4 * j * key_width), op.factor
        if op.period:
            periods = (rows.base + depth(rows, rows.first + row)) // op.period
            factor *= float32(1 + op.growth * math.log1p(periods))
        for i in range(key_width):
            query[i] = q[i] * factor
    for slot in range(low, high, PANEL):
        keys, ahead = _key(op, head, slot), _after_keys(op, head, slot, low, high)
        invoke(
            op.loop, (count, keys, key_width, queries, key_width, scores + 4 * slot, stride, ahead)
        )
    length = 0
    for j in range(count):
        length = retrace(rows, rows.first + (start + j) // op.group, path, length)
        divisors[j] = _weigh(op, _base(op, rows), scores + 4 * j * stride, low, high, path, length)
    for column in range(0, value_width, PANEL):
        values = _value(op, head, low, column)
        ahead = _after_values(op, head, column, low, high, count)
        invoke(op.loop, (count, values, high - low, scores + 4 * low, stride, sums, PANEL, ahead))
        for j in range(count):
            row, member = divmod(start + j, op.group)
            out = row_of(op.out, row, (head * op.group + member) * value_width + column)
            y, divisor = floats(sums + 4 * j * PANEL), divisors[j]
            for i in range(min(PANEL, value_width - column)):
                out[i] = y[i] / divisor


@kernel
def _after_keys(op: Any, head: int, slot: int, low: int, high: int) -> int:
    """What to prefetch with those at `slot`. After the last key come the values."""
    size = (high - low) * PANEL * op.keys.size
    ahead = _key(op, head, slot) + (size if size <= SHORT else AHEAD)
    end = _key(op, head, -(-high // PANEL) * PANEL)
    return int(ahead if ahead < end else _value(op, head, low, int64(0)) + ahead - end)


@kernel
def _after_values(op: Any, head: int, column: int, low: int, high: int, queries: int) -> int:
    size = (high - low) * PANEL * op.keys.size
    if size > SHORT:
        return int(_value(op, head, low, column) + lookahead(queries, size))
    if (column + PANEL) * op.values.width < op.values.stride:
        return int(_value(op, head, low, column + PANEL))
    return int(_key(op, head + 1, low))
