"""What the two routes share in writing a generation in the API's terms."""

from abc import ABC, abstractmethod
from typing import ClassVar

from selfspec.engine.generation import Generation
from selfspec.engine.results import Chunk
from selfspec.pipeline import Pipeline
from selfspec.sampling.logprobs import Logprob
from selfspec.serving.protocol import Json


class Choice(ABC):
    """Either method takes the generation's chunks in their order."""

    id_prefix: ClassVar[str]
    objects: ClassVar[tuple[str, str]]  # The API's names for a whole response, and for an event.

    def __init__(self, pipeline: Pipeline, generation: Generation, scored: bool) -> None:
        """If it is `scored`, it comes with log-probabilities."""
        self.generation, self._scored, self._written = generation, scored, 0
        if scored:  # This may be slow or fail, so it must not wait for the first event.
            self._index = pipeline.grammars.index

    def event(self, chunks: list[Chunk]) -> Json | None:
        """For a stream: what some more chunks add, if anything."""
        return self.whole(chunks)

    @abstractmethod
    def whole(self, chunks: list[Chunk]) -> Json: ...

    def _logprobs(self, chunks: list[Chunk]) -> list[Logprob]:
        first = self._written
        self._written += sum(len(chunk.token_ids) for chunk in chunks)
        return self.generation.logprobs[first : self._written]

    def _bytes(self, token: int) -> bytes:
        # llguidance marks special tokens with this byte, and so drops it.
        return self._index.decode_bytes([token]) or b"\xff"

    def _name(self, token: int) -> str:
        """OpenAI's way of writing a token that is not whole characters keeps them all distinct."""
        data = self._bytes(token)
        try:
            return data.decode()
        except UnicodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def finish_reason(chunks: list[Chunk]) -> str | None:
    return chunks[-1].result.finish_reason if chunks and chunks[-1].result else None
