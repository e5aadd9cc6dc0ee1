"""Runs the application on this machine, with uvicorn."""

import logging
import os
import signal
import socket
from collections.abc import Callable
from ipaddress import ip_address
from types import FrameType

import uvicorn
from fastapi import FastAPI

from selfspec.errors import SelfspecError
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
        config = uvicorn.Config(
            make_app(), log_level="warning", ws="none", timeout_graceful_shutdown=DRAIN_SECONDS
        )
        server = _Server(config)
        signal.signal(signal.SIGTERM, server.handle_exit)  # Until uvicorn has done the same.
        announce(settings, listener.getsockname()[1])
        server.run([listener])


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
    log.info("Serving %s at http://%s:%d/v1", settings.name, host, port)
