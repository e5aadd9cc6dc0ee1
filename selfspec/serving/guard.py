"""Who may use the server.

A web page can send a form to any address, and can point a name of its own at this machine (DNS
rebinding). `body.py` refuses the form by its content type, and the check of Host refuses the name.
"""

import hmac
import socket
from ipaddress import ip_address
from urllib.parse import urlsplit

from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware
from starlette.datastructures import Headers
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from selfspec.serving import page
from selfspec.serving.errors import ApiError
from selfspec.serving.request_log import RequestLog
from selfspec.serving.response import error_response
from selfspec.serving.settings import ServerSettings

KEY = "selfspec.key"  # In a request's scope: the number of its API key, if the server has any.


def guarded(app: FastAPI, settings: ServerSettings) -> FastAPI:
    """Puts the guard and the log before its routes."""
    app.add_middleware(Guard, settings)
    if origins := settings.allowed_origins:  # Before the guard: a browser asks without the key.
        app.add_middleware(CORSMiddleware, origins, allow_methods=["*"], allow_headers=["*"])
    app.add_middleware(RequestLog, {x.path for x in app.routes if isinstance(x, Route)})
    return app


class Guard:
    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        names = "localhost", socket.gethostname(), settings.host, *settings.allowed_hosts
        self._app, self._keys, self._names = app, settings.api_keys, {x.lower() for x in names}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" else None
        await (error_response(refusal, scope) if refusal else self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> ApiError | None:
        headers = Headers(scope=scope)
        if not self._is_ours(host := headers.get("host", "")):
            message = f"this server does not answer to the name {host!r}; see its --allow-host"
            return ApiError(message, status=403)
        scope[KEY] = self._key_in(headers)
        if self._keys and scope[KEY] is None and scope["path"] not in ("/health", *page.PATHS):
            return ApiError("the API key is missing or wrong", status=401, code="invalid_api_key")
        return None

    def _is_ours(self, host: str) -> bool:
        """An address in numbers is always safe, since nobody can point it elsewhere."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return bool({"*", name} & self._names or ip_address(name))
        except ValueError:
            return False

    def _key_in(self, headers: Headers) -> int | None:
        """As OpenAI's clients send it, or else as Anthropic's do."""
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        for given in bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""):
            token = given.strip().encode("latin-1")
            same = [hmac.compare_digest(token, key.encode()) for key in self._keys]
            if any(same):
                return same.index(True)
        return None
