"""Runs a request's choices, and sends them whole or as server-sent events."""

import asyncio
import json
import logging
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import suppress

from fastapi import Response
from fastapi.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from selfspec.engine.results import Chunk
from selfspec.serving.choices import Choice
from selfspec.serving.errors import ApiError
from selfspec.serving.protocol import GenerationRequest, Json
from selfspec.serving.settings import UNREAD_SECONDS
from selfspec.serving.worker import Job, Worker

# The last keeps nginx from holding events back.
EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
PIECE_BYTES = 1 << 16
log = logging.getLogger(__name__)


def error_response(error: ApiError) -> Response:
    return JSONResponse(error.body(), error.status, ERROR_HEADERS.get(error.status))


class Unread(Exception):
    """The client has stopped reading."""


class GenerationResponse(Response):
    def __init__(
        self, worker: Worker, asked: GenerationRequest, choices: list[Choice], model: str,
        arrived: float,
    ) -> None:  # fmt: skip
        super().__init__()
        self._worker, self._asked, self._choices, self._arrived = worker, asked, choices, arrived
        self._head = {
            "id": f"{choices[0].id_prefix}-{uuid.uuid4().hex}",
            "object": choices[0].objects[asked.stream],
            "created": int(time.time()),
            "model": model,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """If the client leaves first, the job is cancelled."""
        with self._worker.running([x.generation for x in self._choices], self._arrived) as job:
            sending = self._stream(job, send) if self._asked.stream else self._whole(job, send)
            tasks = asyncio.create_task(sending), asyncio.create_task(_disconnection(receive))
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in tasks:
                    task.cancel()
            with suppress(Unread):
                for task in done:
                    task.result()

    async def _whole(self, job: Job, send: Send) -> None:
        chunks, last = [list[Chunk]() for _ in self._choices], False
        while not last:
            news, last = await job.read()
            for earlier, new in zip(chunks, news, strict=True):
                earlier += new
        # With many log-probabilities, this takes long enough to hold up other clients.
        body = await asyncio.to_thread(self._body, chunks)
        headers = Response(body, media_type="application/json").raw_headers
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await _write(send, body)

    def _body(self, chunks: list[list[Chunk]]) -> bytes:
        choices = [{"index": i, **x.whole(chunks[i])} for i, x in enumerate(self._choices)]
        return json.dumps(self._head | {"choices": choices, "usage": self._usage()}).encode()

    async def _stream(self, job: Job, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": EVENT_HEADERS})
        async for events in self._events(job):
            body = "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()
            await _write(send, body, last=False)
        await _write(send, b"data: [DONE]\n\n")

    async def _events(self, job: Job) -> AsyncIterator[list[Json]]:
        """A choice has one event for all the tokens that a round gave."""
        with_usage, last = self._asked.stream_options.include_usage, False
        head = self._head | {"usage": None} if with_usage else self._head
        try:
            while not last:
                news, last = await job.read()
                found = {i: self._choices[i].event(new) for i, new in enumerate(news) if new}
                yield [head | {"choices": [{"index": i, **x}]} for i, x in found.items() if x]
        except Exception as error:  # The status has gone out, so clients look for this instead.
            if (told := ApiError.of(error)).status >= 500:
                log.error("A reply failed: %r", error)
            yield [told.body()]
            return
        if with_usage:
            yield [head | {"choices": [], "usage": self._usage()}]

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        all_of_them = [choice.generation for choice in self._choices]
        firsts = all_of_them[:: self._asked.n]
        prompt = sum(x.stats.num_prompt_tokens for x in firsts)
        new = sum(len(x.tokens) - x.stats.num_prompt_tokens for x in all_of_them)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": new,
            "total_tokens": prompt + new,
            "prompt_tokens_details": {"cached_tokens": sum(x.cached for x in firsts)},
        }


async def _write(send: Send, body: bytes, last: bool = True) -> None:
    """In pieces, because a send waits only for those before it to be read."""
    for start in range(0, len(body), PIECE_BYTES):
        end = start + PIECE_BYTES
        message = {"body": body[start:end], "more_body": not last or end < len(body)}
        try:
            async with asyncio.timeout(UNREAD_SECONDS):
                await send({"type": "http.response.body", **message})
        except TimeoutError as error:
            raise Unread from error


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
