"""Which flags to use."""

from collections.abc import Iterator, Sequence
from typing import Any

WORTHWHILE = 1.02  # The speed-up that an interval must clear.
ENOUGH = 5  # With fewer timed prompts, a bootstrap interval is little more than their range.


def recommend(rows: Sequence[dict[str, Any]]) -> Iterator[str]:
    """A line for each model and temperature."""
    for model, temperature in dict.fromkeys((row["model"], row["temperature"]) for row in rows):
        own = [row for row in rows if (row["model"], row["temperature"]) == (model, temperature)]
        doubt = f" [provisional: under {ENOUGH} prompts]" * (own[0]["timed_prompts"] < ENOUGH)
        yield f"{model} at temperature {temperature:g}: {_verdict(own)}{doubt}"


def _verdict(rows: Sequence[dict[str, Any]]) -> str:
    """The best is judged by its interval's lower end."""
    offers = [
        ((row[f"{figure}_ci"] or [row[figure]])[0], row[figure], row["flags"] + extra)
        for row in rows
        for figure, extra in (
            ("adaptive_speedup", ""),
            ("speedup", f" --num-draft-tokens {row['k']}"),
        )
        if row[figure] is not None
    ]
    least, speedup, flags = max(offers, default=(0, 0, ""))
    if least > WORTHWHILE:
        return f"use {flags} ({speedup:.2f}x plain)"
    if any(row["draft"] in ("auto", "lookup") for row in rows):
        return "no draft pays; use --draft none"
    return "no draft pays of those measured, which leave out auto and lookup"
