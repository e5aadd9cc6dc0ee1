"""One model under comparison, and what each prompt shows of it."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any

from selfspec.analysis.benchmark import Contender, ours
from selfspec.analysis.comparison import paper, running, tally
from selfspec.analysis.comparison.settings import Settings
from selfspec.analysis.comparison.tally import Tally
from selfspec.analysis.comparison.variants import DRAFTING, Variant, variants
from selfspec.analysis.turns import race
from selfspec.drafting.heads import head_search
from selfspec.drafting.heads.head_file import DESCRIPTION, HeadFile
from selfspec.errors import SelfspecError
from selfspec.loading.target import Target
from selfspec.options import Options
from selfspec.pipeline import Head, Pipeline
from selfspec.prompt_file import Entry
from selfspec.sampling.rules import make_rule
from selfspec.sampling.sampling import Sampling
from selfspec.text.prompts import RAW, Prompt

Sample = dict[str, Tally]  # What one prompt showed, for each draft, k and temperature.
UNTRIMMED = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}


class Subject:
    def __init__(
        self,
        target: Target,
        tokenizer: Any,
        settings: Settings,
        heads: Mapping[str, HeadFile],
        alone: bool,
        usual_head: Head = None,
    ) -> None:
        """It is `alone` if no other model is compared. Raises if the settings do not suit it."""
        self.target, self.settings = target, settings
        keys = head_search.keys_for(target.facts)
        self.heads = {name: head for name, head in heads.items() if head.fits(keys)}
        if heads and not self.heads and alone and not settings.drafts:
            raise SelfspecError("every head given was trained for another model")
        self._rule = settings.rule or "rejection"
        defaults = Options(draft_bits="none").but(**UNTRIMMED)
        new = partial(Pipeline, target, tokenizer, defaults, isolated=True)
        self.usual = new(usual_head)
        self._pipelines = {None: self.usual, "none": new("none")}
        self._pipelines |= {name: new(head) for name, head in self.heads.items()}
        self._digests: dict[str | None, str] = {x: f"|{_digest(heads[x])}" for x in self.heads}
        self.prompts = self.usual.prompts
        self.variants = variants(self.usual.drafts, settings, self.heads, alone)
        self.drafts = {  # As chains of a fixed length have them.
            x.name: self._pipelines[x.head].drafts.choose(x.options.but(num_draft_tokens=1))
            for x in self.variants
        }
        for variant, k in product(self.variants, (None, 2)):  # Warms everything up.
            if not callable(variant.options.draft):  # A function should see only real texts.
                self._contender(variant, num_draft_tokens=k, max_new_tokens=4)(Entry([0]))

    def encode(self, prompt: Prompt) -> list[int]:
        if self.settings.protocol == "running":
            return self.prompts.encode(prompt, Options(raw=self.settings.raw))
        longest = min(paper.LONGEST, self.prompts.max_positions - max(self.settings.k) - 1)
        text = self.prompts.render(prompt, RAW)[: 100 * paper.LONGEST]
        return self.prompts.tokenize(text, start=True)[:longest]

    def cells(self, variant: Variant) -> Iterator[tuple[int, float, str]]:
        """Each k and temperature, with its key in a sample."""
        digest = self._digests.get(variant.head, "")  # Another head may take a given one's name.
        for temperature, k in product(self.settings.temperatures, self.settings.k):
            yield k, temperature, f"{variant.name}|{k}|{float(temperature)}{digest}"

    def lasting(self, sample: Sample) -> Sample:
        """What may be stored. A function's code may change while its name stays."""
        functions = [x for x in self.variants if callable(x.options.draft)]
        passing = {key for variant in functions for *_, key in self.cells(variant)}
        return {key: counts for key, counts in sample.items() if key not in passing}

    def missing(self, sample: Sample) -> list[Variant]:
        return [x for x in self.variants if any(key not in sample for *_, key in self.cells(x))]

    def measure(self, prompt: list[int], number: int, wanted: Sequence[Variant]) -> Sample:
        settings, model, sample = self.settings, self.target.model, Sample()
        seed, generates = settings.seed + number, settings.protocol == "running"
        target = paper.Reader(model, model.route, model.lm_head, prompt)
        timed = settings.times(number)
        temperatures = settings.temperatures if generates or timed else ()
        reply = self._reply(prompt) if generates else []
        for variant in wanted:
            draft = paper.reader_for(self.drafts[variant.name], prompt)
            shared = paper.divergence(target, draft) if draft else {}
            generated = {x: self._generate(variant, prompt, x, seed, timed) for x in temperatures}
            if generates:
                shared |= running.divergence(self.drafts[variant.name], prompt, reply)
            for k, temperature, key in self.cells(variant):
                sample[key] = generated.get(temperature, {}).get(k, {}) | shared
                if draft and not generates:
                    rule = make_rule(self._rule, Sampling(temperature), seed, model.vocabulary)
                    length = paper.accepted_prefix(target, draft, rule, k)
                    sample[key] |= tally.of_rounds([length], length < k, k)
        return sample

    def _contender(self, variant: Variant, **options: Any) -> Contender:
        drafting = {name: getattr(variant.options, name) for name in DRAFTING}
        return ours(self._pipelines[variant.head], **drafting, **options)

    def _generate(
        self, variant: Variant, prompt: list[int], temperature: float, seed: int, timed: bool
    ) -> dict[int, Tally]:
        """Plain decoding, the adaptive budget and each k, in an order that rotates with `seed`."""
        limit = min(self.settings.max_new_tokens, self.prompts.max_positions - len(prompt))
        lengths = self.settings.k
        common = {"temperature": temperature, "rule": self._rule, "max_new_tokens": limit}
        runs: dict[Any, Contender] = {
            k: self._contender(variant, num_draft_tokens=k, seed=seed, **common) for k in lengths
        }
        if timed:
            runs["plain"] = ours(self._pipelines[variant.head], draft="none", seed=seed, **common)
            runs["adaptive"] = self._contender(variant, **common)  # A seed would fix its costs.
        trials = {name: one for name, (one,) in race(runs, [Entry(prompt)], first=seed).items()}
        tallies = {k: running.rounds(trials[k].origins, k, limit) for k in lengths}
        if timed:
            stats = {name: trial.result.stats for name, trial in trials.items()}
            adaptive = running.speed(stats["adaptive"], stats["plain"])
            for k in lengths:
                tallies[k] |= running.speed(stats[k], stats["plain"])
                tallies[k] |= {f"adaptive_{name}": counts for name, counts in adaptive.items()}
        return tallies

    def _reply(self, prompt: list[int]) -> list[int]:
        limit = self.settings.max_new_tokens
        reply = self.usual.generate(prompt, draft="none", temperature=0, max_new_tokens=limit)
        return reply.token_ids


def _digest(head: HeadFile) -> str:
    """The description holds the weights' checksum."""
    assert head.folder
    return hashlib.sha256((head.folder / DESCRIPTION).read_bytes()).hexdigest()[:16]
