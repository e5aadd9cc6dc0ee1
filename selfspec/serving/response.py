"""Runs a request's choices, and sends them whole or as server-sent events."""

import asyncio
import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain

from fastapi import Response
from fastapi.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from selfspec.engine.results import Chunk
from selfspec.serving.codecs import openai
from selfspec.serving.codecs.base import Codec, Frame
from selfspec.serving.encoding import BLOCK_BYTES, blocks, event_pieces, json_pieces
from selfspec.serving.errors import ApiError
from selfspec.serving.events import Usage
from selfspec.serving.replies import Reply
from selfspec.serving.settings import SILENT_SECONDS, UNREAD_SECONDS
from selfspec.serving.worker import Job, Worker

# The last keeps nginx from holding events back.
EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
log = logging.getLogger(__name__)


def error_response(error: ApiError) -> Response:
    return JSONResponse(openai.error_body(error), error.status, ERROR_HEADERS.get(error.status))


class Unread(Exception):
    """The client has stopped reading."""


class GenerationResponse(Response):
    def __init__(self, worker: Worker, codec: Codec, replies: list[Reply], arrived: float) -> None:
        super().__init__()
        self._worker, self._codec, self._replies, self._arrived = worker, codec, replies, arrived

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """If the client leaves first, the job is cancelled."""
        with self._worker.running([x.generation for x in self._replies], self._arrived) as job:
            way = self._stream if self._codec.request.stream else self._whole
            tasks = asyncio.create_task(way(job, send)), asyncio.create_task(_leaving(receive))
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in tasks:
                    task.cancel()
            with suppress(Unread):
                for task in done:
                    task.result()

    async def _whole(self, job: Job, send: Send) -> None:
        chunks, last = [list[Chunk]() for _ in self._replies], False
        while not last:
            news, last = await job.read()
            for earlier, new in zip(chunks, news, strict=True):
                earlier += new
        choices = (reply.read(own) for reply, own in zip(self._replies, chunks, strict=True))
        body = blocks(json_pieces(self._codec.whole(choices, self._usage())))
        headers = [(b"content-type", b"application/json")]
        if len(first := next(body)) < BLOCK_BYTES:
            headers.append((b"content-length", b"%d" % len(first)))
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await _write(send, chain([first], body), last=True)

    async def _stream(self, job: Job, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": EVENT_HEADERS})
        try:
            await self._send_events(job, send)
            ending = self._codec.closing(self._usage())
        except Unread:
            raise
        except Exception as error:
            if (told := ApiError.of(error)).status >= 500:
                log.error("A reply failed: %r", error)
            ending = self._codec.failure(told)
        await _write(send, blocks(event_pieces(ending)), last=True)

    async def _send_events(self, job: Job, send: Send) -> None:
        """A queue, a long prompt or a long call gives none for a while, which clients time out."""
        clock, frames, last = asyncio.get_running_loop().time, self._codec.opening(), False
        deadline = clock() + SILENT_SECONDS
        while True:
            if await _write(send, blocks(event_pieces(frames))):
                deadline = clock() + SILENT_SECONDS
            if last:
                return
            try:
                async with asyncio.timeout_at(deadline):
                    news, last = await job.read()
                frames = self._frames(news)
            except TimeoutError:
                frames = self._codec.keep_alive()

    def _frames(self, news: list[list[Chunk]]) -> Iterator[Frame]:
        for index, (reply, chunks) in enumerate(zip(self._replies, news, strict=True)):
            if chunks:
                yield from self._codec.frames(index, reply.read(chunks))

    def _usage(self) -> Usage:
        generations = [reply.generation for reply in self._replies]
        firsts = generations[:: self._codec.request.n]
        return Usage(
            prompt=sum(x.stats.num_prompt_tokens for x in firsts),
            cached=sum(x.cached for x in firsts),
            new=sum(len(x.tokens) - x.stats.num_prompt_tokens for x in generations),
        )


async def _write(send: Send, body: Iterable[bytes], last: bool = False) -> bool:
    """Tells whether there was anything. A send waits only for those before it to be read."""
    wrote = False
    for block in body:
        await _send_block(send, block, more=True)
        await asyncio.sleep(0)  # Other clients' turn, even if this one reads as fast as we write.
        wrote = True
    if last:
        await _send_block(send, b"", more=False)
    return wrote


async def _send_block(send: Send, block: bytes, more: bool) -> None:
    try:
        async with asyncio.timeout(UNREAD_SECONDS):
            await send({"type": "http.response.body", "body": block, "more_body": more})
    except TimeoutError as error:
        raise Unread from error


async def _leaving(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
