"""Keeps one request of the server from holding up a step that others share.

A request may have many sequences, and each may be slow to draft for or to choose a token for. So in
each part of a step they share a slice of time, and what does not fit waits for a later step.
"""

import math
from time import perf_counter

SECONDS = 0.05


class TimeSlice:
    """It runs down only inside `with`. Work cannot be interrupted, so it must ask `has_time`."""

    def __init__(self, seconds: float) -> None:
        self._left, self._deadline = seconds, 0.0

    def __enter__(self) -> "TimeSlice":
        self._deadline = perf_counter() + self._left
        return self

    def __exit__(self, *_: object) -> None:
        self._left = self._deadline - perf_counter()

    def has_time(self) -> bool:
        return perf_counter() < self._deadline


class TimeSlices(dict[object, TimeSlice]):
    """One for each request, by its key. That of None, as for the library's callers, has no end."""

    def __missing__(self, key: object) -> TimeSlice:
        self[key] = made = TimeSlice(math.inf if key is None else SECONDS)
        return made
