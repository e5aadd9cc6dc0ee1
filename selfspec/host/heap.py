"""Gives freed memory back to the system."""

import ctypes
from contextlib import suppress


def release_freed_memory() -> None:
    """glibc keeps it for the thread that freed it. Other C libraries have no such call."""
    with suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
