"""Reads generations out of an engine: one as it comes, or many in their order."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import islice
from typing import TypeVar

from selfspec.decoding.engine import Engine
from selfspec.decoding.generation import Generation
from selfspec.decoding.results import Chunk
from selfspec.errors import SelfspecError

READ_AHEAD = 16  # Tokens that others' steps may add to a stream that nobody is reading.
WINDOW = 8  # Batches' worth of requests that are queued, so that one long reply leaves no gaps.
Item = TypeVar("Item")


def stream(engine: Engine, generation: Generation) -> Generator[Chunk]:
    """It joins the engine when its first chunk is asked for, and leaves if it is closed."""
    generation.most_unread = READ_AHEAD
    try:
        engine.add(generation)
        yield from _chunks(engine, generation)
    finally:
        generation.finished = True


def in_order(
    engine: Engine, items: Iterable[Item], request: Callable[[Item], Generation], batch_size: int
) -> Generator[tuple[Item, Iterator[Chunk]]]:
    """Runs a request for each item, in batches. Read each item's chunks before taking the next.

    Bad input raises in its turn, after the replies before it: from the item's chunks if `request`
    refused it, and from here if `items` did.
    """
    queue: deque[tuple[Item, Generation | SelfspecError]] = deque()
    source, unreadable = iter(items), None
    try:
        while True:
            try:
                for item in islice(source, WINDOW * batch_size - len(queue)):
                    queue.append((item, _added(engine, request, item)))
            except SelfspecError as error:
                source, unreadable = iter(()), error
            if not queue:
                break
            yield queue[0][0], _chunks(engine, queue[0][1])
            queue.popleft()
    finally:
        for _, generation in queue:
            if isinstance(generation, Generation):
                generation.finished = True
    if unreadable:
        raise unreadable


def _added(
    engine: Engine, request: Callable[[Item], Generation], item: Item
) -> Generation | SelfspecError:
    try:
        engine.add(generation := request(item))
    except SelfspecError as error:
        return error
    return generation


def _chunks(engine: Engine, generation: Generation | SelfspecError) -> Iterator[Chunk]:
    if isinstance(generation, SelfspecError):
        raise generation
    while True:
        engine.run_until(lambda: generation.chunks or generation.finished)
        if not generation.chunks:
            break
        yield generation.chunks.popleft()
    if generation.error:
        raise generation.error
