"""A line for each request. It holds no word that a client chose."""

import logging
import time
from collections.abc import Collection
from http import HTTPMethod

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from selfspec.serving.events import Usage

# In a request's scope: its `Usage`, its speed, and its status if that changed after it went out.
USAGE, SPEED, STATUS = "selfspec.usage", "selfspec.speed", "selfspec.status"
CLIENT_LEFT = 499  # As nginx has it.
POLLED = "/health", "/metrics"
log = logging.getLogger(__name__)


class RequestLog:
    def __init__(self, app: ASGIApp, paths: Collection[str]) -> None:
        """Only these `paths` are named."""
        self._app, self._paths = app, paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        arrived, status = time.perf_counter(), 500

        async def noting(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, noting)
        finally:
            if scope["path"] not in POLLED:
                self._write(scope, scope.get(STATUS, status), time.perf_counter() - arrived)

    def _write(self, scope: Scope, status: int, seconds: float) -> None:
        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "-"
        path = scope["path"] if scope["path"] in self._paths else "-"
        line = f"{time.strftime('%Y-%m-%d %H:%M:%S')} {method} {path} {status} {seconds:.2f} s"
        usage: Usage | None = scope.get(USAGE)
        if usage:
            line += f", {usage.prompt} prompt tokens ({usage.cached} cached), {usage.new} new"
        if scope.get(SPEED):
            line += f", {scope[SPEED]:.1f} tokens/s"
        log.info("%s", line)
