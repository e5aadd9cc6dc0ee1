"""A sequence that chooses its own tokens, turns them into text and knows when to stop."""

from collections import deque
from collections.abc import Collection
from time import perf_counter

import numpy as np

from selfspec.decoding.drafts import DraftConfig
from selfspec.decoding.planner import Planner
from selfspec.decoding.results import Chunk, Result
from selfspec.decoding.sequence import Sequence
from selfspec.decoding.text import TextStream
from selfspec.errors import SelfspecError
from selfspec.options import Options


class Generation(Sequence):
    """Its `chunks` wait for a reader. With `most_unread` waiting, it takes no more passes."""

    def __init__(
        self, prompt: list[int], options: Options, draft: DraftConfig, planner: Planner,
        ends: Collection[int], text: TextStream,
    ) -> None:  # fmt: skip
        limit = min(len(prompt) + options.max_new_tokens, draft.runner.model.max_positions)
        super().__init__(prompt, limit, draft, planner, options.batch_size)
        self.chunks: deque[Chunk] = deque()
        self.most_unread = limit
        self._ends, self._text, self._pieces = ends, text, list[str]()
        self._logprobs: list[float] | None = [] if options.logprobs else None
        if options.max_new_tokens == 0:
            self._finish(Chunk(), "length")

    @property
    def wants_pass(self) -> bool:
        return super().wants_pass and len(self.chunks) < self.most_unread

    def advance(self) -> None:
        while self.logits is not None and not self.finished:
            token = self._choose(self.logits)
            self._emit(token, *self.push(token))

    def _choose(self, logits: np.ndarray) -> int:
        if not np.isfinite(logits.max()):
            raise SelfspecError("the model gave NaN or infinite logits; its weights may be damaged")
        rule = self.planner.rule
        penalised = rule.sampling.penalise(logits, self.tokens)
        token = rule.choose(penalised, len(self.tokens), self.candidates())
        if self._logprobs is not None:
            shifted = logits - logits.max()
            self._logprobs.append(float(shifted[token] - np.log(np.exp(shifted).sum())))
        return token

    def _emit(self, token: int, origin: str, rung: str | None) -> None:
        piece = "" if token in self._ends else self._text.push(token)
        last = token in self._ends or self._text.stopped or len(self.tokens) == self.limit
        self._pieces.append(piece + self._text.close() if last else piece)

        stats, elapsed = self.stats, perf_counter() - self.joined
        stats.prefill_seconds = stats.prefill_seconds or elapsed
        stats.decode_seconds = elapsed - stats.prefill_seconds
        chunk = Chunk(self._pieces[-1])
        chunk.token_ids, chunk.origin, chunk.rung = (token,), origin, rung
        if last:
            self._finish(chunk, "stop" if token in self._ends or self._text.stopped else "length")
        else:
            self.chunks.append(chunk)

    def _finish(self, chunk: Chunk, reason: str) -> None:
        new = self.tokens[self.stats.num_prompt_tokens :]
        chunk.result = Result("".join(self._pieces), new, reason, self.stats, self._logprobs)
        self.chunks.append(chunk)
        self.finished = True
