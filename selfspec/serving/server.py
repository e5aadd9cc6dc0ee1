"""Runs the application on this machine, with uvicorn."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPMethod
from ipaddress import ip_address
from types import FrameType

import uvicorn
from fastapi import FastAPI, Request, Response

from selfspec.errors import SelfspecError
from selfspec.serving import page
from selfspec.serving.errors import ApiError
from selfspec.serving.guard import guarded
from selfspec.serving.response import error_response
from selfspec.serving.settings import DRAIN_SECONDS, ServerSettings

log = logging.getLogger(__name__)


class _Server(uvicorn.Server):
    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn's own would say nothing, and raise the signal again when it has drained."""
        if self.should_exit and sig == signal.SIGINT:
            os._exit(130)
        if self.server_state.tasks:
            log.info("Finishing the requests under way; Ctrl-C ends them at once.")
        self.should_exit = True


def serve(make_app: Callable[[], FastAPI], settings: ServerSettings) -> None:
    """Takes the port before the model is loaded, so that a busy one is found out at once."""
    with listen(settings) as listener:
        with _loading(listener, settings):
            app = make_app()
        config = uvicorn.Config(
            app, log_level="warning", ws="none", timeout_graceful_shutdown=DRAIN_SECONDS
        )
        server = _Server(config)
        signal.signal(signal.SIGTERM, server.handle_exit)  # Until uvicorn has done the same.
        announce(settings, listener.getsockname()[1])
        server.run([listener])


@contextmanager
def _loading(listener: socket.socket, settings: ServerSettings) -> Iterator[None]:
    """Answers 503 until the block ends. It does so in a thread, and leaves the signals alone."""

    async def refuse(request: Request) -> Response:
        return error_response(ApiError("the model is loading", status=503), request.scope)

    app = FastAPI(openapi_url=None)
    page.add_routes(app)  # The page waits for the model.
    app.add_route("/{_:path}", refuse, list(HTTPMethod))
    config = uvicorn.Config(
        guarded(app, settings), log_level="warning", ws="none", timeout_graceful_shutdown=1
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=[[listener.dup()]], daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()


def listen(settings: ServerSettings) -> socket.socket:
    host, port = settings.host, settings.port
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise SelfspecError(f"cannot listen on {host}, port {port}: {error.strerror}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Its connections inherit this.
    if not settings.api_keys and not ip_address(listener.getsockname()[0]).is_loopback:
        log.warning("Warning: anyone who can reach this machine can use it. Set an API key.")
    return listener


def announce(settings: ServerSettings, port: int) -> None:
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    log.info("To chat in a browser, open http://%s:%d/", host, port)
    log.info("Serving %s at http://%s:%d/v1", settings.name, host, port)
