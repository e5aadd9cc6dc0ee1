"""Who may use the server.

A web page can send a form to any address, and can point a name of its own at this machine (DNS
rebinding). `body.py` refuses the form by its content type, and the check of Host refuses the name.
"""

import hmac
import socket
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from selfspec.serving import page
from selfspec.serving.errors import ApiError
from selfspec.serving.response import error_response
from selfspec.serving.settings import ServerSettings

KEY = "selfspec.key"  # In a request's scope: the number of its API key, if the server has any.


class Guard:
    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        names = "localhost", socket.gethostname(), settings.host, *settings.allowed_hosts
        self._app, self._keys, self._names = app, settings.api_keys, {x.lower() for x in names}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" else None
        await (error_response(refusal) if refusal else self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> ApiError | None:
        headers = Headers(scope=scope)
        if not self._is_ours(host := headers.get("host", "")):
            message = f"this server does not answer to the name {host!r}; see its --allow-host"
            return ApiError(message, status=403)
        scope[KEY] = self._key_in(headers.get("authorization", ""))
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

    def _key_in(self, authorization: str) -> int | None:
        scheme, _, given = authorization.partition(" ")
        token = given.strip().encode("latin-1")
        same = [hmac.compare_digest(token, key.encode()) for key in self._keys]
        return same.index(True) if any(same) and scheme.lower() == "bearer" else None
