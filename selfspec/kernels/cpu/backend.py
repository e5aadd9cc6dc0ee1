"""The CPU backend: packs weights into panels and hands programs to the interpreter."""

import math
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import numba
import numpy as np

from selfspec.errors import SelfspecError
from selfspec.host.locks import Lock
from selfspec.host.system import default_threads
from selfspec.kernels.backend import Backend, Matrix, Program
from selfspec.kernels.bf16 import widen
from selfspec.kernels.cpu import attention, packing, precompile
from selfspec.kernels.cpu.encoding import RECORD, SLOT, VIEW, encode, encode_batch, view
from selfspec.kernels.cpu.interpreter import interpret, prepare
from selfspec.kernels.cpu.machine import PANEL, READS_FP16
from selfspec.kernels.cpu.routines import link
from selfspec.kernels.lowering import lowered
from selfspec.kernels.ops import Embed, Op, Pack, Quantize, Round
from selfspec.kernels.quantized import ROUNDED, Quantized
from selfspec.kernels.rows import MAX_ROWS, Batch, Memory, Rows, chain

MOST_THREADS: int = numba.config.NUMBA_NUM_THREADS
_LOCK = Lock()  # Numba's `workqueue` threading layer aborts on concurrent calls.
_forked = False


class CpuBackend(Backend):
    device, precision = "cpu", "float32"

    def __init__(self, threads: int | None = None) -> None:
        super().__init__()
        self.use_threads(threads)
        self._slabs = packing.Slabs()
        self._workspace = self._own = np.empty((0, 0), np.float32)
        with _LOCK:
            _start()

    def use_threads(self, threads: int | None) -> None:
        self.threads = min(threads or default_threads(), MOST_THREADS)

    def _pack(self, parts: Sequence[Any], lasting: bool) -> Matrix:
        outputs, inputs = sum(map(len, parts)), parts[0].shape[1]
        zeros = self._slabs.zeros if lasting else np.zeros
        if isinstance(first := parts[0], Quantized):
            panels = zeros(packing.integer_shape(outputs, inputs, first.format), np.uint32)
            self._fill(panels, [x.blocks for x in parts], first.format.block, first.format.number)
            return Matrix(panels, outputs, inputs, format=first.format.number, order=first.order)
        panels = zeros((-(-outputs // PANEL), inputs, PANEL), packing.narrowest(parts))
        self._fill(panels, parts, panels.dtype)
        return Matrix(panels, outputs, inputs)

    def _fill(self, panels: np.ndarray, parts: Sequence[Any], dtype: Any, format: int = 0) -> None:
        for rows in packing.whole_panels(parts, dtype):
            own, panels = np.split(panels, [len(rows) // PANEL])
            self._run_once([Pack(rows, format, own)], 0)

    def _round(
        self, matrix: Matrix, bits: int, importance: np.ndarray | None, stretch: np.ndarray | None
    ) -> np.ndarray:
        shape = packing.integer_shape(matrix.outputs, matrix.inputs, ROUNDED[bits])
        panels = self._slabs.zeros(shape, np.uint32)
        op = Round(matrix.packed, matrix.format, matrix.inputs, panels, bits, importance, stretch)
        self._run_once([op], 0)
        return panels

    def pack_draft(self, weight: np.ndarray, bits: int) -> Matrix:
        even = np.ones(weight.shape[1], np.float32)
        return self.round(self.pack([weight], lasting=False), bits, even)

    def unpack(self, matrix: Matrix, outputs: Sequence[int]) -> np.ndarray:
        outputs = [range(matrix.outputs)[x] for x in outputs]  # The kernel checks no index.
        out = np.empty((len(outputs), matrix.inputs), np.float32)
        self._run_once([Embed(out, matrix.packed, 1.0, format=matrix.format)], len(out), outputs)
        return out

    def cache(
        self, heads: int, key: int, value: int, capacity: int, half: bool = False
    ) -> tuple[Any, Any]:
        if half and not READS_FP16:
            raise SelfspecError("this processor has no instructions for a cache in fp16")
        dtype, last = (np.float16, PANEL // 2) if half else (np.float32, PANEL)
        return (
            self.zeros(heads, -(-capacity // PANEL), key, last).view(dtype),
            self.zeros(heads, -(-value // PANEL), capacity, last).view(dtype),
        )

    def cache_from(self, keys: Any, values: Any, start: int) -> tuple[Any, Any]:
        return keys[:, start // PANEL :], values[:, :, start:]

    def compile(self, steps: Sequence[Op]) -> Program:
        return _Compiled(self, lowered(steps, partial(self.scratch, "quantized")))

    def multiply(self, matrix: Matrix, x: np.ndarray) -> np.ndarray:
        matrix.note = matrix.note or _Product(self, matrix)
        out = np.empty((len(x), matrix.outputs), np.float32)
        for start in range(0, len(x), self.chunk):
            matrix.note(x[start : start + self.chunk], out[start:])
        return out

    def _run_once(self, steps: Sequence[Op], rows: int, tokens: Sequence[int] = ()) -> None:
        self.run(encode(steps, link)[0], encode_batch([Rows(0, chain(rows), 0, tokens)], [0]), 1, 0)

    def zeros(self, *shape: int) -> np.ndarray:
        size = math.prod(shape)
        spare = np.zeros(size + 16, np.float32)
        start = -spare.ctypes.data % 64 // 4  # A vector that straddles two cache lines is slow.
        return spare[start : start + size].reshape(shape)

    def indices(self, *shape: int) -> np.ndarray:
        return np.zeros(shape, np.int64)

    def vector(self, values: np.ndarray) -> np.ndarray:
        copy = self.zeros(*values.shape)
        copy[:] = widen(values)
        return copy

    def host(self, x: np.ndarray) -> np.ndarray:
        return x.copy()

    def run(self, records: np.ndarray, batch: np.ndarray, texts: int, floats: int) -> None:
        """A task may use `floats` of workspace, beside the little that any task needs."""
        floats += 2048 + 2 * MAX_ROWS * PANEL
        threads = 1 if _forked else self.threads
        with _LOCK, _using(threads) if 1 < threads < MOST_THREADS else nullcontext():
            if len(self._workspace) != threads or self._workspace.shape[1] < floats:
                self._own = np.zeros((threads, 2), RECORD)  # The second keeps threads apart.
                self._workspace = self.zeros(threads, floats // 8 * 16)
            interpret(records, self._own, batch, texts, self._workspace)


class _Compiled:
    def __init__(self, backend: CpuBackend, steps: Sequence[Op]) -> None:
        self.backend, self.steps = backend, steps  # The records point into the steps' arrays.
        self.records, self.slots = encode(steps, link)
        self.widest = int(self.records["x"]["width"].max(initial=0))

    def __call__(self, batch: Batch) -> None:
        tables, longest = [], 0
        for rows in batch:
            address, floats, _ = rows.memory.addresses.get(self) or self._locate(rows.memory)
            tables.append(address)
            longest = max(longest, rows.base + len(rows.parents))
        floats += attention.QUERIES * longest
        self.backend.run(self.records, encode_batch(batch, tables), len(batch), floats)

    def _locate(self, memory: Memory) -> tuple[int, int, np.ndarray]:
        """The address of the slots' views, the workspace that a task needs, and the views."""
        views = np.array([view(slot.of(memory)) for slot in self.slots], VIEW)

        def most(field: str, measure: str) -> int:
            numbers = self.records[field]["source"]
            return int(views[measure][numbers[numbers >= SLOT] - SLOT].max(initial=0))

        # Beside attention's scores, a task holds a row, one head's state or attention's queries.
        queries = attention.workspace(most("keys", "width"))
        floats = max(self.widest, most("state", "stride"), queries)
        memory.addresses[self] = note = views.ctypes.data, floats, views
        return note


class _Product:
    """One product, encoded once. A call points it at the array that is to hold the result."""

    def __init__(self, backend: CpuBackend, matrix: Matrix) -> None:
        self.backend, self.x = backend, backend.scratch("multiplied", matrix.inputs)
        out = np.empty((2, matrix.outputs), np.float32)
        self.steps = lowered([matrix.matmul(self.x, out)], partial(backend.scratch, "quantized"))
        self.records = encode(self.steps, link)[0]
        self.outs = self.records["out"]["at"][int(isinstance(self.steps[0], Quantize)) :]
        self.offsets = self.outs - out.ctypes.data

    def __call__(self, x: np.ndarray, out: np.ndarray) -> None:
        self.x[: len(x)] = x
        self.outs[:] = self.offsets + out.__array_interface__["data"][0]  # `ctypes` is slower.
        self.backend.run(self.records, _one_text(len(x)), 1, 0)


@cache
def _one_text(rows: int) -> np.ndarray:
    return encode_batch([Rows(0, chain(rows))], [0])


@contextmanager
def _using(threads: int) -> Iterator[None]:
    theirs = numba.get_num_threads()
    numba.set_num_threads(threads)
    try:
        yield
    finally:
        numba.set_num_threads(theirs)


@cache
def _start() -> None:
    """Compiles the interpreter, or loads it from disk."""
    torch = sys.modules.get("torch")
    threads = torch and torch.get_num_threads()
    precompile.finish()
    prepare()
    if torch and torch.get_num_threads() != threads:  # Numba's threads reset the shared OpenMP.
        torch.set_num_threads(threads)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_use_one_thread)


def _use_one_thread() -> None:
    """OpenMP's threads do not survive a fork, and a child that waited for them would hang."""
    global _forked
    _forked = True
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
