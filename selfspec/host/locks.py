"""Ways for threads to share something, which survive a fork and Ctrl-C."""

import _signal
import os
import threading
from collections import defaultdict
from collections.abc import Callable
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
            with _InterruptDeferred():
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


class _InterruptDeferred:
    """It calls `_signal`, since `signal`'s wrappers would take a tenth of a round's Python time."""

    def __enter__(self) -> None:
        self._handler, self._calls = _signal.getsignal(_signal.SIGINT), list[Any]()
        if callable(self._handler) and threading.get_ident() == threading.main_thread().ident:
            _signal.signal(_signal.SIGINT, lambda *arguments: self._calls.append(arguments))
        else:
            self._handler = None

    def __exit__(self, *_: object) -> None:
        if self._handler:
            _signal.signal(_signal.SIGINT, self._handler)
            if self._calls:
                self._handler(*self._calls[0])
