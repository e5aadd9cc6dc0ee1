"""One model under comparison: what each prompt shows, and what they add up to."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

from selfspec.analysis.benchmark import Contender, ours
from selfspec.analysis.comparison import paper, running, tally
from selfspec.analysis.comparison.choices import Choice, choices, layout
from selfspec.analysis.comparison.settings import Settings
from selfspec.analysis.comparison.tally import Tally
from selfspec.analysis.turns import race
from selfspec.decoding.rules import make_rule
from selfspec.decoding.sampling import Sampling
from selfspec.drafting.drafter import predicted_speedup
from selfspec.loading.target import Target
from selfspec.options import Options
from selfspec.pipeline import Pipeline
from selfspec.prompt_file import Entry
from selfspec.prompts import RAW, Prompt

Sample = dict[str, Tally]  # What one prompt showed, for each draft, k and temperature.
TIMED = 5  # The paper's protocol generates no text, so only its first prompts are timed.
UNTRIMMED = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
METRICS = (
    "alpha", "acceptance", "tokens_per_round", "top1_agreement", "tv_distance",
    "log_perplexity_ratio", "draft_cost", "speedup", "adaptive_speedup",
)  # fmt: skip


class Subject:
    def __init__(self, target: Target, tokenizer: Any, settings: Settings) -> None:
        """Raises if the settings do not suit the model."""
        self.target, self.settings = target, settings
        defaults = Options(draft_bits="none").but(**UNTRIMMED)
        self.with_head = Pipeline(target, tokenizer, defaults)
        self.headless = Pipeline(target, tokenizer, defaults, head="none")
        self.prompts, self.choices = self.headless.prompts, choices(self.with_head.drafts, settings)
        self.drafts = {  # As chains of a fixed length have them.
            x.name: self._pipeline(x).drafts.choose(x.options.but(num_draft_tokens=1))
            for x in self.choices
        }
        self.with_head.generate([0], max_new_tokens=4)  # Warms everything up.

    def encode(self, prompt: Prompt) -> list[int]:
        if self.settings.protocol == "running":
            return self.prompts.encode(prompt, Options(raw=self.settings.raw))
        longest = min(paper.LONGEST, self.prompts.max_positions - max(self.settings.k) - 1)
        text = self.prompts.render(prompt, RAW)[: 100 * paper.LONGEST]
        return self.prompts.tokenize(text, start=True)[:longest]

    def measure(self, prompt: list[int], number: int) -> Sample:
        settings, model = self.settings, self.target.model
        sample: Sample = {_key(*cell): {} for cell in self._cells()}
        seed, generates = settings.seed + number, settings.protocol == "running"
        target = paper.Reader(model, model.route, prompt)
        timed = settings.temperatures if generates or number < TIMED else ()
        reply = self._reply(prompt) if generates else []
        for choice in self.choices:
            route = self.drafts[choice.name].route
            draft = paper.Reader(model, route, prompt) if route else None
            shared = paper.divergence(target, draft) if draft else {}
            for temperature in timed:
                for k, figures in self._generate(choice, prompt, temperature, seed).items():
                    sample[_key(choice, k, temperature)] |= figures
            if generates:
                shared |= running.divergence(self.drafts[choice.name], prompt, reply)
            for k, temperature in product(settings.k, settings.temperatures):
                figures = sample[_key(choice, k, temperature)]
                figures |= shared
                if draft and not generates:
                    rule = make_rule("rejection", Sampling(temperature), seed, model.vocabulary)
                    length = paper.accepted_prefix(target, draft, rule, k)
                    figures |= tally.of_rounds([length], length < k, k)
        return sample

    def rows(self, samples: Sequence[Sample]) -> Iterator[dict[str, Any]]:
        for choice, k, temperature in self._cells():
            tallies = [sample[_key(choice, k, temperature)] for sample in samples]
            row: dict[str, Any] = {
                "layout": layout(self.target.model),
                "layers": self.target.model.layers,
                "draft": choice.name,
                "k": k,
                "temperature": temperature,
                "protocol": self.settings.protocol,
                "exit_layer": choice.options.exit_layer,
                "skip": choice.options.skip,
                "head": choice.head,
                "prompts": len(tallies),
                "timed_prompts": sum("speedup" in one for one in tallies),
                "flags": choice.flags,
            }
            for name in METRICS:
                row[name], row[f"{name}_ci"] = tally.estimate(tallies, name)
            log, interval = row.pop("log_perplexity_ratio"), row.pop("log_perplexity_ratio_ci")
            known = row["acceptance"] is not None and row["draft_cost"] is not None
            known &= choice.name != "lookup"  # The formula assumes k guesses in every round.
            yield row | {
                "perplexity_ratio": None if log is None else math.exp(log),
                "perplexity_ratio_ci": interval and [math.exp(x) for x in interval],
                "predicted_speedup": (
                    predicted_speedup(row["acceptance"], k, row["draft_cost"]) if known else None
                ),
                "acceptance_by_position": [
                    tally.estimate(tallies, f"position {i}")[0] for i in range(k)
                ],
                "alpha_by_prompt": [tally.estimate([one], "alpha")[0] for one in tallies],
            }

    def _pipeline(self, choice: Choice) -> Pipeline:
        return self.with_head if choice.head else self.headless

    def _cells(self) -> Iterator[tuple[Choice, int, float]]:
        for choice, temperature in product(self.choices, self.settings.temperatures):
            yield from ((choice, k, temperature) for k in self.settings.k)

    def _generate(
        self, choice: Choice, prompt: list[int], temperature: float, seed: int
    ) -> dict[int, Tally]:
        """Plain decoding, the adaptive budget and each k, in an order that rotates with `seed`."""
        limit = min(self.settings.max_new_tokens, self.prompts.max_positions - len(prompt))
        common = {"temperature": temperature, "rule": "rejection", "max_new_tokens": limit}
        draft = {name: getattr(choice.options, name) for name in ("draft", "exit_layer", "skip")}
        pipeline = self._pipeline(choice)
        runs: dict[Any, Contender] = {
            "plain": ours(pipeline, draft="none", seed=seed, **common),
            "adaptive": ours(pipeline, **draft, **common),  # A seed would fix its costs.
        }
        for k in self.settings.k:
            runs[k] = ours(pipeline, num_draft_tokens=k, seed=seed, **draft, **common)
        trials = {name: one for name, (one,) in race(runs, [Entry(prompt)], first=seed).items()}
        plain = trials.pop("plain").result.stats
        adaptive = running.speed(trials.pop("adaptive").result.stats, plain).get("speedup", (0, 0))
        return {
            k: running.rounds(trial.origins, k, limit)
            | running.speed(trial.result.stats, plain)
            | {"adaptive_speedup": adaptive}
            for k, trial in trials.items()
        }

    def _reply(self, prompt: list[int]) -> list[int]:
        limit = self.settings.max_new_tokens
        reply = self.headless.generate(prompt, draft="none", temperature=0, max_new_tokens=limit)
        return reply.token_ids


def _key(choice: Choice, k: int, temperature: float) -> str:
    return f"{choice.name}|{k}|{float(temperature)}"
