"""Speed by draft length and exit layer, beside what theory predicts."""

from collections import Counter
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
    others = {name: ours(pipeline, draft=name) for name in ("none", "auto")}
    trials = race({**others, **contenders}, entries, progress)
    plain, default = trials.pop("none"), trials.pop("auto")
    plain_speed = pooled(plain).tokens_per_second
    rows = []
    for (layer, k), runs in trials.items():
        stats = pooled(runs)
        origins = Counter(origin for run in runs for origin in run.origins)
        acceptance = origins["accepted"] / max(origins["accepted"] + origins["recovered"], 1)
        cost = stats.draft_seconds / max(stats.num_draft_tokens, 1) * plain_speed
        rows.append(
            {
                "exit_layer": layer,
                "num_draft_tokens": k,
                "acceptance": acceptance,
                "draft_cost": cost,
                "speedup": speedup(runs, plain),
                "predicted_speedup": predicted_speedup(acceptance, k, cost),
                "tokens_per_round": stats.mean_acceptance_length,
                "head": bool(pipeline.drafts.heads.at(layer)),
                "default_speedup": speedup(default, plain),
            }
        )
    best = max(rows, key=lambda row: row["speedup"])
    return [row | {"best": row is best} for row in rows]


def exit_name(row: dict[str, Any]) -> str:
    return f"exit {row['exit_layer']}, {'trained' if row['head'] else 'untrained'}"


def advice(rows: Sequence[dict[str, Any]]) -> str:
    """A round takes at least a pass, so a speed-up beyond the tokens in a round is noise."""
    default = rows[0]["default_speedup"]
    credible = (row for row in rows if max(default, 1) < row["speedup"] <= row["tokens_per_round"])
    if not (best := max(credible, key=lambda row: row["speedup"], default=None)):
        return f"No chain both pays and beats the adaptive default, at {default:.2f}x plain."
    flags = "--draft early-exit --exit-layer {exit_layer} --num-draft-tokens {num_draft_tokens}"
    return (
        f"Best: {flags.format(**best)}, at {best['speedup']:.2f}x plain. "
        f"The adaptive default gave {default:.2f}x."
    )
