"""Attention over a tree. A cache is [positions, width].

A row reads its keys by position, in blocks that begin at multiples of their size, and finds those
of its ancestors through its path. So its sums run in one order in a prompt, alone or in a tree.
The blocks are dealt in turn to a few programs, or *splits*, so that one row can keep many of the
GPU's processors busy. A second kernel merges them.
"""

from typing import NamedTuple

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
    launches,
    view,
)

SPLITS = tl.constexpr(8)
LOWEST = tl.constexpr(-1e30)  # Stands for the best score of no keys. Minus infinity would give NaN.
LEAST_TILE, MOST_VALUES, KEY_BYTES = 16, 128, 16 << 10  # A block of keys has about so many bytes.


class Shape(NamedTuple):
    """The queries of a tile are those of one key head, for some rows of a run."""

    group: tl.constexpr
    key: tl.constexpr  # The width of a head.
    value: tl.constexpr
    window: tl.constexpr
    queries: tl.constexpr  # From here on, the sides of tiles.
    positions: tl.constexpr
    key_columns: tl.constexpr
    value_columns: tl.constexpr  # A wider head has a program for each of its parts.


@triton.jit
def cache(place: Place, row: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """As `locate`. A cache is a whole array, and so is aligned, and can be read in vectors."""
    return tl.multiple_of(tl.load(place.addresses + row).to(tl.pointer_type(DTYPE)), 16)


@triton.jit
def oldest(position: tl.tensor, shape: Shape) -> tl.tensor:
    """The first position that a row attends to."""
    return tl.maximum(position + 1 - shape.window, 0) if shape.window else 0 * position


@triton.jit
def first_block(split: tl.tensor, position: tl.tensor, shape: Shape) -> tl.tensor:
    """Where the split's first block begins."""
    block = oldest(position, shape) // shape.positions
    return (block + (split + SPLITS - block % SPLITS) % SPLITS) * shape.positions


@triton.jit
def attend(
    frame: Frame, q: View, keys: Place, values: Place, sums: View, totals: View, factor: float,
    growth: float, shape: Shape, PERIOD: tl.constexpr, SLIDES: tl.constexpr, DTYPE: tl.constexpr,
) -> None:  # fmt: skip
    ROWS: tl.constexpr = shape.queries // shape.group
    PARTS: tl.constexpr = (shape.value + shape.value_columns - 1) // shape.value_columns
    row, split = tl.program_id(0), tl.program_id(2)
    if row >= tl.load(frame.rows) or tl.load(frame.before + row) % ROWS != 0:
        return
    base = tl.load(frame.base + row).to(tl.int32)
    rows = tl.minimum(tl.load(frame.left + row).to(tl.int32), ROWS)
    position = base + tl.load(frame.depth + row).to(tl.int32)
    begin, end = first_block(split, position, shape), position + rows
    if begin >= end:
        return

    head, part = tl.program_id(1) // PARTS, tl.program_id(1) % PARTS
    query = tl.arange(0, shape.queries)[:, None]
    later, own_head = query // shape.group, head * shape.group + query % shape.group
    key_column = tl.arange(0, shape.key_columns)[None, :]
    value_column = part * shape.value_columns + tl.arange(0, shape.value_columns)[None, :]
    source = q.start + (row + later) * q.stride + own_head * shape.key + key_column
    queries = tl.load(source, (later < rows) & (key_column < shape.key), 0.0)
    if PERIOD:
        queries *= 1 + growth * tl.log(((position + later) // PERIOD + 1).to(tl.float32))
    queries = queries.to(DTYPE)

    own_keys = cache(keys, row, DTYPE) + head * shape.key
    own_values = cache(values, row, DTYPE) + head * shape.value
    path = frame.path + (row + rows - 1) * PATH_STRIDE
    dropped = tl.load(frame.dropped + row) if SLIDES else 0
    least, own_least = oldest(position, shape), oldest(position + later, shape)
    best = tl.full([shape.queries, 1], LOWEST, tl.float32)
    total = tl.zeros([shape.queries, 1], tl.float32)
    mixed = tl.zeros([shape.queries, shape.value_columns], tl.float32)
    for start in range(begin, end, SPLITS * shape.positions):
        at = start + tl.arange(0, shape.positions)
        present = (at >= least) & (at < end)
        number = tl.load(path + at - base, present & (at >= base), 0).to(tl.int32)
        stored = (tl.where(at < base, at, base + number).to(tl.int64) - dropped)[:, None]
        wanted = present[:, None] & (key_column < shape.key)
        k = tl.load(own_keys + stored * keys.stride + key_column, wanted, 0.0)
        wanted = present[:, None] & (value_column < shape.value)
        v = tl.load(own_values + stored * values.stride + value_column, wanted, 0.0)

        scores = tl.dot(queries, tl.trans(k), input_precision="tf32x3") * factor
        seen = (at[None, :] >= own_least) & (at[None, :] <= position + later)
        scores = tl.where(seen, scores, -float("inf"))
        # A block that a query does not see leaves its sums as they are, to the bit.
        higher = tl.maximum(best, tl.max(scores, 1, keep_dims=True))
        weights, fade = tl.exp(scores - higher), tl.exp(best - higher)
        total = total * fade + tl.sum(weights, 1, keep_dims=True)
        mixed = tl.dot(weights.to(DTYPE), v, mixed * fade, input_precision="tf32x3")
        best = higher

    own = own_head * SPLITS + split
    target = sums.start + (row + later) * sums.stride + own * shape.value + value_column
    tl.store(target, mixed, (later < rows) & (value_column < shape.value))
    pair = totals.start + (row + later) * totals.stride + 2 * own
    tl.store(pair, best, (later < rows) & (part == 0))
    tl.store(pair + 1, total, (later < rows) & (part == 0))


@triton.jit
def merge(frame: Frame, sums: View, totals: View, out: View, sink: float, shape: Shape) -> None:
    row, head = tl.program_id(0), tl.program_id(1)
    if row >= tl.load(frame.rows):
        return
    position, split = tl.load(frame.base + row) + tl.load(frame.depth + row), tl.arange(0, SPLITS)
    own, used = head * SPLITS + split, first_block(split, position, shape) <= position
    column = tl.program_id(2) * shape.value_columns + tl.arange(0, shape.value_columns)
    pair = totals.start + row * totals.stride + 2 * own
    best, total = tl.load(pair, used, LOWEST), tl.load(pair + 1, used, 0.0)
    source = sums.start + row * sums.stride + own[:, None] * shape.value + column[None, :]
    mixed = tl.load(source, used[:, None] & (column < shape.value)[None, :], 0.0)
    top = tl.maximum(tl.max(best), sink)
    fade = tl.exp(best - top)
    y = tl.sum(mixed * fade[:, None], 0) / (tl.sum(total * fade) + tl.exp(sink - top))
    tl.store(out.start + row * out.stride + head * shape.value + column, y, column < shape.value)


@launches.register
def _attend(op: ops.Attend, setting: Setting) -> Launches:
    heads, itemsize = op.heads * op.group, setting.array(op.keys).itemsize
    key, value = op.q.shape[1] // heads, op.out.shape[1] // heads
    queries, key_columns, value_columns = map(_side, (op.group, key, min(value, MOST_VALUES)))
    positions = _side(min(64, KEY_BYTES // (itemsize * max(key_columns, value_columns))))
    sizes = op.group, key, value, op.window, queries, positions, key_columns, value_columns
    shape, parts = Shape._make(map(tl.constexpr, sizes)), triton.cdiv(value, value_columns)
    sums = view(setting.backend.scratch("split sums", heads * SPLITS.value * value))
    totals = view(setting.backend.scratch("split totals", heads * SPLITS.value * 2))
    yield Launch(
        attend, (op.heads * parts, SPLITS.value), setting.frame, view(op.q), setting.place(op.keys),
        setting.place(op.values), sums, totals, op.factor, op.growth, shape, op.period, op.slides,
        setting.dtype(op.keys), num_stages=1,
    )  # fmt: skip
    yield Launch(merge, (heads, parts), setting.frame, sums, totals, view(op.out), op.sink, shape)


def _side(size: int) -> int:
    return int(max(triton.next_power_of_2(size), LEAST_TILE))
