"""Progress bars, which the logger `selfspec.progress` turns on."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager


def shows_progress() -> bool:
    return logging.getLogger("selfspec.progress").isEnabledFor(logging.INFO)


@contextmanager
def progress_bar(name: str, total: int, unit: str) -> Iterator[Callable[[], object]]:
    """Yields the function that advances it. It shows only when the work takes over a second."""
    if not shows_progress():
        yield lambda: None
        return
    from tqdm import tqdm

    with tqdm(desc=name, total=total, unit=unit, delay=1, leave=False) as bar:
        yield bar.update
