"""/v1/completions: text or token ids, continued with no chat template."""

from dataclasses import replace
from itertools import accumulate

from selfspec.engine.generation import Extras, Generation, Tenant
from selfspec.engine.results import Chunk
from selfspec.pipeline import Pipeline
from selfspec.sampling.logprobs import Logprob
from selfspec.serving.choices import Choice, finish_reason
from selfspec.serving.generations import generations, options_for
from selfspec.serving.protocol import CompletionRequest, Json
from selfspec.text.stream import TextStream


def completion_choices(
    pipeline: Pipeline, asked: CompletionRequest, tenant: Tenant
) -> list[Choice]:
    scored = asked.logprobs is not None
    options = options_for(asked, replace(pipeline.defaults, system=None), raw=True, logprobs=scored)
    extras = Extras(
        top_logprobs=asked.logprobs or 0, prompt_logprobs=scored and asked.echo, tenant=tenant
    )
    choices: list[Choice] = []
    for prompt in asked.prompt:
        ids = pipeline.prompts.encode(prompt, options)
        echo = Echo(pipeline, prompt, ids) if asked.echo else None
        for generation in generations(pipeline, asked, ids, True, options, extras):
            choices.append(CompletionChoice(pipeline, generation, echo, scored))
    return choices


class Echo:
    """A prompt's text, and where each of its tokens begins in that."""

    def __init__(self, pipeline: Pipeline, prompt: str | list[int], ids: list[int]) -> None:
        stream = TextStream(pipeline.prompts.tokenizer, ())
        pieces = [stream.push(token) for token in ids]
        self.text = prompt if isinstance(prompt, str) else "".join(pieces) + stream.close()
        self.ids, self.offsets = ids, list(accumulate(map(len, pieces[:-1]), initial=0))


class CompletionChoice(Choice):
    id_prefix, objects = "cmpl", ("text_completion", "text_completion")

    def __init__(
        self, pipeline: Pipeline, generation: Generation, echo: Echo | None, scored: bool
    ) -> None:
        super().__init__(pipeline, generation, scored)
        self._echo, self._length = echo, len(echo.text) if echo else 0
        # For offsets. The chunks' own text comes late where it might begin a stop string.
        self._unheld = TextStream(pipeline.prompts.tokenizer, (), generation.tokens)

    def whole(self, chunks: list[Chunk]) -> Json:
        echo, self._echo = self._echo, None
        logprobs = None
        if self._scored:
            scores: list[Logprob | None] = list(self._logprobs(chunks))
            ids = [token for chunk in chunks for token in chunk.token_ids]
            lengths = (len(self._unheld.push(token)) for token in ids)
            *offsets, self._length = accumulate(lengths, initial=self._length)
            if echo:  # Nothing predicts the first token.
                scores = [None, *self.generation.prompt_logprobs, *scores]
                ids, offsets = echo.ids + ids, echo.offsets + offsets
            logprobs = {
                "tokens": [self._name(token) for token in ids],
                "token_logprobs": [x and x.value for x in scores],
                "top_logprobs": [x and self._top(x) for x in scores],
                "text_offset": offsets,
            }
        text = (echo.text if echo else "") + "".join(chunks)
        return {"text": text, "logprobs": logprobs, "finish_reason": finish_reason(chunks)}

    def _top(self, score: Logprob) -> dict[str, float]:
        """The token itself is always among them. If two are spelled alike, the likelier stays."""
        found: dict[str, float] = {}
        for token, value in (*score.top.items(), (score.token, score.value)):
            found.setdefault(self._name(token), value)
        return found
