"""JSON and server-sent events, written a block at a time so that other clients get their turns."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from selfspec.serving.codecs.base import Frame

BLOCK_BYTES = 1 << 16


def json_pieces(value: Any) -> Iterator[str]:
    """An iterator is written as a list. It is all ASCII, since some clients end lines at U+2028."""
    if isinstance(value, Iterator):
        yield "["
        for number, item in enumerate(value):
            yield ", " if number else ""
            yield from json_pieces(item)
        yield "]"
    elif isinstance(value, dict) and _may_hold_iterators(value):
        for number, (name, item) in enumerate(value.items()):
            yield f"{', ' if number else '{'}{json.dumps(name)}: "
            yield from json_pieces(item)
        yield "}"
    else:
        yield json.dumps(value)


def _may_hold_iterators(value: dict[str, Any]) -> bool:
    return any(issubclass(kind, dict | Iterator) for kind in set(map(type, value.values())))


def event_pieces(frames: Iterable[Frame]) -> Iterator[str]:
    """An event that has a type is named by it."""
    for frame in frames:
        if isinstance(frame, str):
            yield frame
            continue
        yield f"event: {frame['type']}\ndata: " if "type" in frame else "data: "
        yield from json_pieces(frame)
        yield "\n\n"


def blocks(pieces: Iterable[str]) -> Iterator[bytes]:
    """Each but the last has `BLOCK_BYTES`."""
    held = bytearray()
    for piece in pieces:
        held += piece.encode()
        while len(held) >= BLOCK_BYTES:
            yield bytes(held[:BLOCK_BYTES])
            del held[:BLOCK_BYTES]
    if held:
        yield bytes(held)
