"""Which tiles of the CPU kernels there are on this processor, and which a model has run."""

from collections.abc import Iterator, Sequence
from typing import TypeGuard

import numpy as np

from selfspec.kernels import ops
from selfspec.kernels.backend import Backend, Matrix, Program
from selfspec.kernels.cpu.integer_tile import INTEGER_TILE
from selfspec.kernels.cpu.machine import LANES, PANEL, TILE
from selfspec.kernels.cpu.routines import KINDS
from selfspec.kernels.quantized import GGUF_FORMATS, ROUNDED
from selfspec.kernels.rounded import GROUP
from selfspec.kernels.rows import MAX_ROWS, Batch

FLOATS = "fp32", "bf16", "fp16"  # In the order of `KINDS`.
INTEGERS = {x.number: f"{bits}-bit" for bits, x in ROUNDED.items()}
INTEGERS |= {x.number: name for name, x in GGUF_FORMATS.items()}


def row_tile(loop: str, rows: int) -> str:
    """Floats share the rows evenly among tiles. Integers put any partial tile first."""
    size = TILE if loop in FLOATS else INTEGER_TILE
    if rows <= size:
        return f"{loop}: {rows} rows"
    if loop in FLOATS:
        return f"{loop}: {'uneven' if rows % -(-rows // size) else 'even'} tiles"
    return f"{loop}: {(rows - 1) % size + 1} rows, then whole tiles"


LOOPS = *FLOATS, *INTEGERS.values()
TILES = {
    *(row_tile(loop, rows) for loop in LOOPS for rows in range(1, MAX_ROWS + 1)),
    *(f"{loop}: partial panel" for loop in LOOPS),
    *(f"{INTEGERS[x.number]}: partial group" for x in ROUNDED.values()),  # No file has one.
    *(f"sweep: {strip} strip" for strip in ("wide", "narrow", "single")),
}


class Tiles:
    """Watches a backend from now on. Experts are left out: only the kernel knows their rows."""

    def __init__(self, backend: Backend) -> None:
        self._rows, self._edges = set[tuple[frozenset[str], int]](), set[str]()
        compile, multiply = backend.compile, backend.multiply

        def compiling(steps: Sequence[ops.Op]) -> Program:
            program, edges = compile(steps), {edge for op in steps for edge in _edges(op)}
            loops = frozenset(_loop(op.format, op.weight) for op in steps if _is_dense(op))

            def running(batch: Batch) -> None:
                self._rows.add((loops, sum(len(rows.parents) for rows in batch)))
                self._edges |= edges
                program(batch)

            return running

        def multiplying(matrix: Matrix, x: np.ndarray) -> np.ndarray:
            loop = _loop(matrix.format, matrix.packed)
            self._rows.add((frozenset([loop]), min(len(x), MAX_ROWS)))
            self._edges.update(_partial(loop, matrix.outputs, matrix.inputs))
            return multiply(matrix, x)

        vars(backend).update(compile=compiling, multiply=multiplying)

    def seen(self) -> set[str]:
        by_rows = {row_tile(loop, rows) for loops, rows in self._rows for loop in loops}
        return (by_rows | self._edges) & TILES


def _is_dense(op: ops.Op) -> TypeGuard[ops.MatMul]:
    return isinstance(op, ops.MatMul) and op.groups is None


def _loop(format: int, weight: np.ndarray) -> str:
    return INTEGERS[format] if format else FLOATS[KINDS[weight.dtype]]


def _partial(loop: str, outputs: int, inputs: int) -> Iterator[str]:
    if outputs % PANEL:
        yield f"{loop}: partial panel"
    if inputs % GROUP:
        yield f"{loop}: partial group"


def _edges(op: ops.Op) -> Iterator[str]:
    """The tiles that an op's widths call for."""
    if _is_dense(op):
        yield from _partial(_loop(op.format, op.weight), op.out.shape[1], op.x.shape[1])
    if isinstance(op, ops.Scan):
        wide, rest = divmod(op.out.shape[1] // op.heads, 4 * LANES)
        strips = {"wide": wide, "narrow": rest // LANES, "single": rest % LANES}
        yield from (f"sweep: {strip} strip" for strip, count in strips.items() if count)
