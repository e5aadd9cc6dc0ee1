"""Reads generations out of an engine: one as it comes, or many in their order."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import TypeVar

from selfspec.engine.engine import Engine
from selfspec.engine.generation import Generation
from selfspec.engine.results import Chunk
from selfspec.errors import SelfspecError

READ_AHEAD = 16  # Tokens that others' steps may add to a stream that nobody is reading.
WINDOW = 8  # Batches' worth of replies that may wait to be read, behind one that is long.
Item = TypeVar("Item")


def stream(engine: Engine, generation: Generation) -> Generator[Chunk]:
    """It joins the engine when its first chunk is asked for, and leaves if it is closed."""
    generation.most_unread = READ_AHEAD
    try:
        engine.add(generation)
        yield from _chunks(engine, generation, lambda: None)
    finally:
        generation.cancel()


def in_order(
    engine: Engine, items: Iterable[Item], request: Callable[[Item], Generation], batch_size: int
) -> Generator[tuple[Item, Iterator[Chunk]]]:
    """Runs a request for each item, in batches. Read each item's chunks before taking the next.

    Bad input raises in its turn, after the replies before it: from the item's chunks if `request`
    refused it, and from here if `items` did.
    """
    queue: deque[tuple[Item, Generation | SelfspecError]] = deque()
    source, unreadable = iter(items), None

    def top_up() -> None:
        """Only one batch is in the engine at a time, so that other callers get their turn."""
        nonlocal source, unreadable
        try:
            while len(queue) < WINDOW * batch_size and len(_unfinished(queue)) < batch_size:
                item = next(source)
                queue.append((item, _added(engine, request, item)))
        except StopIteration:
            pass
        except SelfspecError as error:
            source, unreadable = iter(()), error

    try:
        top_up()
        while queue:
            yield queue[0][0], _chunks(engine, queue[0][1], top_up)
            queue.popleft()
            top_up()
    finally:
        for generation in _unfinished(queue):
            generation.cancel()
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


def _unfinished(queue: Iterable[tuple[object, Generation | SelfspecError]]) -> list[Generation]:
    return [x for _, x in queue if isinstance(x, Generation) and not x.finished]


def _chunks(
    engine: Engine, generation: Generation | SelfspecError, before_step: Callable[[], None]
) -> Iterator[Chunk]:
    if isinstance(generation, SelfspecError):
        raise generation
    while not generation.finished or generation.chunks:  # It finishes after its last chunk.
        if generation.chunks:
            yield generation.chunks.popleft()
        else:
            before_step()
            engine.run_until(lambda: generation.chunks or generation.finished)
    if generation.error:
        raise generation.error
