"""Ways for threads to share something, which survive a fork."""

import os
import threading
from collections import defaultdict
from collections.abc import Callable


class Lock:
    """Re-entrant. A child has its own, since the thread that held its parent's is not there."""

    def __init__(self) -> None:
        self._by_process: dict[int, threading.RLock] = defaultdict(threading.RLock)

    def __enter__(self) -> None:
        self._by_process[os.getpid()].acquire()

    def __exit__(self, *_: object) -> None:
        self._by_process[os.getpid()].release()


class Turns:
    """One thread at a time does some work that all are waiting on. The others hear of each go.

    With a plain lock the working thread could keep it, and the others would not see their results.
    """

    def __init__(self) -> None:
        self._changed: dict[int, threading.Condition] = {}
        self._worker: dict[int, int] = {}  # Both are by process.

    def repeat(self, work: Callable[[], None], until: Callable[[], object]) -> None:
        process, me = os.getpid(), threading.get_ident()
        changed = self._changed.setdefault(process, threading.Condition())
        while not until():
            try:
                with changed:
                    changed.wait_for(lambda: process not in self._worker or until())
                    if until():
                        return
                    self._worker[process] = me
                work()
            finally:
                with changed:
                    if self._worker.get(process) == me:
                        del self._worker[process]
                        changed.notify_all()
