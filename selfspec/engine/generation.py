"""A sequence that chooses its own tokens, turns them into text and knows when to stop."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter
from typing import NamedTuple

import numpy as np

from selfspec.blocks.readout import Logits
from selfspec.blocks.tree import Tree
from selfspec.engine.results import Chunk, Result
from selfspec.engine.sequence import Sequence
from selfspec.errors import SelfspecError
from selfspec.options import Options
from selfspec.planning.drafts import Draft
from selfspec.planning.planner import Planner
from selfspec.sampling.constraint import Constraint
from selfspec.sampling.logprobs import Logprob, logprob
from selfspec.sampling.openers import at_own_odds
from selfspec.sampling.processors import process
from selfspec.sampling.rules import needs_fixed_drafts
from selfspec.sampling.sampling import Bias
from selfspec.sampling.scoring import Scoring
from selfspec.text.reasoning import ReasoningFormat
from selfspec.text.stream import TextStream


class Tenant(NamedTuple):
    """Whose a request is. What outlives the request is shared with no other tenant."""

    name: str
    recalls: bool  # Whether its texts may be drafted from each other, which shows in their timing.


OWNER = Tenant("", recalls=True)  # Of a `Decoder`, or of a command.


@dataclass(frozen=True)
class Extras:
    """What a client of the server can ask for, beyond the library's options."""

    bias: Bias | None = None
    grammar: str | None = None  # In Lark. It takes the place of the options' schema or regex.
    reasoning: ReasoningFormat | None = None  # How the reply may reason. See `TextStream`.
    openers: tuple[int, ...] = ()  # Tokens that begin a call in the answer's place.
    ignore_eos: bool = False
    top_logprobs: int = 0
    prompt_logprobs: bool = False
    tenant: Tenant = OWNER
    slice_key: object = field(default_factory=object)  # Its choices share a slice of time.


NO_EXTRAS = Extras(slice_key=None)


class Generation(Sequence):
    """Its `chunks` wait for a reader. With `most_unread` waiting, it takes no more passes."""

    def __init__(
        self,
        draft: Draft,
        planner: Planner,
        options: Options,
        text: TextStream,
        constraint: Constraint | None = None,
        extras: Extras = NO_EXTRAS,
        scoring: Scoring | None = None,
    ) -> None:
        context = planner.context
        limit = min(len(context.tokens) + options.max_new_tokens, draft.runner.model.max_positions)
        super().__init__(draft, planner, limit, options.batch_size)
        self.chunks: deque[Chunk] = deque()
        self.most_unread, self.scores_prompt = limit, extras.prompt_logprobs
        self.logprobs: list[Logprob] = []  # Of the new tokens, if the options ask.
        self.prompt_logprobs: list[Logprob] = []  # From its second token on.
        self._unscored: deque[tuple[np.ndarray, int]] = deque()  # Its tokens, with their logits.
        self.slice_key = extras.slice_key
        repeats = needs_fixed_drafts(context.rule, options.seed)
        self.timed_drafts = self.slice_key is not None and not repeats
        self._rule, self._ends, self._text = context.rule, context.ends, text
        self._pieces: list[str] = []
        self.reasoned = 0  # How many of the new tokens are known to be reasoning.
        self._openers = extras.openers
        self._options, self._constraint, self._top = options, constraint, extras.top_logprobs
        self._scoring, sampling = scoring, context.rule.sampling
        changed = sampling.penalises or options.logits_processors or constraint or scoring
        self.greedy = not (
            sampling.temperature or changed or options.logprobs or self.scores_prompt
        )
        if not self.scores_prompt and not options.max_new_tokens:
            self._finish(Chunk(), "length")

    @property
    def stop_string(self) -> str | None:
        """The stop string that ended it, if one did."""
        return self._text.stop

    @property
    def wants_pass(self) -> bool:
        return super().wants_pass and len(self.chunks) < self.most_unread and not self._unscored

    @property
    def behind(self) -> bool:
        return not self.finished and (self.logits is not None or bool(self._unscored))

    def read(self, chunk: Tree, logits: Logits | None) -> None:
        if self.scores_prompt and logits is not None:
            self._unscored += zip(logits.values, self.tokens[self.state.length + 1 :], strict=False)
        super().read(chunk, logits)

    def advance(self, has_time: Callable[[], bool]) -> None:
        while self.behind and has_time():
            if self._unscored:
                logits, token = self._unscored.popleft()
                self.prompt_logprobs.append(logprob(_finite(logits), token, self._top))
            elif self.logits is not None and self._options.max_new_tokens:
                token = self._choose(_finite(self.logits))
                self._emit(token, *self.push(token))
            else:
                self._finish(Chunk(), "length")

    def leave(self) -> None:
        super().leave()
        self._unscored.clear()

    def _choose(self, logits: np.ndarray) -> int:
        rule, processors = self._rule, self._options.logits_processors
        scores = self._penalised(logits)
        if processors:
            scores = process(processors, self.tokens, scores)
        if self._constraint:
            free, scores = scores, self._constraint.mask(scores)
            self._constraint.check()
            if self._openers and self._text.awaits_answer:
                scores = at_own_odds(self._openers, free, scores)
        if (processors or self._constraint or self._scoring) and not np.isfinite(scores.max()):
            raise SelfspecError("the grammar or the logits processors leave no token to choose")
        token = rule.choose(scores, len(self.tokens), self.candidates())
        if self._constraint:
            self._constraint.push(token)
        if self._options.logprobs:
            self.logprobs.append(logprob(logits, token, self._top))
        return token

    def _penalised(self, logits: np.ndarray) -> np.ndarray:
        sampling, scoring, grammar = self._rule.sampling, self._scoring, self._constraint
        if not scoring:
            return sampling.penalise(logits, self.tokens)
        scores = sampling.penalise(scoring.bias(logits, self.tokens), self.tokens)
        restricted = scoring.restrict(scores, self.tokens)
        # Where the two leave nothing, the user's grammar wins over the checkpoint's settings.
        return scores if grammar and np.isneginf(grammar.mask(restricted).max()) else restricted

    def _emit(self, token: int, origin: str, rung: str | None) -> None:
        piece = "" if token in self._ends else self._text.push(token)
        if self._text.in_reasoning:
            self.reasoned = len(self._pieces) + 1
        stops = token in self._ends or bool(self._constraint and self._constraint.complete())
        last = stops or self._text.stopped or len(self.tokens) == self.limit
        self._pieces.append(piece + self._text.close() if last else piece)

        stats, elapsed = self.stats, perf_counter() - self.joined
        stats.prefill_seconds = stats.prefill_seconds or elapsed
        stats.decode_seconds = elapsed - stats.prefill_seconds
        chunk = Chunk(self._pieces[-1])
        chunk.token_ids, chunk.origin, chunk.rung = (token,), origin, rung
        if last:
            self._finish(chunk, "stop" if stops or self._text.stopped else "length")
        else:
            self.chunks.append(chunk)

    def _finish(self, chunk: Chunk, reason: str) -> None:
        new = self.tokens[self.stats.num_prompt_tokens :]
        logprobs = [x.value for x in self.logprobs] if self._options.logprobs else None
        chunk.result = Result("".join(self._pieces), new, reason, self.stats, logprobs)
        self.chunks.append(chunk)
        self.finished = True


def _finite(logits: np.ndarray) -> np.ndarray:
    if not math.isfinite(logits[logits.argmax()]):  # Quicker than `max`, and it finds a NaN too.
        raise SelfspecError("the model gave NaN or infinite logits; its weights may be damaged")
    return logits
