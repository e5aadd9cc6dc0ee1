"""Ways of decoding as contenders in a race, and what their trials add up to."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from selfspec.drafting.recalled.store import Store
from selfspec.engine.results import Result, result_of
from selfspec.engine.stats import Stats, total
from selfspec.pipeline import Pipeline
from selfspec.prompt_file import Entry, read_prompts


@dataclass
class Trial:
    task: str
    result: Result
    origins: Sequence[str] = ()


Contender = Callable[[Entry], Trial]


def built_in_prompts() -> list[Entry]:
    return read_prompts(Path(__file__).with_name("prompts.jsonl"))


def ours(pipeline: Pipeline, held: Store | None = None, /, **options: Any) -> Contender:
    """Each turn starts with only what recall `held`, or it would know the reply from another."""

    def run(entry: Entry) -> Trial:
        pipeline.engine.store = deepcopy(held) or Store()
        chunks = list(pipeline.stream(entry.prompt, **options | entry.options))
        return Trial(entry.task, result_of(chunks), [chunk.origin for chunk in chunks])

    return run


def pooled(trials: Sequence[Trial], task: str | None = None) -> Stats:
    return total(trial.result.stats for trial in trials if task in (None, trial.task))


def speedup(trials: Sequence[Trial], plain: Sequence[Trial], task: str | None = None) -> float:
    baseline = pooled(plain, task).tokens_per_second
    return pooled(trials, task).tokens_per_second / baseline if baseline else 0.0


def summarise(trials: Sequence[Trial], plain: Sequence[Trial]) -> dict[str, Any]:
    stats = pooled(trials)
    tasks = sorted({trial.task for trial in trials} - {""})
    seconds = stats.decode_seconds or 1
    draft, verify = stats.draft_seconds / seconds, stats.verify_seconds / seconds
    pairs = zip(trials, plain, strict=True)
    return {
        "tokens_per_second": stats.tokens_per_second,
        "speedup": speedup(trials, plain),
        "speedup_by_task": {task: speedup(trials, plain, task) for task in tasks},
        "mean_acceptance_length": stats.mean_acceptance_length,
        "draft_acceptance_rate": stats.draft_acceptance_rate,
        "rows_per_round": 1 + stats.num_draft_tokens / max(stats.num_spec_steps, 1),
        "time_share": {"draft": draft, "verification": verify, "rest": 1 - draft - verify},
        "prompts": len(trials),
        "same_as_plain": sum(a.result.token_ids == b.result.token_ids for a, b in pairs),
    }
