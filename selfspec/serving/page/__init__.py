"""The page at `/`: the static files of this folder. They hold no secret, so they need no key."""

from importlib.resources import files

from fastapi import FastAPI, Request, Response

PATHS = {
    "/": ("index.html", "text/html"),
    "/page/style.css": ("style.css", "text/css"),
    "/page/icon.svg": ("icon.svg", "image/svg+xml"),
    "/page/chat.js": ("chat.js", "text/javascript"),
    "/page/client.js": ("client.js", "text/javascript"),
    "/page/compare.js": ("compare.js", "text/javascript"),
    "/page/reply.js": ("reply.js", "text/javascript"),
}
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # Or a browser could mix the files of two versions.
}


def add_routes(app: FastAPI) -> None:
    for path in PATHS:
        app.add_route(path, _send_file)


async def _send_file(request: Request) -> Response:
    name, media_type = PATHS[request.scope["path"]]
    return Response((files(__name__) / name).read_bytes(), headers=HEADERS, media_type=media_type)
