"""What a reply is made of, whichever API carries it."""

from typing import Any, Literal, NamedTuple

from selfspec.engine.results import Chunk
from selfspec.serving.tool_formats.base import Call


class Reasoning(NamedTuple):
    text: str


class Text(NamedTuple):
    text: str


class Spelling(NamedTuple):
    name: str
    data: bytes


class Vocabulary(dict[int, Spelling]):
    """Each token is spelled when it is first looked up."""

    def __init__(self, index: Any) -> None:
        self._index = index

    def __missing__(self, token: int) -> Spelling:
        # llguidance marks special tokens with this byte, and so drops it.
        data = self._index.decode_bytes([token]) or b"\xff"
        try:
            name = data.decode()
        except UnicodeError:  # OpenAI's way of writing these keeps them all distinct.
            name = "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
        return self.setdefault(token, Spelling(name, data))


class Score(NamedTuple):
    token: int
    logprob: float | None  # Nothing predicts a prompt's first token.
    top: dict[int, float]
    offset: int = 0  # In a completion's text, or among a chat reply's tokens.


class ScoredTokens(NamedTuple):
    tokens: list[Score]
    vocabulary: Vocabulary
    reasoned: int = 0  # How many of the reply's first tokens are by now known to be reasoning.


class Drafts(NamedTuple):
    """The tokens as they came, each with the source that guessed it."""

    chunks: list[Chunk]


class End(NamedTuple):
    reason: Literal["stop", "calls", "length"]
    stop: str | None = None  # The stop string, if one ended it.
    reasoning_tokens: int = 0


Event = Reasoning | Text | Call | ScoredTokens | Drafts | End


class Usage(NamedTuple):
    """In tokens, for all of a request's choices. A prompt counts once."""

    prompt: int
    cached: int  # Of the prompt's.
    new: int
