"""All that differs between two calls of a program, as one array that kernels read on the device.

Rows of a text of which each is the child of the one before make a *run*. A prompt's chunk is one
run, and a tree is a few. The rows of a run share the path of its last, so a kernel can take them
together.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from selfspec.kernels.ops import Slot
from selfspec.kernels.rows import MAX_ROWS, Batch, Memory, Rows, spans

PATH_STRIDE = tl.constexpr(MAX_ROWS)


class Frame(NamedTuple):
    """Each field has an int64 for each row of the call."""

    rows: Tensor  # How many the call has.
    token: Tensor
    base: Tensor  # Its text's committed positions.
    depth: Tensor  # So its position is base + depth.
    number: Tensor  # Among its text's provisional rows.
    parent: Tensor
    dropped: Tensor
    long: Tensor
    last: Tensor  # Whether it is its text's last row.
    before: Tensor  # The rows of its run that come before it.
    left: Tensor  # The others, with itself.
    path: Tensor  # Here it has PATH_STRIDE bytes: the number of its ancestor at each depth.


NUMBERS = len(Frame._fields) - 1
ADDRESSES = NUMBERS + MAX_ROWS // 8  # After the paths, a line for each slot.


class FrameBuffer:
    def __init__(self, slots: Sequence[Slot], device: torch.device) -> None:
        self.slots = slots
        self.lines = torch.zeros(ADDRESSES + len(slots), MAX_ROWS, dtype=torch.int64, device=device)
        self.frame = Frame._make([*self.lines[:NUMBERS], self.lines[NUMBERS:].view(torch.uint8)])

    def addresses(self, slot: Slot) -> Tensor:
        """For each row, where its text has that slot."""
        return self.lines[ADDRESSES + self.slots.index(slot)]

    def send(self, batch: Batch) -> None:
        """Writes the frame, with no wait. torch reuses pinned memory only once it has been read."""
        shape, pinned = self.lines.shape, self.lines.is_cuda
        staged = torch.empty(shape, dtype=torch.int64, device="cpu", pin_memory=pinned)
        lines, paths, places = staged.numpy(), bytearray(), spans(batch)
        for rows, own in zip(batch, places, strict=True):
            ancestors = _paths(rows.parents)
            lines[1:NUMBERS, own] = _numbers(rows, ancestors)
            lines[ADDRESSES:, own] = self._locate(rows.memory)
            paths += b"".join(x.ljust(MAX_ROWS, b"\0") for x in ancestors[rows.first :])
        lines[0] = places[-1].stop
        lines[NUMBERS:].view(np.uint8).reshape(-1)[: len(paths)] = paths
        self.lines.copy_(staged, non_blocking=True)

    def _locate(self, memory: Memory) -> np.ndarray:
        if self not in memory.addresses:
            found = [slot.of(memory).data_ptr() for slot in self.slots]
            memory.addresses[self] = np.array(found, np.int64)[:, None]
        return np.asarray(memory.addresses[self])


def _paths(parents: Sequence[int]) -> list[bytes]:
    paths: list[bytes] = []
    for row, parent in enumerate(parents):
        paths.append((paths[parent] if parent >= 0 else b"") + bytes([row]))
    return paths


def _numbers(rows: Rows, paths: list[bytes]) -> list[Sequence[int]]:
    """The fields from `token` to `left`."""
    count, first, parents = rows.count, rows.first, rows.parents[rows.first :]
    before, left = [0] * count, [1] * count
    for i in range(1, count):
        if parents[i] == first + i - 1:
            before[i] = before[i - 1] + 1
    for i in reversed(range(1, count)):
        if before[i]:
            left[i - 1] = left[i] + 1
    return [
        rows.tokens[first:] or [0] * count,
        [rows.base] * count,
        [len(path) - 1 for path in paths[first:]],
        range(first, first + count),
        parents,
        [rows.dropped] * count,
        [rows.long] * count,
        [0] * (count - 1) + [1],
        before,
        left,
    ]
