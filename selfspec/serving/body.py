"""From a request's bytes to a JSON object."""

import gc
from typing import Any

import msgspec
from fastapi import Request
from starlette.requests import ClientDisconnect

from selfspec.errors import first_line
from selfspec.serving.errors import ApiError
from selfspec.serving.request import Json
from selfspec.serving.settings import MOST_BODY_BYTES, MOST_NESTING

TOO_DEEP = f"the body is nested more than {MOST_NESTING} levels deep"


async def receive(request: Request) -> bytearray:
    kind = request.headers.get("content-type", "").partition(";")[0]
    if kind.strip().lower() != "application/json":
        raise ApiError("send the header Content-Type: application/json", status=415)
    body = bytearray()
    _check_size(int(request.headers.get("content-length", 0)))
    try:
        async for part in request.stream():
            body += part
            _check_size(len(body))
    except ClientDisconnect as error:
        raise ApiError("the body was cut short") from error
    return body


def parse(body: bytearray) -> Json:
    try:
        value = _decode(body.decode("utf-8-sig"))
    except RecursionError as error:
        raise ApiError(TOO_DEEP) from error
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ApiError(f"the body is not JSON in UTF-8: {first_line(error)}") from error
    if not isinstance(value, dict):
        raise ApiError("the body must be a JSON object")
    _check_nesting(value)
    return value


def _decode(text: str) -> Any:
    """This holds Python's lock. Over a million small lists, the collector would take far longer."""
    gc.disable()
    try:
        return msgspec.json.decode(text)
    finally:
        gc.enable()


def _check_size(size: int) -> None:
    if size > MOST_BODY_BYTES:
        raise ApiError(f"the body is over {MOST_BODY_BYTES >> 20} MiB", status=413)


def _check_nesting(value: dict[str, Any]) -> None:
    level: list[Any] = [value]
    for _ in range(MOST_NESTING):
        items = (
            x for parent in level for x in (parent.values() if type(parent) is dict else parent)
        )
        level = [x for x in items if type(x) in (dict, list)]
    if level:
        raise ApiError(TOO_DEEP)
