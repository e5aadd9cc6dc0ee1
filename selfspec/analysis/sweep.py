"""Speed by draft length and exit layer, beside what theory predicts."""

from collections.abc import Sequence
from typing import Any

from selfspec.analysis.benchmark import ours, pooled, speedup
from selfspec.analysis.turns import race
from selfspec.drafting.drafter import predicted_speedup
from selfspec.pipeline import Pipeline
from selfspec.prompt_file import Entry

LENGTHS = range(1, 13)


def sweep(
    pipeline: Pipeline, entries: Sequence[Entry], exits: Sequence[int], progress: bool = False
) -> list[dict[str, Any]]:
    contenders = {
        (layer, k): ours(pipeline, draft="early-exit", exit_layer=layer, num_draft_tokens=k)
        for layer in exits
        for k in LENGTHS
    }
    trials = race({"none": ours(pipeline, draft="none"), **contenders}, entries, progress)
    plain = trials.pop("none")
    rows = []
    for (layer, k), runs in trials.items():
        stats = pooled(runs)
        accepted, rejected = (
            sum(run.origins.count(x) for run in runs) for x in ("accepted", "recovered")
        )
        acceptance = accepted / max(accepted + rejected, 1)
        cost = (
            stats.draft_seconds / max(stats.num_draft_tokens, 1) * pooled(plain).tokens_per_second
        )
        rows.append(
            {
                "exit_layer": layer,
                "num_draft_tokens": k,
                "acceptance": acceptance,
                "draft_cost": cost,
                "speedup": speedup(runs, plain),
                "predicted_speedup": predicted_speedup(acceptance, k, cost),
            }
        )
    best = max(rows, key=lambda row: row["speedup"])
    return [row | {"best": row is best} for row in rows]
