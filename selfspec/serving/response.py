"""Runs a request's choices, and sends them whole or as server-sent events."""

import asyncio
import logging
import time
from collections.abc import Iterable, Iterator
from itertools import chain

from fastapi import Response
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from selfspec.engine.results import Chunk
from selfspec.engine.stats import total
from selfspec.serving.codecs import messages, openai
from selfspec.serving.codecs.base import Codec, Frame
from selfspec.serving.encoding import BLOCK_BYTES, blocks, event_pieces, json_pieces
from selfspec.serving.errors import ApiError
from selfspec.serving.events import Usage
from selfspec.serving.replies import Reply
from selfspec.serving.request_log import CLIENT_LEFT, SPEED, STATUS, USAGE
from selfspec.serving.settings import SILENT_SECONDS, UNREAD_SECONDS
from selfspec.serving.worker import Job, Worker

# The last keeps nginx from holding events back.
EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
RETRY = {"Retry-After": "1"}
ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: RETRY, 503: RETRY}
log = logging.getLogger(__name__)


def error_response(error: ApiError, scope: Scope) -> Response:
    """In the terms of the API that the client speaks."""
    headers = Headers(scope=scope)
    anthropic = scope["path"].startswith("/v1/messages") or "anthropic-version" in headers
    body = messages.error_body(error) if anthropic else openai.error_body(error)
    return JSONResponse(body, error.status, ERROR_HEADERS.get(error.status))


class Unread(Exception):
    """The client has stopped reading."""


class GenerationResponse(Response):
    def __init__(self, worker: Worker, codec: Codec, replies: list[Reply], arrived: float) -> None:
        super().__init__()
        self._worker, self._codec, self._replies, self._arrived = worker, codec, replies, arrived

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """If the client leaves first, the job is cancelled."""
        generations = [reply.generation for reply in self._replies]
        with self._worker.running(generations, self._arrived) as job:
            way = self._stream if self._codec.request.stream else self._whole
            sending, leaving = map(asyncio.create_task, [way(job, send), _leaving(receive)])
            try:
                await asyncio.wait([sending, leaving], return_when=asyncio.FIRST_COMPLETED)
                scope[STATUS] = sending.result() if sending.done() else CLIENT_LEFT
            except Unread:
                scope[STATUS] = CLIENT_LEFT
            finally:
                sending.cancel()
                leaving.cancel()
                scope[USAGE] = self._usage()
                scope[SPEED] = total(x.stats for x in generations).tokens_per_second

    async def _whole(self, job: Job, send: Send) -> int:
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
        return 200

    async def _stream(self, job: Job, send: Send) -> int:
        await send({"type": "http.response.start", "status": 200, "headers": EVENT_HEADERS})
        try:
            await self._send_events(job, send)
            ending, status = self._codec.closing(self._usage()), 200
        except Unread:
            raise
        except Exception as error:
            if (told := ApiError.of(error)).status >= 500:
                log.error("A reply failed: %r", error)
            ending, status = self._codec.failure(told), told.status
        await _write_frames(send, ending, last=True)
        return status

    async def _send_events(self, job: Job, send: Send) -> None:
        """A queue, a long prompt or a long call gives none for a while, and clients time out."""
        await _write_frames(send, self._codec.opening(self._usage()))
        sent, last = time.monotonic(), False
        while not last:
            news, last = await job.read(patience=SILENT_SECONDS)
            if await _write_frames(send, self._frames(news)):
                sent = time.monotonic()
            elif time.monotonic() - sent >= SILENT_SECONDS:
                await _write_frames(send, self._codec.keep_alive())
                sent = time.monotonic()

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


async def _write_frames(send: Send, frames: Iterable[Frame], last: bool = False) -> bool:
    return await _write(send, blocks(event_pieces(frames)), last)


async def _write(send: Send, body: Iterable[bytes], last: bool = False) -> bool:
    """Tells whether there was anything. A send waits only for those before it to be read."""
    wrote = False
    for block in body:
        if wrote:  # Other clients' turn, even if this one reads as fast as we write.
            await asyncio.sleep(0)
        await _send_block(send, block, more=True)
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
