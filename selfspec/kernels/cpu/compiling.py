"""Compiles *routines*, each by itself and when it is first needed, and keeps them on disk.

Numba optimises a kernel again inside every kernel that calls it, which for a large one takes
seconds each time. So routines call each other by address, with `primitives.invoke`.
"""

import hashlib
import inspect
import logging
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numba
from numba import njit, types
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc

from selfspec.kernels.cpu.llvm import instruction
from selfspec.kernels.cpu.machine import CPU, FEATURES, PANEL
from selfspec.kernels.cpu.primitives import OPTIONS

_FILES = sorted(path for x in Path(__file__).parents[:2] for path in x.glob("*.py"))
_SOURCE = b"".join(path.read_bytes() for path in _FILES)
_TARGET = numba.__version__, sys.version_info[:2], CPU, sorted(FEATURES), PANEL
_VERSION = hashlib.sha256(_SOURCE + repr(_TARGET).encode()).hexdigest()[:12]
KEPT_SECONDS = 30 * 86400  # Of another version, which another processor may still be using.
log = logging.getLogger(__name__)


def routine(function: Callable[..., None], *arguments: Any) -> int:
    """The address of its code, which Numba never frees. `arguments` are Numba's types."""
    compiled: Any = CFunc(function, (arguments, types.void), {}, OPTIONS)
    _keep_on_disk(compiled, function)
    compiled.compile()
    return int(compiled.address)


def inner_loop(emit: Callable[..., None], *known: int) -> int:
    """The routine that `emit(*known, builder, *values)` writes. It takes one tuple of integers."""
    count = len(inspect.signature(emit).parameters) - len(known) - 1
    body = instruction(types.void(*[types.int64] * count))(partial(emit, *known))

    def function(values: tuple[int, ...]) -> None:
        body(*values)

    function.__qualname__ = "_".join(map(str, [emit.__name__, *known]))
    return routine(function, types.UniTuple(types.int64, count))


def entry_point(function: Callable[..., Any], **options: Any) -> Any:
    """Compiled code that Python calls."""
    _keep_on_disk(compiled := njit(**options, nogil=True)(function), function)
    return compiled


def folder() -> Path | None:
    """Where Numba keeps compiled code, if it has a folder that it may write to."""
    try:
        return Path(_Cache(folder).cache_path)
    except RuntimeError:
        return None


def is_kept(function: Callable[..., Any]) -> bool:
    return any(_files(f"*.{_name(function)}-*.nbc"))


def remove_old_versions() -> None:
    for path in _files("*.nb[ci]*"):
        with suppress(OSError):
            if _VERSION not in path.name and path.stat().st_mtime < time.time() - KEPT_SECONDS:
                path.unlink()


def _files(pattern: str) -> list[Path]:
    return list(kept.glob(pattern)) if (kept := folder()) else []


def _name(function: Callable[..., Any]) -> str:
    return f"{function.__qualname__.removesuffix(f'_{_VERSION}')}_{_VERSION}"


@cache
def announce() -> None:
    log.info("Compiling the CPU kernels that this model needs; this happens once.")


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def _keep_on_disk(compiled: Any, function: Callable[..., Any]) -> None:
    """In place of Numba's `cache=True`, which would watch only the function's own file."""
    function.__qualname__ = _name(function)  # The files are named after it.
    with suppress(RuntimeError):  # There is no folder that Numba may write to.
        compiled._cache = _Cache(function)


class _Cache(FunctionCache):
    """Trouble with its files costs a compilation, and no more."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            found = super().load_overload(signature, context)
        except MemoryError:
            raise
        except Exception:  # A damaged file can raise anything.
            _warn_once(f"The compiled kernels in {self.cache_path} are damaged; compiling again.")
            with suppress(OSError):
                self.flush()
            return None
        if found is None:
            announce()
        return found

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except OSError as error:
            _warn_once(f"Cannot keep the compiled kernels in {self.cache_path}: {error.strerror}")

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        """Numba's has a hash of the closure too, which differs from process to process."""
        return signature, codegen.magic_tuple()
