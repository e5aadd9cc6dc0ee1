"""Keeps compiled kernels on disk. Trouble with those files costs a compilation, and no more."""

import logging
from contextlib import suppress
from typing import Any

from numba.core.caching import FunctionCache

log = logging.getLogger(__name__)


class _Cache(FunctionCache):
    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except MemoryError:
            raise
        except Exception:  # A damaged file can raise anything.
            log.warning("The compiled kernels in %s are damaged; compiling again.", self.cache_path)
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except OSError as error:
            log.warning("Cannot keep the compiled kernels in %s: %s", self.cache_path, error)


def keep_on_disk(dispatcher: Any) -> None:
    """In place of Numba's `cache=True`."""
    with suppress(RuntimeError):  # There is no folder that Numba may write to.
        dispatcher._cache = _Cache(dispatcher.py_func)
