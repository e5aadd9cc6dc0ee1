"""On a first run, other processes compile what all models need while this one downloads and loads.

They hand it over through the files that `compiling` keeps. Whatever they fail to do is done here.
"""

import atexit
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from subprocess import DEVNULL, PIPE, Popen

from selfspec.host.progress import progress_bar
from selfspec.host.system import default_threads
from selfspec.kernels import ops
from selfspec.kernels.cpu import interpreter, routines
from selfspec.kernels.cpu.compiling import announce, is_missing

MOST_HELPERS = 4  # Each takes a second to start, so more would gain nothing.
# The slowest come first, so that the helpers end together.
USUAL_OPS = [ops.Attend, ops.MatMul, ops.Round, ops.Quantize, ops.Store, ops.Norm, ops.Activate]
USUAL_OPS += [ops.KeepCache, ops.Embed, ops.Pack, ops.Write, ops.Read, ops.KeepRows, ops.Rotate]
JOBS: list[Callable[[], object]] = [interpreter.prepare]
JOBS += (partial(routines.performer, kind) for kind in USUAL_OPS)
_helpers: list[Popen[bytes]] = []


@cache
def begin() -> None:
    """Returns at once."""
    if not is_missing(interpreter.interpret) or not sys.executable or hasattr(sys, "frozen"):
        return
    announce()
    count = min(default_threads(), MOST_HELPERS)
    paths = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    atexit.register(_end_helpers)
    with suppress(OSError):
        for number in range(count):
            command = [sys.executable, "-P", "-m", __name__, str(number), str(count)]
            _helpers.append(Popen(command, stdin=DEVNULL, stdout=PIPE, stderr=DEVNULL, env=paths))


def finish() -> None:
    """Waits for the helpers, if there are any."""
    if not _helpers:
        return
    try:
        with progress_bar("Compiling kernels", len(JOBS), " kernels") as advance:
            for helper in _helpers:
                for _ in helper.stdout or ():
                    advance()
    finally:
        _end_helpers()


def _end_helpers() -> None:
    while _helpers:
        with _helpers.pop() as helper:
            helper.kill()


if __name__ == "__main__":
    number, count = map(int, sys.argv[1:])
    for job in JOBS[number::count]:
        job()
        print(flush=True)
