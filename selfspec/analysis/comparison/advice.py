"""Which flags to use."""

from collections.abc import Iterator, Sequence
from typing import Any

WORTHWHILE = 1.02  # The speed-up that an interval must clear.


def recommend(rows: Sequence[dict[str, Any]]) -> Iterator[str]:
    """A line for each model and temperature. The best is judged by its interval's lower end."""
    for model, temperature in dict.fromkeys((row["model"], row["temperature"]) for row in rows):
        offers = [
            ((row[f"{figure}_ci"] or [row[figure]])[0], row[figure], row["flags"] + extra)
            for row in rows
            if (row["model"], row["temperature"]) == (model, temperature)
            for figure, extra in (
                ("adaptive_speedup", ""),
                ("speedup", f" --num-draft-tokens {row['k']}"),
            )
            if row[figure] is not None
        ]
        least, speedup, flags = max(offers, default=(0, 0, ""))
        verdict = f"use {flags} ({speedup:.2f}x plain)"
        verdict = verdict if least > WORTHWHILE else "no draft pays; use --draft none"
        yield f"{model} at temperature {temperature:g}: {verdict}"
