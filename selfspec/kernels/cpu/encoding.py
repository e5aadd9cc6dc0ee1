"""Ops as records that compiled code can read.

A record has the fields of every kind of op. Those that its op lacks are zero, and may be read.
"""

import dataclasses
from collections.abc import Sequence
from struct import Struct
from typing import get_args

import numpy as np
import torch
from torch import Tensor

from selfspec.kernels.cpu import tile
from selfspec.kernels.ops import Op

CODES = {op: code for code, op in enumerate(get_args(Op))}
KINDS = {
    torch.float32: tile.FP32,
    torch.bfloat16: tile.BF16,
    torch.float16: tile.FP16,
    torch.int8: tile.INT8,
}

# A tensor's address (0 for None), the stride and length of its first axis, its width and dtype.
VIEW = np.dtype([(name, np.int64) for name in ("at", "stride", "height", "width", "kind")])
_SCALARS = {int: np.int64, bool: np.int64, float: np.float32}
_FIELDS = {f.name: _SCALARS.get(f.type, VIEW) for op in CODES for f in dataclasses.fields(op)}  # type: ignore[arg-type]
RECORD = np.dtype([("code", np.int64), *_FIELDS.items()], align=True)

# Filling a NumPy record field by field is several times slower than packing its bytes.
_INTEGER, _FLOAT, _VIEW = Struct("q"), Struct("f"), Struct("5q")
_LAYOUTS = {
    name: ({"i": _INTEGER, "f": _FLOAT, "V": _VIEW}[kind.kind], offset)
    for name, (kind, offset, *_) in (RECORD.fields or {}).items()
}


def encode(ops: Sequence[Op]) -> np.ndarray:
    """The records hold bare addresses: keep `ops` for as long as you keep them."""
    records = bytearray(len(ops) * RECORD.itemsize)
    for index, op in enumerate(ops):
        start = index * RECORD.itemsize
        _INTEGER.pack_into(records, start, CODES[type(op)])
        for name, value in vars(op).items():
            if value is not None:
                layout, offset = _LAYOUTS[name]
                values = _view(value) if layout is _VIEW else (value,)
                layout.pack_into(records, start + offset, *values)
    return np.frombuffer(records, RECORD)


def _view(x: Tensor) -> tuple[int, ...]:
    if not x.is_cpu or (x.stride(-1) != 1 and x.shape[-1] != 1):
        raise ValueError("the CPU kernels need contiguous rows in main memory")
    width = x.shape[2] if x.ndim == 4 else x.shape[-1]  # A cache's last axis is the panel's.
    return x.data_ptr(), x.stride(0), x.shape[0], width, KINDS[x.dtype]
