"""Times a new exit head on this machine."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from selfspec.analysis.benchmark import built_in_prompts, ours
from selfspec.analysis.turns import race
from selfspec.intervals import Estimate, ratio
from selfspec.options import Options
from selfspec.pipeline import Pipeline
from selfspec.prompt_file import Entry

DRAFTS = "lookup", "early-exit", "auto"


def speedups(pipeline: Pipeline, raw: bool) -> dict[str, Any]:
    """Each draft's over plain decoding, and the `gain` of the default over that with no head."""
    encode = partial(pipeline.prompts.encode_ending, options=Options(raw=raw))
    entries = [Entry(encode(entry.prompt)) for entry in built_in_prompts()[:6]]
    headless = Pipeline(pipeline.target, pipeline.prompts.tokenizer, head="none")
    greedy = partial(ours, max_new_tokens=48, temperature=0)
    contenders = {name: greedy(pipeline, draft=name) for name in ("none", *DRAFTS)}
    trials = race(contenders | {"no head": greedy(headless)}, entries, progress=True)

    def faster(name: str, than: str) -> Estimate:
        """Greedy texts are all alike, so a ratio of seconds is a speed-up."""
        seconds = ([x.result.stats.decode_seconds for x in trials[y]] for y in (than, name))
        return ratio(zip(*seconds, strict=True))

    speeds, (gain, interval) = {x: faster(x, "none") for x in DRAFTS}, faster("auto", "no head")
    return {
        "speedup": {name: value or 0.0 for name, (value, _) in speeds.items()},
        "speedup_ci": {name: ends for name, (_, ends) in speeds.items()},
        "gain": gain or 0.0,
        "gain_ci": interval,
    }


def verdict(gain: float, interval: Sequence[float] | None, machine: str = "this machine") -> str:
    if not interval:
        return f"The replies were too short to tell whether the head helps on {machine}."
    low, high = interval
    finding = "helps" if low > 1 else "does not help" if high < 1 else "makes no clear difference"
    return (
        f"The head {finding} on {machine}: decoding is {gain:.2f} times as fast as with no head "
        f"({low:.2f} to {high:.2f})."
    )
