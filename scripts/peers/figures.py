"""What the outcomes of timed replies add up to."""

from statistics import mean

from results import Outcome, Reply


def replies(outcomes: list[Outcome]) -> list[Reply]:
    return [reply for outcome in outcomes for reply in outcome["replies"]]


def speed(outcomes: list[Outcome], clients: int) -> float:
    """Tokens a second: of one client's decoding, or of several clients over their whole time."""
    if clients > 1:
        return sum(x["tokens"] for x in replies(outcomes)) / sum(x["seconds"] for x in outcomes)
    seconds = sum(x["decode_seconds"] for x in replies(outcomes))
    return sum(x["decoded"] for x in replies(outcomes)) / seconds if seconds else 0.0


def first_token(outcomes: list[Outcome]) -> float:
    return mean(x["prefill_seconds"] for x in replies(outcomes))


def whole_reply(outcomes: list[Outcome]) -> float:
    return mean(x["prefill_seconds"] + x["decode_seconds"] for x in replies(outcomes))


def peak_mb(outcomes: list[Outcome]) -> float:
    return float(max(x["peak_mb"] for x in outcomes))
