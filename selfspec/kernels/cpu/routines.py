"""Which routines run an op. A process compiles only those that its model needs."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numba import from_dtype, typeof

from selfspec.kernels import ops
from selfspec.kernels.bf16 import BF16
from selfspec.kernels.cpu import attention, dense, experts, moves, products, recurrent, tile
from selfspec.kernels.cpu.codes import unpack_integers
from selfspec.kernels.cpu.compiling import inner_loop, routine
from selfspec.kernels.cpu.encoding import RECORD
from selfspec.kernels.cpu.file_blocks import pack_blocks
from selfspec.kernels.cpu.integer_tile import integer_tile
from selfspec.kernels.cpu.rounding import round_group, round_panel
from selfspec.kernels.cpu.transpose import pack_floats
from selfspec.kernels.cpu.tree import FIELDS, RawRows, Task

PERFORMERS: dict[type, Callable[[Any, Task], None]] = {
    ops.MatMul: products.matmul,
    ops.Quantize: products.quantize,
    ops.Round: round_panel,
    ops.Pack: moves.pack,
    ops.Norm: dense.norm,
    ops.Activate: dense.activate,
    ops.Angles: dense.angles,
    ops.Rotate: dense.rotate,
    ops.Scale: dense.scale,
    ops.Clear: dense.clear,
    ops.Embed: moves.embed,
    ops.Write: moves.write,
    ops.Read: moves.read,
    ops.Copy: moves.copy,
    ops.KeepRows: moves.keep_rows,
    ops.Store: attention.store,
    ops.Attend: attention.attend,
    ops.KeepCache: attention.keep_cache,
    ops.Pick: experts.pick,
    ops.Scatter: experts.scatter,
    ops.Combine: experts.combine,
    ops.Convolve: recurrent.convolve,
    ops.KeepWindow: recurrent.keep_window,
    ops.Scan: recurrent.scan,
    ops.KeepScan: recurrent.keep_scan,
}
KINDS = {np.dtype(np.float32): tile.FP32, BF16: tile.BF16, np.dtype(np.float16): tile.FP16}
loop = cache(inner_loop)


@cache
def performer(kind: type) -> int:
    task = Task(0, 0, 0, RawRows(*[0] * FIELDS))
    return routine(PERFORMERS[kind], from_dtype(RECORD), typeof(task))


def link(op: ops.Op) -> dict[str, int]:
    """The addresses for its record: of what performs a task, and of the loops that this calls."""
    kind: type = type(op)
    found = {"perform": performer(kind)}
    if isinstance(op, ops.Attend):
        found["loop"] = loop(tile.float_tile, tile.FP16 if op.half else tile.FP32)
    if isinstance(op, ops.MatMul):
        found["loop"] = _for_weight(op, tile.float_tile, integer_tile)
    if isinstance(op, ops.Pack):
        found["loop"] = _for_weight(op, pack_floats, pack_blocks)
    if isinstance(op, ops.Round):
        found["loop"] = loop(round_group, op.bits)
    if isinstance(op, ops.Round | ops.Embed):
        found["unpack"] = _for_weight(op, tile.unpack_floats, unpack_integers)
    return found


def _for_weight(op: Any, floats: Any, integers: Any) -> int:
    return loop(integers, op.format) if op.format else loop(floats, KINDS[op.weight.dtype])
