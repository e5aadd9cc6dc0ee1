"""Which flags to use."""

from collections.abc import Iterator, Sequence

from selfspec.analysis.comparison.paired import ENOUGH
from selfspec.analysis.comparison.tally import Row

WORTHWHILE = 1.02  # The speed-up that an interval must clear.


def recommend(rows: Sequence[Row]) -> Iterator[str]:
    """A line for each model and temperature."""
    for model, temperature in dict.fromkeys((row["model"], row["temperature"]) for row in rows):
        own = [row for row in rows if (row["model"], row["temperature"]) == (model, temperature)]
        doubt = f" [provisional: under {ENOUGH} prompts]" * (own[0]["timed_prompts"] < ENOUGH)
        verdict = _verdict(own) + doubt if own[0]["timed_prompts"] else "nothing was timed"
        yield f"{model} at temperature {temperature:g}: {verdict}"


def _verdict(rows: Sequence[Row]) -> str:
    """The best is judged by its interval's lower end."""
    offers = [offer for row in rows for offer in _offers(row)]
    least, speedup, flags = max(offers, default=(0, 0, ""))
    if least > WORTHWHILE:
        return f"use {flags} ({speedup:.2f}x plain)"
    if any(row["draft"] in ("auto", "lookup") for row in rows):
        return "no draft pays; use --draft none"
    return "no draft pays of those measured, which leave out auto and lookup"


def _offers(row: Row) -> Iterator[tuple[float, float, str]]:
    """A speed-up beyond what the accepted tokens can explain is noise."""
    adaptive = " --draft-bits none" * (row["draft"] == "auto")
    flags = {"adaptive_speedup": adaptive, "speedup": f" --num-draft-tokens {row['k']}"}
    for name, more in flags.items():
        limit = row.get(f"{name}_limit") or row["tokens_per_round"]  # Older samples lack the first.
        if row[name] is not None and limit is not None:
            least = (row[f"{name}_ci"] or [row[name]])[0]
            if least <= limit:
                yield least, min(row[name], limit), row["flags"] + more
