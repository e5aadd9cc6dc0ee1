"""Runs a whole list of ops in one compiled call, with one parallel region.

Each op is cut into tasks. A thread works through its own run of them, which keeps its reads
sequential, then takes what other threads have not begun. It moves on when all are done. No thread
waits for another to *arrive*, so a busy machine slows a call down but cannot stall it.
"""

from typing import Any

import numpy as np
from numba import prange
from numba.core.cpu_options import ParallelOptions

from selfspec.kernels import ops
from selfspec.kernels.cpu import attention, dense, experts, moves, products, recurrent, rounding
from selfspec.kernels.cpu.encoding import BUFFER, CODES, RECORD, SLOT, VIEW, VIEWS
from selfspec.kernels.cpu.primitives import (
    acquire,
    entry_point,
    fetch_add,
    integers,
    kernel,
    yield_thread,
)
from selfspec.kernels.cpu.tree import RawRows, depth, text_of

NORM, MATMUL, ACTIVATE = CODES[ops.Norm], CODES[ops.MatMul], CODES[ops.Activate]
ANGLES, ROTATE, STORE = CODES[ops.Angles], CODES[ops.Rotate], CODES[ops.Store]
ATTEND, KEEP_CACHE, COPY = CODES[ops.Attend], CODES[ops.KeepCache], CODES[ops.Copy]
CONVOLVE, KEEP_WINDOW = CODES[ops.Convolve], CODES[ops.KeepWindow]
SCAN, KEEP_SCAN = CODES[ops.Scan], CODES[ops.KeepScan]
EMBED, WRITE, READ = CODES[ops.Embed], CODES[ops.Write], CODES[ops.Read]
KEEP_ROWS, ROUND, QUANTIZE = CODES[ops.KeepRows], CODES[ops.Round], CODES[ops.Quantize]
SCALE, CLEAR, PICK = CODES[ops.Scale], CODES[ops.Clear], CODES[ops.Pick]
SCATTER, COMBINE = CODES[ops.Scatter], CODES[ops.Combine]
LINE = 64  # Each counter has a cache line to itself.
RECORD_BYTES, VIEW_BYTES = RECORD.itemsize, VIEW.itemsize


@kernel
def _tasks(op: Any, rows: Any, threads: int) -> Any:
    """It must not depend on any activations: a thread that comes late would read later ones."""
    if op.code == MATMUL:
        return products.count_tasks(op, rows)
    if op.code == ROUND:
        return op.out.height
    if op.code == ATTEND:
        return attention.count_tasks(op, rows, threads)
    if op.code in (KEEP_WINDOW, KEEP_ROWS, PICK):
        return 1
    return op.heads if op.heads else rows.count * max(op.each, 1)


@kernel
def _perform(op: Any, rows: Any, task: int, tasks: int, scratch: int) -> None:
    if op.code == MATMUL:
        products.matmul(op, rows, task, scratch)
    elif op.code == QUANTIZE:
        products.quantize(op, task, scratch)
    elif op.code == ROUND:
        rounding.round_panel(op, task, scratch)
    elif op.code == NORM:
        dense.norm(op, task, scratch)
    elif op.code == ACTIVATE:
        dense.activate(op, task, scratch)
    elif op.code == ANGLES:
        dense.angles(op, task, rows.base + depth(rows, rows.first + task), rows.long)
    elif op.code == SCALE:
        dense.scale(op, task)
    elif op.code == CLEAR:
        dense.clear(op, task)
    elif op.code == PICK:
        experts.pick(op, rows.count, scratch)
    elif op.code == SCATTER:
        experts.scatter(op, task)
    elif op.code == COMBINE:
        experts.combine(op, task)
    elif op.code == ROTATE:
        dense.rotate(op, task)
    elif op.code == COPY:
        moves.copy(op, task, rows.first + task)
    elif op.code == WRITE:
        moves.copy(op, task, rows.base + rows.first + task)
    elif op.code == READ:
        moves.read(op, rows, task)
    elif op.code == EMBED:
        moves.embed(op, rows, task, scratch)
    elif op.code == KEEP_ROWS:
        moves.keep_rows(op, rows, scratch)
    elif op.code == STORE:
        attention.store(op, rows, task)
    elif op.code == ATTEND:
        attention.attend(op, rows, task, tasks, scratch)
    elif op.code == KEEP_CACHE:
        attention.keep_cache(op, rows, task, scratch)
    elif op.code == CONVOLVE:
        recurrent.convolve(op, rows, task)
    elif op.code == KEEP_WINDOW:
        recurrent.keep_window(op, rows, scratch)
    elif op.code == SCAN:
        recurrent.scan(op, rows, task, scratch)
    elif op.code == KEEP_SCAN:
        recurrent.keep_scan(op, rows, task, scratch)


@kernel
def _bind(shared: int, own: int, rows: Any) -> None:
    """Copies the record at `shared` to `own`, with its views set on one text's rows and memory."""
    source, target = integers(shared), integers(own)
    for i in range(RECORD_BYTES // 8):
        target[i] = source[i]
    for index in range(VIEWS):
        view = integers(own + index * VIEW_BYTES)  # at, stride, height, width, kind, source
        if view[5] == BUFFER:
            view[0] += 4 * rows.start * view[1]
        elif view[5] >= SLOT:
            slot = integers(rows.slots + (view[5] - SLOT) * VIEW_BYTES)
            for i in range(5):
                view[i] = slot[i]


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
                _perform(own[0] if op.per_text else op, rows, task - low, high - low, scratch)
                done += 1
        if done:
            fetch_add(finished, done)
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
