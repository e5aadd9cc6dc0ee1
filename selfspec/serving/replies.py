"""From a generation's chunks to a reply's events."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate

from selfspec.engine.generation import Generation
from selfspec.engine.results import Chunk, Result
from selfspec.pipeline import Pipeline
from selfspec.sampling.logprobs import Logprob
from selfspec.serving.events import (
    Drafts,
    End,
    Event,
    Reasoning,
    Score,
    ScoredTokens,
    Text,
    Vocabulary,
)
from selfspec.serving.reply_parser import ReplyParser
from selfspec.serving.request import Request


class Reply(ABC):
    """One choice of a request."""

    def __init__(self, pipeline: Pipeline, asked: Request, generation: Generation) -> None:
        self.generation, self._asked, self._scored = generation, asked, 0
        # This may be slow or fail, so it must not wait for the first event.
        self._vocabulary = Vocabulary(pipeline.grammars.index) if asked.logprobs else None

    def read(self, chunks: list[Chunk]) -> Iterator[Event]:
        """What the generation's next chunks add. The last ones give an `End`."""
        tokens, result = [chunk for chunk in chunks if chunk.token_ids], chunks[-1].result
        if self._asked.return_drafts:
            yield Drafts(tokens)
        if self._vocabulary is not None:
            first, self._scored = self._scored, self._scored + len(tokens)
            logprobs = self.generation.logprobs[first : self._scored]
            yield ScoredTokens(self._scores(logprobs), self._vocabulary, self.generation.reasoned)
        yield from self._content(chunks, result)
        if result:
            yield self._end(result)

    @abstractmethod
    def _scores(self, logprobs: list[Logprob]) -> list[Score]: ...

    @abstractmethod
    def _content(self, chunks: list[Chunk], result: Result | None) -> Iterator[Event]: ...

    def _end(self, result: Result) -> End:
        return End(
            "stop" if result.finish_reason == "stop" else "length", self.generation.stop_string
        )


class ChatReply(Reply):
    def __init__(
        self, pipeline: Pipeline, asked: Request, generation: Generation, parser: ReplyParser
    ) -> None:
        super().__init__(pipeline, asked, generation)
        self._parser, self._ends = parser, pipeline.ends
        self._reasoning, self._called = "", False
        self._lengths: list[int] = []  # Of each token's text.

    def _scores(self, logprobs: list[Logprob]) -> list[Score]:
        placed = enumerate(logprobs, self._scored - len(logprobs))
        return [Score(x.token, x.value, x.top, at) for at, x in placed if x.token not in self._ends]

    def _content(self, chunks: list[Chunk], result: Result | None) -> Iterator[Event]:
        end = super()._end(result) if result else None
        reasoning, text, calls = self._parser.push("".join(chunks), end)
        self._lengths += map(len, chunks)
        self._reasoning += reasoning
        self._called |= bool(calls)
        if reasoning:
            yield Reasoning(reasoning)
        if text:
            yield Text(text)
        yield from calls

    def _end(self, result: Result) -> End:
        end = super()._end(result)
        if self._reasoning:
            place = result.text.find(self._reasoning) + len(self._reasoning)
            end = end._replace(
                reasoning_tokens=1 + bisect_left([*accumulate(self._lengths)], place)
            )
        return end._replace(reason="calls") if self._called and end.reason == "stop" else end
