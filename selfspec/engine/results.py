"""What a generation gives."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from selfspec.engine.stats import Stats


@dataclass(frozen=True)
class Result:
    text: str  # Ends before a stop string.
    token_ids: list[int]  # New tokens only, with the end token if one came.
    finish_reason: str  # "stop" or "length".
    stats: Stats
    logprobs: list[float] | None = None  # The target's own, before any penalty or temperature.

    def as_dict(self) -> dict[str, Any]:
        fields = vars(self) | {"stats": self.stats.as_dict()}
        return {name: value for name, value in fields.items() if value is not None}


class Chunk(str):
    """The text that one token completed, which may be none. The last chunk has the `result`."""

    token_ids: tuple[int, ...] = ()
    origin: str = "plain"  # Or accepted, recovered or bonus.
    rung: str | None = None  # For an accepted token, the cheapest draft that guessed it.
    result: Result | None = None

    @property
    def text(self) -> str:
        return str(self)


def result_of(chunks: Iterable[Chunk]) -> Result:
    """Reads a stream to its end."""
    found = deque(chunks, maxlen=1)[0].result
    assert found
    return found
