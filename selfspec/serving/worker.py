"""Joins the event loop, which serves the clients, to a thread that steps the engine."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

from selfspec.engine.engine import Engine
from selfspec.engine.generation import Generation
from selfspec.engine.results import Chunk
from selfspec.errors import is_out_of_memory
from selfspec.serving.errors import ApiError
from selfspec.serving.metrics import Meter, Metrics

log = logging.getLogger(__name__)


class Job:
    """The generations of one request. They never wait for its client, however slowly that reads."""

    def __init__(self, generations: list[Generation], meters: list[Meter]) -> None:
        self.generations, self._meters = generations, meters
        self._unread: list[list[Chunk]] = [[] for _ in generations]
        self._news, self._ended = asyncio.Event(), False

    def collect(self) -> None:
        # First, because a generation ends after its last chunk.
        self._ended = all(generation.finished for generation in self.generations)
        for generation, meter, unread in zip(
            self.generations, self._meters, self._unread, strict=True
        ):
            if chunks := [generation.chunks.popleft() for _ in range(len(generation.chunks))]:
                meter.saw(chunks)
                unread += chunks
                self._news.set()
            if generation.error:
                self.cancel()
        if self._ended:
            self._news.set()

    def cancel(self) -> None:
        for generation, meter in zip(self.generations, self._meters, strict=True):
            generation.cancel()
            meter.end("error" if generation.error else "abort")
        self._ended = True
        self._news.set()

    async def read(self, patience: float | None = None) -> tuple[list[list[Chunk]], bool]:
        """Each generation's new chunks, and whether they are the last.

        It waits until there are some, or for `patience` seconds.
        """
        with suppress(TimeoutError):
            async with asyncio.timeout(patience):
                await self._news.wait()
        self._news.clear()
        if errors := [generation.error for generation in self.generations if generation.error]:
            raise ApiError.of(errors[0]) if is_out_of_memory(errors[0]) else errors[0]
        unread, self._unread = self._unread, [[] for _ in self.generations]
        return unread, self._ended


class Worker:
    """Use it from the event loop alone."""

    def __init__(self, engine: Engine, metrics: Metrics, capacity: int) -> None:
        """At most `capacity` generations may be waiting, running or being sent."""
        self._engine, self._metrics, self._capacity = engine, metrics, capacity
        self._jobs: set[Job] = set()
        self._reserved, self._stopping, self._wake = 0, False, threading.Event()
        self.alive = True  # Until the thread ends.
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)

    @asynccontextmanager
    async def lifespan(self, _app: object) -> AsyncIterator[None]:
        """The thread runs until the block ends, which waits for the step under way."""
        self._loop = asyncio.get_running_loop()
        self._thread.start()
        try:
            yield
        finally:
            self._stopping = True
            self._wake.set()
            self._thread.join()

    @contextmanager
    def reserving(self, places: int) -> Iterator[None]:
        """Holds places for generations that are being prepared."""
        if places > self._capacity:
            raise ApiError(f"this server takes at most {self._capacity} choices at a time", "n")
        taken = self._reserved + sum(len(job.generations) for job in self._jobs)
        if taken + places > self._capacity:
            message = "the server's queue is full; try again shortly"
            raise ApiError(message, status=429, code="rate_limit_exceeded")
        self._reserved += places
        try:
            yield
        finally:
            self._reserved -= places

    @contextmanager
    def running(self, generations: list[Generation], arrived: float) -> Iterator[Job]:
        """Any that are unfinished when the block ends leave the batch at the next step."""
        job = Job(generations, [Meter(self._metrics, x, arrived) for x in generations])
        self._jobs.add(job)
        for generation in generations:
            self._engine.add(generation)
        self._wake.set()
        if not self.alive:
            self._fail_jobs()
        try:
            yield job
        finally:
            self._jobs.remove(job)
            job.cancel()

    def _collect(self) -> None:
        for job in self._jobs:
            job.collect()

    def _fail_jobs(self) -> None:
        """Or they would wait for ever, and Ray would wait for them to replace a replica."""
        self.alive = False
        for job in self._jobs:
            for generation in job.generations:
                generation.fail(ApiError("the engine has stopped", status=503))
            job.cancel()

    def _run(self) -> None:
        try:
            self._work()
        finally:
            self._loop.call_soon_threadsafe(self._fail_jobs)

    def _work(self) -> None:
        scheduler = self._engine.scheduler
        while self._wake.wait():
            self._wake.clear()
            while (scheduler.waiting or scheduler.running) and not self._stopping:
                try:
                    self._engine.step()
                except Exception as error:  # It has ended that step's batch, and no other text.
                    log.error("A step failed: %r", error)
                self._loop.call_soon_threadsafe(self._collect)
            if self._stopping:
                return
