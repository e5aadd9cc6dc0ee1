"""Ops and batches as records that compiled code can read.

A record has the fields of every kind of op. Those that its op lacks are zero, and may be read.
`perform`, `loop` and `unpack` are the addresses of its `routines`.
"""

import dataclasses
from collections.abc import Callable, Sequence
from struct import Struct
from typing import Any, get_args

import numpy as np

from selfspec.kernels import ops
from selfspec.kernels.cpu.tree import FIELDS
from selfspec.kernels.rows import Batch

CODES = {op: code for code, op in enumerate(get_args(ops.Op))}

# An array's address (0 for None), the stride and length of its first axis, its width and item size.
# `source` is FIXED, or tells how the view changes from text to text: BUFFER, or SLOT + its number.
VIEW = np.dtype([(x, np.int64) for x in ("at", "stride", "height", "width", "size", "source")])
FIXED, BUFFER, SLOT = range(3)
_SCALARS = {int: np.int64, bool: np.int64, float: np.float32}
_FIELDS = {f.name: _SCALARS.get(f.type, VIEW) for op in CODES for f in dataclasses.fields(op)}  # type: ignore[arg-type]
VIEWS = sum(kind is VIEW for kind in _FIELDS.values())  # They come first in a record.
RECORD = np.dtype(
    [
        *sorted(_FIELDS.items(), key=lambda field: field[1] is not VIEW),
        *((name, np.int64) for name in ("code", "per_text", "perform", "loop", "unpack")),
    ],
    align=True,
)

# Filling a NumPy record field by field is several times slower than packing its bytes.
_INTEGER, _FLOAT, _VIEW = Struct("q"), Struct("f"), Struct("6q")
_LAYOUTS = {
    name: ({"i": _INTEGER, "f": _FLOAT, "V": _VIEW}[kind.kind], offset)
    for name, (kind, offset, *_) in (RECORD.fields or {}).items()
}


def encode(
    steps: Sequence[ops.Op], link: Callable[[ops.Op], dict[str, int]]
) -> tuple[np.ndarray, list[ops.Slot]]:
    """The records, and the slots that they number. Records hold bare addresses: keep `steps`."""
    records, slots = bytearray(len(steps) * RECORD.itemsize), dict[ops.Slot, int]()
    for index, op in enumerate(steps):
        given: dict[str, Any] = {"code": CODES[type(op)], "per_text": isinstance(op, ops.PerText)}
        given |= link(op)
        for name, value in (given | vars(op)).items():
            if value is None:
                continue
            layout, offset = _LAYOUTS[name]
            values: tuple[Any, ...] = (value,)
            if isinstance(value, ops.Slot):
                values = 0, 0, 0, 0, 0, SLOT + slots.setdefault(value, len(slots))
            elif layout is _VIEW:
                values = view(value, BUFFER if name in ops.buffers(op) else FIXED)
            layout.pack_into(records, index * RECORD.itemsize + offset, *values)
    return np.frombuffer(records, RECORD), list(slots)


def view(x: np.ndarray, source: int = FIXED) -> tuple[int, ...]:
    if x.strides[-1] != x.itemsize and x.shape[-1] != 1 and x.size:
        raise ValueError("the CPU kernels need contiguous rows")
    width = x.shape[2] if x.ndim == 4 else x.shape[-1]  # A cache's last axis is the panel's.
    return x.ctypes.data, x.strides[0] // x.itemsize, len(x), width, x.itemsize, source


def encode_batch(batch: Batch, tables: Sequence[int]) -> np.ndarray:
    """A `tree.RawRows` for each text, then the texts' parents and tokens.

    Their addresses count from the start of this array. `tables` locates each text's slots.
    """
    heads, tails, start = list[int](), list[int](), 0
    for rows, table in zip(batch, tables, strict=True):
        parents = 8 * (FIELDS * len(batch) + len(tails))
        tokens = parents + 8 * len(rows.parents)
        heads += rows.base, rows.first, rows.count, parents, tokens, start, table
        heads += rows.dropped, rows.long
        tails += *rows.parents, *rows.tokens
        start += rows.count
    return np.array(heads + tails, np.int64)
