"""Writes rows of floats into a panel. Every start does this to the whole model."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from selfspec.kernels.cpu.llvm import I32, I64
from selfspec.kernels.cpu.machine import PANEL
from selfspec.kernels.cpu.tile import SIZES, outputs_by_lane


def pack_floats(kind: int, b: Any, source: Any, inputs: Any, target: Any) -> None:
    """From [PANEL, inputs], a square at a time."""
    weight = ir.IntType(8 * SIZES[kind])
    source, target = (b.inttoptr(address, weight.as_pointer()) for address in (source, target))
    rows = [b.gep(source, [b.mul(inputs, I64(output))]) for output in outputs_by_lane(kind)]
    vectors, squared = ir.VectorType(weight, PANEL).as_pointer(), b.and_(inputs, I64(-PANEL))
    with cgutils.for_range_slice(b, I64(0), squared, I64(PANEL)) as (first, _):
        square = [b.load(b.bitcast(b.gep(row, [first]), vectors), align=1) for row in rows]
        for i, vector in enumerate(_transposed(b, square)):
            b.store(vector, b.gep(b.bitcast(target, vectors), [b.add(first, I64(i))]), align=1)
    with cgutils.for_range_slice(b, squared, inputs, I64(1)) as (index, _):
        for lane, row in enumerate(rows):
            place = b.add(b.mul(index, I64(PANEL)), I64(lane))
            b.store(b.load(b.gep(row, [index]), align=1), b.gep(target, [place]))


def _transposed(b: Any, rows: list[Any]) -> list[Any]:
    half = PANEL // 2
    zips = [
        ir.VectorType(I32, PANEL)([first + i // 2 + i % 2 * PANEL for i in range(PANEL)])
        for first in (0, half)
    ]
    for _ in range(half.bit_length()):  # So many perfect shuffles make a transpose.
        rows = [b.shuffle_vector(rows[i], rows[half + i], z) for i in range(half) for z in zips]
    return rows
