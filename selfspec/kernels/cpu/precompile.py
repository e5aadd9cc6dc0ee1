"""On a first run, other processes compile what most models need, while this one opens the model.

They hand it over through the files that `compiling` keeps. Whatever they fail to do is done here.
"""

import atexit
import logging
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from subprocess import DEVNULL, Popen
from typing import Any

from selfspec.host.progress import progress_bar
from selfspec.host.system import default_threads
from selfspec.kernels import ops
from selfspec.kernels.cpu import compiling, interpreter, votes
from selfspec.kernels.cpu.routines import PERFORMERS, performer

MOST_HELPERS = 4  # Each takes a second to start, so more would gain nothing.
# The slowest come first, so that the helpers end together.
USUAL_OPS = [ops.Attend, ops.MatMul, ops.Round, ops.Quantize, ops.Store, ops.Norm, ops.Activate]
USUAL_OPS += [ops.KeepCache, ops.Embed, ops.Pack, ops.Write, ops.Read, ops.KeepRows, ops.Rotate]
USUAL_OPS += [ops.Angles]
# Each is a function, and what compiles it.
JOBS: list[tuple[Callable[..., None], Callable[[], object]]] = [
    (interpreter.interpret.py_func, interpreter.prepare),
    (votes.vote.py_func, votes.prepare),
    *((PERFORMERS[kind], partial(performer, kind)) for kind in USUAL_OPS),
]
log = logging.getLogger(__name__)


class Helpers:
    """Each takes its next job's number from one pipe, and writes a byte to another when done."""

    def __init__(self, jobs: list[int]) -> None:
        self.jobs, self.processes = len(jobs), list[Popen[Any]]()
        (waiting, queue), (self.done, reports) = os.pipe(), os.pipe()
        os.write(queue, bytes(jobs))
        os.close(queue)
        command = [sys.executable, "-P", "-m", __name__]
        env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        start = partial(Popen, command, stdin=waiting, stdout=reports, stderr=DEVNULL, env=env)
        with suppress(OSError):
            for _ in range(min(default_threads(), MOST_HELPERS, len(jobs))):
                self.processes.append(start())
        os.close(waiting)
        os.close(reports)

    def wait(self) -> None:
        with progress_bar("Compiling kernels", self.jobs, " kernels") as advance:
            while os.read(self.done, 1):
                advance()

    def end(self) -> None:
        for process in self.processes:
            process.kill()
            process.wait()
        os.close(self.done)


_running: list[Helpers] = []


@cache
def begin() -> None:
    """Returns at once."""
    if not compiling.folder():
        log.warning("No folder can keep the compiled kernels; set NUMBA_CACHE_DIR to one that can.")
        return
    jobs = [number for number, (code, _) in enumerate(JOBS) if not compiling.is_kept(code)]
    if jobs and sys.executable and not hasattr(sys, "frozen"):
        compiling.announce()
        compiling.remove_old_versions()
        _running.append(Helpers(jobs))
        atexit.register(_end)


def finish() -> None:
    """Waits for the helpers, if there are any."""
    try:
        for helpers in _running:
            helpers.wait()
    finally:
        _end()


def _end() -> None:
    while _running:
        _running.pop().end()


if __name__ == "__main__":
    while number := os.read(0, 1):
        code, job = JOBS[ord(number)]
        job()
        if not compiling.is_kept(code):  # The disk is full, so this work is in vain.
            break
        os.write(1, b".")
