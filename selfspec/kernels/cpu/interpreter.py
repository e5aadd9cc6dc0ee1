"""Runs a whole list of ops in one compiled call, with one parallel region.

Each op is cut into tasks. A thread works through its own run of them, which keeps its reads
sequential, then takes what other threads have not begun. It moves on when all are done. No thread
waits for another to *arrive*, so a busy machine slows a call down but cannot stall it.
"""

from typing import Any

import numpy as np
from numba import float32, from_dtype, int64, prange
from numba.core.cpu_options import ParallelOptions

from selfspec.kernels import ops
from selfspec.kernels.cpu import attention, products
from selfspec.kernels.cpu.compiling import entry_point
from selfspec.kernels.cpu.encoding import BUFFER, CODES, RECORD, SLOT, VIEW, VIEWS
from selfspec.kernels.cpu.integer_tile import AHEAD
from selfspec.kernels.cpu.primitives import (
    acquire,
    address_of,
    fetch,
    fetch_add,
    integers,
    invoke,
    kernel,
    yield_thread,
)
from selfspec.kernels.cpu.tree import RawRows, Task, text_of

MATMUL, ATTEND = CODES[ops.MatMul], CODES[ops.Attend]
BY_PANEL = CODES[ops.Pack], CODES[ops.Round]
IN_ONE_TASK = CODES[ops.KeepWindow], CODES[ops.KeepRows], CODES[ops.Pick]
LINE = 64  # Each counter has a cache line to itself.
RECORD_BYTES, VIEW_BYTES = RECORD.itemsize, VIEW.itemsize


@kernel
def _tasks(op: Any, rows: Any, threads: int) -> Any:
    """It must not depend on any activations: a thread that comes late would read later ones."""
    if op.code == MATMUL:
        return products.count_tasks(op, rows)
    if op.code in BY_PANEL:
        return op.out.height
    if op.code == ATTEND:
        return attention.count_tasks(op, rows, threads)
    if op.code in IN_ONE_TASK:
        return 1
    return op.heads if op.heads else rows.count * max(op.each, 1)


@kernel
def _bind(shared: int, own: int, rows: Any) -> None:
    """Copies the record at `shared` to `own`, with its views set on one text's rows and memory."""
    source, target = integers(shared), integers(own)
    for i in range(RECORD_BYTES // 8):
        target[i] = source[i]
    for index in range(VIEWS):
        view = integers(own + index * VIEW_BYTES)  # at, stride, height, width, size, source
        if view[5] == BUFFER:
            view[0] += 4 * rows.start * view[1]
        elif view[5] >= SLOT:
            slot = integers(rows.slots + (view[5] - SLOT) * VIEW_BYTES)
            for i in range(5):
                view[i] = slot[i]


@kernel
def _fetch_weights(op: Any, me: int, threads: int) -> None:
    """Keeps the memory busy while a thread waits: it fetches the first that it will read."""
    if op.weight.at:
        fetch(address_of(op.weight, op.weight.height * me // threads), AHEAD)


@kernel
def _work(
    records: Any, own: Any, batch: int, texts: int, me: int, threads: int, counters: int,
    scratch: int,
) -> None:  # fmt: skip
    """`own` has room for one record, which is this thread's alone."""
    last = text_of(batch, texts - 1)
    everything = RawRows(0, 0, last.start + last.count, 0, 0, 0, 0, 0, 0)
    for index in range(len(records)):
        op, finished = records[index], counters + index * (threads + 1) * LINE
        tasks = done = 0
        fetch(_address(records) + (index + 2) * RECORD_BYTES, RECORD_BYTES)
        fetch(finished + (threads + 1 + me + 1) * LINE, LINE)  # Its counter in the next op.
        for text in range(texts if op.per_text else 1):
            tasks += _tasks(op, text_of(batch, text) if op.per_text else everything, threads)
        for turn in range(threads):
            owner = (me + turn) % threads
            claimed = finished + (owner + 1) * LINE
            start = owner * tasks // threads
            share = (owner + 1) * tasks // threads - start
            # The text that has the tasks from `low` to `high`. Claims only go up.
            rows, text, low, high = everything, 0, 0, 0 if op.per_text else tasks
            while acquire(claimed) < share:
                task = start + fetch_add(claimed, 1)
                if task >= start + share:
                    break
                if task >= high:
                    while task >= high:
                        rows, text = text_of(batch, text), text + 1
                        low, high = high, high + _tasks(op, rows, threads)
                    _bind(_address(records) + index * RECORD_BYTES, _address(own), rows)
                bound = own[0] if op.per_text else op
                invoke(op.perform, bound, Task(task - low, high - low, scratch, rows))
                done += 1
        if done:
            fetch_add(finished, done)
        if index + 1 < len(records):
            _fetch_weights(records[index + 1], me, threads)
        spins = 0
        while acquire(finished) < tasks:
            spins += 1
            if spins > 50_000:
                yield_thread()


@kernel
def _address(array: Any) -> int:
    return int(np.int64(array.ctypes.data))


@kernel
def _thread(
    records: Any, own: Any, batch: Any, texts: int, scratch: Any, counters: Any, me: Any
) -> None:
    mine = _address(scratch[me])
    _work(records, own[me], _address(batch), texts, me, len(scratch), _address(counters), mine)


def _interpret(
    records: np.ndarray, own: np.ndarray, batch: np.ndarray, texts: int, scratch: np.ndarray
) -> None:
    """`own` and `scratch` have a row for each thread."""
    threads = len(scratch)
    counters = np.zeros(len(records) * (threads + 1) * LINE // 8, np.int64)
    if threads == 1:  # A forked process must not enter a parallel region.
        _thread(records, own, batch, texts, scratch, counters, np.int64(0))
    else:
        for thread in prange(threads):
            _thread(records, own, batch, texts, scratch, counters, np.int64(thread))


interpret = entry_point(_interpret, parallel=ParallelOptions({"numpy": False}))  # Only `prange`.


def prepare() -> None:
    """Compiles `interpret`, or loads it from disk."""
    record = from_dtype(RECORD)
    interpret.compile((record[::1], record[:, ::1], int64[::1], int64, float32[:, ::1]))
