"""The soak's cases. Each loads one model twice, and runs random batches beside plain decoding."""

import os
import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch

from selfspec.analysis.benchmark import built_in_prompts
from selfspec.engine.results import Result, result_of
from selfspec.engine.streams import in_order
from selfspec.errors import SelfspecError
from selfspec.host.files import MATCHED
from selfspec.loading.gguf.location import is_gguf
from selfspec.loading.opening import open_model
from selfspec.options import DRAFTS, Options, draft_name
from selfspec.pipeline import Pipeline
from selfspec.precision import KV_CACHE_DTYPES, QUANTIZE, Precision

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import tiny

MODELS = [*(f"tiny:{family}" for family in tiny.FAMILIES), *MATCHED, tiny.SMOL]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
PRECISIONS = [Precision(*x) for x in product([None, *QUANTIZE], KV_CACHE_DTYPES)]
BATCH_SIZES = 1, 1, 1, 2, 2, 3, 4, 6, 8, 12, 16
LARGE = 50_000_000  # Parameters. A larger model gets fewer and shorter texts.


class Size(NamedTuple):
    tokens: int  # A case ends with the batch that brings it to this many.
    longest_reply: int
    passages: Sequence[int]  # Lengths, for a prompt's shared beginning and for its own part.


SMALL_CASE = Size(2000, 120, (1, 3, 10, 20, 30, 60, 100, 230))
LARGE_CASE = Size(700, 48, (1, 2, 3, 5, 5, 10, 10, 15, 20, 20, 30, 100))


class Text(NamedTuple):
    prompt: list[int]
    options: dict[str, Any]
    plain: Result


class Trial(NamedTuple):
    labels: dict[str, str]  # Its row in each of the report's tables.
    text: Text
    draft: dict[str, Any]
    drafted: Result


class Case:
    """Models take turns, and each goes through every precision. All else is drawn at random."""

    def __init__(self, models: Sequence[str], seed: int, number: int) -> None:
        turn, place = divmod(number, len(models))
        self.name, self.random = models[place], random.Random(f"{seed} {number}")
        precision = PRECISIONS[(seed + turn + place) % len(PRECISIONS)]
        dtype = list(DTYPES)[(turn + turn // len(PRECISIONS)) % len(DTYPES)]
        threads = self.random.choice([1, 1, 1, 1, 2, os.cpu_count()])
        head = self.random.random() < 0.7
        self.plain = load(self.name, dtype, precision, 1 if self.name in MODELS else None, False)
        self.drafting = load(self.name, dtype, precision, threads, head)
        # By the clock, a small model would hardly draft. By the table, a case also repeats exactly.
        self.drafting.costs.fixed = repeats = self.random.random() < 0.85
        if full_store := self.random.random() < 0.4:  # Recall then forgets in every round.
            self.drafting.engine.store.most_bytes = 30_000
        self.setting = f"{threads=}, {head=}, {repeats=}, {full_store=}"

        target = self.plain.target
        self.size = LARGE_CASE if target.facts.parameters > LARGE else SMALL_CASE
        weights = target.precision.quantize or (dtype if is_tiny(self.name) else "as stored")
        self.precision = weights + ", fp16 cache" * precision.half_cache
        self.corpus = [x for y in built_in_prompts() for x in self.plain.prompts.encode(y.prompt)]
        window = self.plain.drafts.choose(Options(draft="none")).runner.new_state().window.reach
        self.beginnings = [self._passage(), self._passage(), self._passage(window)]
        self.texts: list[Text] = []

    def trials(self) -> Iterator[Trial]:
        tokens = 0
        while tokens < self.size.tokens:
            for trial in self._batch(self.random.choice(BATCH_SIZES)):
                tokens += len(trial.text.plain.token_ids)
                yield trial

    def _batch(self, places: int) -> Iterator[Trial]:
        """There may be more prompts than places, and several drafts side by side."""
        texts = [self._text() for _ in range(places + self.random.randint(0, min(places, 4)))]
        kinds = [self._draft() for _ in range(self.random.choice([1, 1, 3]))]
        drafts = self.random.choices(kinds, k=len(texts))
        requests = [
            self.drafting.request(text.prompt, batch_size=places, **text.options, **draft)
            for text, draft in zip(texts, drafts, strict=True)
        ]
        planners = [type(x.planner).__name__.removesuffix("Planner").lower() for x in requests]
        with closing(in_order(self.drafting.engine, requests, lambda x: x, places)) as replies:
            results = [result_of(chunks) for _, chunks in replies]
        for text, draft, planner, drafted in zip(texts, drafts, planners, results, strict=True):
            labels = {
                "family": self.name,
                "draft": f"{draft_name(draft['draft'])} {planner}".strip(),
                "precision": self.precision,
                "batch size": f"{places:2}",
            }
            yield Trial(labels, text, draft, drafted)
        # A later prompt may carry on from this reply, and so from the state that drafts left.
        self.beginnings[0] = text.prompt + text.plain.token_ids

    def function(self, tokens: list[int]) -> list[int]:
        """A user's draft that knows the plain replies, and gets every seventh token wrong."""
        for text in reversed(self.texts):
            if (whole := text.prompt + text.plain.token_ids)[: len(tokens)] == tokens:
                ahead = range(len(tokens), len(whole))
                return [whole[place] if place % 7 else 0 for place in ahead]
        return []

    def _text(self) -> Text:
        """Most have come before, as a rule with another draft and in other company."""
        if len(self.texts) > 4 and self.random.random() < 0.6:
            return self.random.choice(self.texts)
        prompt, options = self._prompt(), self._sampling()
        self.plain.engine.forget()
        plain = self.plain.generate(prompt, draft="none", **options)
        self.texts.append(Text(prompt, options, plain))
        return self.texts[-1]

    def _passage(self, more: int = 0) -> list[int]:
        """Scraps of real text. Some come twice, which gives lookup something to find."""
        length, ids = self.random.choice(self.size.passages) + more, list[int]()
        while len(ids) < length:
            ids += self.corpus[self.random.randrange(len(self.corpus)) :][:40]
        return ids[:length]

    def _prompt(self) -> list[int]:
        beginning = self.random.choice([[], [], [], *self.beginnings])
        return (beginning + self._passage())[: self.plain.model.max_positions * 3 // 4]

    def _sampling(self) -> dict[str, Any]:
        pick = self.random.choice
        greedy = dict(
            temperature=0,
            repetition_penalty=pick([1, 1.1, 1.3, 2]),
            max_new_tokens=self.random.randint(1, self.size.longest_reply),
            stop=pick([[], [], [], ["q", "the "]]),
            logprobs=self.random.random() < 0.9,
        )
        sampled = dict(
            temperature=pick([0.3, 0.7, 1, 1.4]),
            top_k=pick([0, 0, 5, 40]),
            top_p=pick([1, 1, 0.9, 0.6]),
            min_p=pick([0, 0, 0.05]),
            seed=self.random.getrandbits(32),
            rule="coupled",
        )
        return greedy if self.random.random() < 0.4 else greedy | sampled

    def _draft(self) -> dict[str, Any]:
        """Draws until the options suit each other and the model."""
        pick, model = self.random.choice, self.drafting.model
        while True:
            name, branch = (
                pick([*DRAFTS, "auto", "auto", "low-bit", self.function]),
                pick(model.route),
            )
            layer = branch.layer
            skips = f"{layer}", f"{layer}:{branch.kind}", f"{layer}-{layer + 1}"
            routes: list[dict[str, Any]] = [{}, {}, {"exit_layer": layer}, {"skip": pick(skips)}]
            draft: dict[str, Any] = dict(
                draft=name,
                draft_bits=pick([None, "none", 4, 4, 8]),
                num_draft_tokens=pick([1, 2, 3, 4, 9]) if self.random.random() < 0.3 else None,
            )
            draft |= pick(routes)
            with suppress(SelfspecError):
                self.drafting.drafts.choose(Options(**draft))
                return draft


def is_tiny(name: str) -> bool:
    return name.startswith("tiny:")


def load(name: str, dtype: str, precision: Precision, threads: int | None, head: bool) -> Pipeline:
    """A tiny model is built in `dtype`, with a random head and any prediction layer.

    A checkpoint keeps its own of all three.
    """
    if is_tiny(name):
        module = tiny.build(name.removeprefix("tiny:")).to(DTYPES[dtype])
        target = open_model(module, precision=precision).load(threads)
        if name.startswith("tiny:qwen3_5"):
            target = tiny.with_mtp(target, module)
        chosen = tiny.untrained_head(target) if head else "none"
        return Pipeline(target, tiny.tokenizer(end="</s>"), head=chosen)
    if is_gguf(name):  # It runs as it is stored, since most are quantised already.
        precision = Precision(None, precision.kv_cache_dtype)
    source = open_model(name, "cpu", precision=precision)
    return Pipeline.open(source, head=None if head else "none", threads=threads)
