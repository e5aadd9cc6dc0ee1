"""Ways for threads to share something, which survive a fork and Ctrl-C."""

import os
import signal
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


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
        self._by_process: dict[int, _Turn] = {}

    def repeat(self, work: Callable[[], None], until: Callable[[], object]) -> None:
        """Others rely on the work, so Ctrl-C takes effect only when a go has ended."""
        process, me = os.getpid(), threading.get_ident()
        turn = self._by_process.get(process) or self._by_process.setdefault(process, _Turn())
        while not until():
            with _interrupt_deferred():
                try:
                    with turn.lock:
                        if turn.worker not in (None, me):
                            turn.changed.wait()
                            continue
                        if until():
                            return
                        turn.worker = me
                    work()
                finally:
                    with turn.lock:
                        if turn.worker == me:
                            turn.worker = None
                            turn.changed.notify_all()


class _Turn:
    def __init__(self) -> None:
        self.lock = threading.RLock()  # Unlike a condition, no signal can leave it half entered.
        self.changed = threading.Condition(self.lock)
        self.worker: int | None = None


@contextmanager
def _interrupt_deferred() -> Iterator[None]:
    handler, calls = signal.getsignal(signal.SIGINT), list[Any]()
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    signal.signal(signal.SIGINT, lambda *arguments: calls.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if calls:
            handler(*calls[0])
