"""Text or token ids, continued with no chat template."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate

from selfspec.engine.generation import Extras, Generation, Tenant
from selfspec.engine.results import Chunk, Result
from selfspec.pipeline import Pipeline
from selfspec.sampling.logprobs import Logprob
from selfspec.serving.events import Event, Score, Text
from selfspec.serving.generations import EncodedPrompt, generations
from selfspec.serving.replies import Reply
from selfspec.serving.request import CompletionRequest
from selfspec.text.stream import TextStream


def completion_replies(pipeline: Pipeline, asked: CompletionRequest, tenant: Tenant) -> list[Reply]:
    options = asked.options(replace(pipeline.defaults, system=None, raw=True))
    extras = Extras(tenant=tenant)
    replies: list[Reply] = []
    for prompt in asked.prompts:
        ids = pipeline.prompts.encode(prompt, options)
        echo = Echo(pipeline, prompt, ids) if asked.echo else None
        for generation in generations(pipeline, asked, EncodedPrompt(ids, prompt, options), extras):
            replies.append(CompletionReply(pipeline, asked, generation, echo))
    return replies


class Echo:
    """A prompt's text, and where each of its tokens begins in that."""

    def __init__(self, pipeline: Pipeline, prompt: str | list[int], ids: list[int]) -> None:
        stream = TextStream(pipeline.prompts.tokenizer, ())
        pieces = [stream.push(token) for token in ids]
        self.text = prompt if isinstance(prompt, str) else "".join(pieces) + stream.close()
        self.ids, self.offsets = ids, list(accumulate(map(len, pieces[:-1]), initial=0))


class CompletionReply(Reply):
    def __init__(
        self,
        pipeline: Pipeline,
        asked: CompletionRequest,
        generation: Generation,
        echo: Echo | None,
    ) -> None:
        super().__init__(pipeline, asked, generation)
        self._echo = echo  # None once the first event has carried it.
        self._length = len(echo.text) if echo else 0  # Of the text so far.
        # For offsets. The chunks' own text comes late where it might begin a stop string.
        self._unheld = TextStream(pipeline.prompts.tokenizer, (), generation.tokens)

    def _scores(self, logprobs: list[Logprob]) -> list[Score]:
        scores = []
        if echo := self._echo:
            read = zip(self.generation.prompt_logprobs, echo.offsets[1:], strict=True)
            scores = [Score(echo.ids[0], None, {})]
            scores += (Score(x.token, x.value, x.top, offset) for x, offset in read)
        for x in logprobs:
            scores.append(Score(x.token, x.value, x.top, self._length))
            self._length += len(self._unheld.push(x.token))
        return scores

    def _content(self, chunks: list[Chunk], result: Result | None) -> Iterator[Event]:
        echo, self._echo = self._echo, None
        yield Text((echo.text if echo else "") + "".join(chunks))
