"""An engine in a process of its own, where its memory can be measured and its threads sleep."""

import os
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context, parent_process
from pathlib import Path
from threading import Thread
from time import perf_counter
from typing import Any

from engines import Engine, Reply, Terms

_engine: Engine  # In the worker's process.


class Worker:
    def __init__(
        self, engine: Callable[..., Engine], terms: Terms, settings: dict[str, Any]
    ) -> None:
        self.pool = ProcessPoolExecutor(1, get_context("spawn"))
        self.pool.submit(_load, engine, terms, settings).result()

    def reply(self, prompt: list[int], most: int, settings: dict[str, Any], cold: bool) -> Reply:
        """Unless `cold`, the engine may remember the prompt from last time."""
        return self.pool.submit(_reply, prompt, most, settings, cold).result()

    def replies(
        self, prompts: list[list[int]], most: int, settings: dict[str, Any]
    ) -> tuple[list[list[int]], float]:
        """The new tokens for each prompt, from a cold start, and the seconds for them all."""
        return self.pool.submit(_replies, prompts, most, settings).result()

    def close(self) -> None:
        self.pool.shutdown()


def _load(engine: Callable[..., Engine], terms: Terms, settings: dict[str, Any]) -> None:
    global _engine
    Thread(target=_end_with_parent, daemon=True).start()
    os.environ["OMP_NUM_THREADS"] = str(terms.threads)
    _engine = engine(terms, **settings)
    _engine.reply([0] * 8, 4)  # Warms it up.


def _end_with_parent() -> None:
    if parent := parent_process():
        parent.join()
        os._exit(1)


def _reply(prompt: list[int], most: int, settings: dict[str, Any], cold: bool) -> Reply:
    if cold:
        _engine.forget()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak of resident memory.
    reply = _engine.reply(prompt, most, **settings)
    (peak,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    reply.peak_mib = int(peak) / 1024
    return reply


def _replies(
    prompts: list[list[int]], most: int, settings: dict[str, Any]
) -> tuple[list[list[int]], float]:
    _engine.forget()
    began = perf_counter()
    return _engine.replies(prompts, most, **settings), perf_counter() - began
