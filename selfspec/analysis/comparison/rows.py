"""What a model's samples add up to: a row for each draft, temperature and k."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from selfspec.analysis.comparison import tally
from selfspec.analysis.comparison.subject import Sample, Subject
from selfspec.analysis.comparison.tally import Row, Tally
from selfspec.analysis.comparison.variants import Variant, layout
from selfspec.drafting.drafter import predicted_speedup

METRICS = (
    "alpha", "acceptance", "tokens_per_round", "top1_agreement", "tv_distance",
    "log_perplexity_ratio", "draft_cost", "speedup", "adaptive_speedup",
    "speedup_limit", "adaptive_speedup_limit",
)  # fmt: skip


def rows_of(subject: Subject, variant: Variant, samples: Sequence[Sample]) -> Iterator[Row]:
    model, draft = subject.target.model, subject.drafts[variant.name]
    drafter = draft.drafter
    found = subject.usual.drafts.skips.best(None) if variant.options.skip == "auto" else None
    settings, flags = subject.settings, variant.flags
    if settings.quantize:
        flags += f" --quantize {settings.quantize}"
    if settings.rule:
        flags += f" --rule {settings.rule}"
    for k, temperature, key in subject.cells(variant):
        tallies = [sample[key] for sample in samples]
        row: Row = {
            "layout": layout(model),
            "layers": model.layers,
            "draft": variant.name,
            "k": k,
            "temperature": temperature,
            "protocol": settings.protocol,
            "exit_layer": variant.options.exit_layer,
            "skip": found.skip if found else variant.options.skip,
            "head": bool(draft.spec.head),
            "prompts": len(tallies),
            "timed_prompts": sum("speedup" in one for one in tallies),
            "flags": flags,
        } | _estimates(tallies, k)
        known = drafter and None not in (row["acceptance"], row["draft_cost"])
        yield row | {
            # The formula assumes k guesses in every round, which only a drafter makes.
            "predicted_speedup": (
                predicted_speedup(row["acceptance"], k, row["draft_cost"]) if known else None
            ),
            "weights_read": drafter.cost if drafter else 0.0,
            "acceptance_without": found and found.acceptance_without,
        }


def _estimates(tallies: Sequence[Tally], k: int) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for name in METRICS:
        row[name], row[f"{name}_ci"] = tally.estimate(tallies, name)
    log, interval = row.pop("log_perplexity_ratio"), row.pop("log_perplexity_ratio_ci")
    return row | {
        "perplexity_ratio": None if log is None else math.exp(log),
        "perplexity_ratio_ci": interval and [math.exp(x) for x in interval],
        "acceptance_by_position": [tally.estimate(tallies, f"position {i}")[0] for i in range(k)],
        "alpha_by_prompt": [tally.estimate([one], "alpha")[0] for one in tallies],
        "rounds_by_prompt": [tally.surviving(one, k) for one in tallies],
    }
