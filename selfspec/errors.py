"""The one exception that means "the input is at fault", and words for what goes wrong."""

import re

OUT_OF_MEMORY = "out of memory; try a smaller or quantised model, a smaller batch or a shorter text"
# What the system, torch, cuBLAS, C++ and the loader of libraries say, in place of a MemoryError.
_NO_MEMORY = re.compile(
    "Cannot allocate memory|can't allocate memory|out of memory|bad_alloc|failed to map segment"
    "|CUBLAS_STATUS_ALLOC_FAILED"
)


class SelfspecError(ValueError):
    """Bad input. The message names the cause and is fit to show to a user."""


class PromptTooLong(SelfspecError):
    """A client of the server may want to know, to drop old messages and try again."""


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether that is the error, or its cause."""
    if error is None:
        return False
    words = str(getattr(error, "strerror", None) or error)  # Without the name of a file.
    said = isinstance(error, OSError | RuntimeError | ImportError) and _NO_MEMORY.search(words)
    return bool(said) or isinstance(error, MemoryError) or is_out_of_memory(error.__cause__)


def first_line(error: BaseException | str) -> str:
    """Another library's error, cut down to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:200] if lines else type(error).__name__


def counted(number: int, noun: str, plural: str = "") -> str:
    """As in "1 line" and "2 lines"."""
    return f"{number} {noun if number == 1 else plural or noun + 's'}"
