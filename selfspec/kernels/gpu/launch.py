"""From an op to launches of kernels, whose arguments are the same in every call.

Only the first axis of a grid depends on the rows, and a kernel's code never does. That, and sums
whose order depends on nothing but the row's own position, make the kernels row-invariant.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import singledispatch
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from selfspec.kernels.backend import Backend
from selfspec.kernels.gpu.frame import FrameBuffer
from selfspec.kernels.ops import Slot
from selfspec.kernels.rows import Memory

DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}
TILE_ROWS = tl.constexpr(16)  # Of a product. No tensor core takes fewer.
COLUMNS = tl.constexpr(512)  # That one program takes, where they do not depend on each other.


class View(NamedTuple):
    """Rows at a fixed address."""

    start: Tensor
    stride: int


class Place(NamedTuple):
    """Rows in a text's memory. Each row of a call has its own text's address."""

    addresses: Tensor
    stride: int


def view(x: Tensor | None) -> View | None:
    return None if x is None else View(x, x.stride(0))


@triton.jit
def locate(place: Place, row: tl.tensor, DTYPE: tl.constexpr = tl.float32) -> tl.tensor:
    return tl.load(place.addresses + row).to(tl.pointer_type(DTYPE))


@triton.jit
def columns(width: int) -> tuple[tl.tensor, tl.tensor]:
    """The program's own, and which of them exist."""
    own = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    return own, own < width


@triton.jit
def write(target: tl.tensor, y: tl.tensor, inside: tl.tensor, ADD: tl.constexpr) -> None:
    if ADD:
        y += tl.load(target, inside, 0.0)
    tl.debug_barrier()  # It may be in place, and several threads may have had to read one value.
    tl.store(target, y, inside)


def across(width: int) -> tuple[int]:
    """The grid for `columns`."""
    return (triton.cdiv(width, COLUMNS.value),)


class Launch:
    """On the grid's first axis, there are `each` programs for every `tile` rows. `rest` follows."""

    def __init__(
        self, kernel: Any, rest: tuple[int, ...], *args: Any, each: int = 1, tile: int = 1,
        **named: Any,
    ) -> None:  # fmt: skip
        self.kernel, self.rest, self.args, self.named = kernel, rest, args, named
        self.each, self.tile = each, tile

    def __call__(self, rows: int) -> None:
        grid = triton.cdiv(rows, self.tile) * self.each, *self.rest
        self.kernel[grid](*self.args, **self.named)


@dataclass
class Setting:
    """What an op's launches are made for. Every text's memory has the widths of `example`."""

    backend: Backend
    buffer: FrameBuffer
    example: Memory

    def __post_init__(self) -> None:
        self.frame = self.buffer.frame

    def array(self, slot: Slot) -> Tensor:
        array: Tensor = slot.of(self.example)
        return array

    def place(self, slot: Slot) -> Place:
        return Place(self.buffer.addresses(slot), self.array(slot).stride(0))

    def dtype(self, slot: Slot) -> tl.dtype:
        return DTYPES[self.array(slot).dtype]


Launches = Iterator[Launch]


@singledispatch
def launches(op: object, setting: Setting) -> Launches:
    raise NotImplementedError(op)
