"""The soak's cases. Each loads one model twice, and runs random batches beside plain decoding."""

import os
import random
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from itertools import product
from typing import Any, NamedTuple

from soak_models import DTYPES, FAMILIES, FILES, MODELS, REAL, head_for, load, whose_turn
from soak_sources import Guesses, library_of
from soak_tiles import Tiles

from selfspec.analysis.benchmark import built_in_prompts
from selfspec.blocks.model import Branch
from selfspec.engine.results import Result, result_of
from selfspec.engine.streams import in_order
from selfspec.errors import SelfspecError
from selfspec.options import DRAFTS, Options, draft_name
from selfspec.pipeline import Pipeline
from selfspec.precision import KV_CACHE_DTYPES, QUANTIZE, Precision

PRECISIONS = [Precision(*x) for x in product([None, *QUANTIZE], KV_CACHE_DTYPES)]
THREADS = 1, 1, 1, 1, 2, os.cpu_count()
# These get more draws, since they have many forms, or suit few models.
FAVOURED = "auto", "auto", "low-bit", "layer-skip", "mtp", "mtp", "mtp"
LARGE = 50_000_000  # Parameters.
FIELDS = {"name": {"type": "string", "maxLength": 12}, "colour": {"enum": ["crimson", "emerald"]}}
ITEM = {
    "type": "object",
    "properties": FIELDS,
    "required": [*FIELDS],
    "additionalProperties": False,
}
GRAMMARS: list[dict[str, Any]] = [  # Each dictates some stretches, and leaves others free.
    {"regex": r"((Yes|No), because [a-z ]{1,12} is number [0-9]{1,3}\. ){2,6}"},
    {"json_schema": {"type": "array", "items": ITEM, "minItems": 2}},
]


class Size(NamedTuple):
    tokens: int  # A case ends with the batch that brings it to this many.
    longest_reply: int
    passages: Sequence[int]  # Lengths, for a prompt's shared beginning and for its own part.
    batches: Sequence[int]
    reuse: float  # The share of texts that have come before, and so need no plain decoding.


BATCHES = 1, 1, 1, 2, 2, 3, 4, 6, 8, 12, 16
SMALL_CASE = Size(1200, 120, (1, 3, 10, 20, 30, 60, 100, 230), BATCHES, 0.6)
FILE_CASE = SMALL_CASE._replace(tokens=1000, batches=(1, 1, 1, 2, 2, 3, 4, 8))
# A large model's time goes to reading weights. So it has more texts in a pass, and more tokens
# where its weights are quantised.
LARGE_CASE = Size(3000, 100, (1, 2, 3, 5, 5, 10, 10, 15, 20, 20, 30, 100), (*BATCHES, 16, 16), 0.8)
QUANTISED_CASE = LARGE_CASE._replace(tokens=8000)


class Text(NamedTuple):
    prompt: list[int]
    options: dict[str, Any]
    plain: Result


class Trial(NamedTuple):
    labels: dict[str, str]  # Its row in each of the report's tables.
    text: Text
    draft: dict[str, Any]
    drafted: Result
    sources: dict[str, tuple[int, int]]  # The guesses of each: drafted and accepted.


class Case:
    """Models take turns, and each goes through every precision. All else is drawn at random."""

    def __init__(self, models: Sequence[str], seed: int, number: int) -> None:
        self.name, turn = whose_turn(models, number)
        self.random, place = random.Random(f"{seed} {number}"), models.index(self.name)
        precision = PRECISIONS[(seed + turn + place) % len(PRECISIONS)]
        dtype = list(DTYPES)[(turn + turn // len(PRECISIONS)) % len(DTYPES)]
        threads = self.random.choice(THREADS)
        head = self.random.random() < 0.7
        thread_counts = 1 if self.name in MODELS else None, threads  # Plain, and drafting.
        (target, other), tokenizer = load(
            self.name, dtype, precision, thread_counts, seed + turn + place
        )
        self.tiles = Tiles(other.model.backend)
        self.plain = Pipeline(target, tokenizer, head="none")
        self.drafting = Pipeline(
            other, tokenizer, head=head_for(self.name, other) if head else "none"
        )
        # By the clock, a small model would hardly draft. By the table, a case also repeats exactly.
        self.drafting.costs.fixed = repeats = self.random.random() < 0.85
        if full_store := self.random.random() < 0.4:  # Recall then forgets in every round.
            self.drafting.engine.store.most_bytes = 30_000
        library = self.random.random() < 0.35
        self.setting = f"{threads=}, {head=}, {repeats=}, {full_store=}, {library=}"

        self.size = FILE_CASE if self.name in FILES else SMALL_CASE
        if target.facts.parameters > LARGE:
            self.size = QUANTISED_CASE if target.precision.quantize else LARGE_CASE
        weights = target.precision.quantize or (dtype if self.name in FAMILIES else "as stored")
        self.precision = weights + ", fp16 cache" * precision.half_cache
        self.labels = {"tensor type" if self.name in FILES else "family": self.name}
        self.labels["weights"] = "real" if self.name == REAL else "other"
        self.labels["precision"] = self.precision
        self.grammars = [dict[str, Any]()] * 10
        with suppress(SelfspecError):  # A user's tokenizer may not suit them.
            _ = self.plain.grammars.index
            self.grammars += GRAMMARS
        # Means take a while to measure, so a case has one set of them.
        self.mean = self._skip(self.random.choice(target.model.route)) + "=mean"
        self.corpus = [x for y in built_in_prompts() for x in self.plain.prompts.encode(y.prompt)]
        window = self.plain.drafts.choose(Options(draft="none")).runner.new_state().window.reach
        self.beginnings = [self._passage(), self._passage(), self._passage(window)]
        self.texts: list[Text] = []
        if library:  # Its texts will come again, so it has right guesses that the store lacks.
            texts = [x.prompt + x.plain.token_ids for x in (self._text() for _ in range(3))]
            self.drafting.library = library_of(target.model, texts)

    def trials(self) -> Iterator[Trial]:
        tokens = 0
        while tokens < self.size.tokens:
            for trial in self._batch(self.random.choice(self.size.batches)):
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
        guesses = list(map(Guesses, requests))
        with closing(in_order(self.drafting.engine, requests, lambda x: x, places)) as replies:
            results = [result_of(chunks) for _, chunks in replies]
        for text, draft, planner, drafted, own in zip(
            texts, drafts, planners, results, guesses, strict=True
        ):
            labels = {
                "draft": f"{draft_name(draft['draft'])} {planner}".strip(),
                "batch size": f"{places:2}",
            }
            yield Trial(self.labels | labels, text, draft, drafted, own.by_source())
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
        if len(self.texts) > 4 and self.random.random() < self.size.reuse:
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
            **pick(self.grammars),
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
            name = pick([*DRAFTS, *FAVOURED, self.function])
            branch = pick(model.route)
            skips = self._skip(branch), self._skip(branch), self.mean
            routes: list[dict[str, Any]] = [{}, {}, {"exit_layer": branch.layer}]
            routes.append({"skip": pick(skips)})
            bits = [None, "none", 4, 4, 8]
            if name == "layer-skip":
                bits += [None] * 3  # On a copy, its guesses count as the copy's.
                routes += [{"skip": x} for x in (*skips, *[f"0-{branch.layer}:experts=1"] * 2)]
            draft: dict[str, Any] = dict(
                draft=name,
                draft_bits=pick(bits),
                num_draft_tokens=pick([1, 2, 3, 4, 9]) if self.random.random() < 0.3 else None,
            )
            draft |= pick(routes)
            with suppress(SelfspecError):
                self.drafting.drafts.choose(Options(**draft))
                return draft

    def _skip(self, branch: Branch) -> str:
        layer = branch.layer
        return self.random.choice([f"{layer}", f"{layer}:{branch.kind}", f"{layer}-{layer + 1}"])
