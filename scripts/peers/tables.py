"""The tables. Each is made from one run or several, and its first row is its header."""

from collections.abc import Callable
from statistics import mean, median
from typing import get_args

import figures
from plan import Measure
from results import AUTO, PLAIN, Outcome, Record

from selfspec.errors import SelfspecError
from selfspec.intervals import ratio

Rows = list[list[str]]
ROWS = "2", "4", "8", "16"
COLUMNS = {AUTO: "selfspec", PLAIN: "Our plain"}


def contenders(records: list[Record]) -> Rows:
    """Every contender, and every mode of a rival."""
    rows = [["Contender", "Tokens/s", "auto is", *WAITS, "Reply tokens", "Same as our plain"]]
    for record in records:
        for name in record.contenders:
            outcomes = record.outcomes(name)
            waits = [_wait(column, [outcomes]) for column in WAITS]
            tokens = mean(x["tokens"] for x in figures.replies(outcomes))
            speeds = f"{_speed(record, name):.1f}", _times(record, AUTO, name)
            rows.append([name, *speeds, *waits, f"{tokens:.0f}", _same(record, name)])
    return rows


def speed(records: list[Record]) -> Rows:
    """A rival has its fastest mode. The brackets say how many times as fast `auto` is."""

    def cell(record: Record, engine: str) -> str:
        if not (names := _engines(record).get(engine)):
            return ""
        name = max(names, key=lambda x: _speed(record, x))
        text = f"{_speed(record, name):.1f}"
        return f"**{text}**" if name == AUTO else f"{text} ({_times(record, AUTO, name)})"

    own = {name for record in records for name in record.run.also}
    engines = [x for x in dict.fromkeys(y for x in records for y in _engines(x)) if x not in own]
    header = ["Model", *(COLUMNS.get(x, x) for x in engines)]
    return [header, *([_title(x), *(cell(x, engine) for engine in engines)] for x in records)]


def gains(records: list[Record]) -> Rows:
    """Speed-ups over our own plain decoding."""
    names = list(dict.fromkeys([AUTO, *(name for record in records for name in record.run.also)]))
    rows = [["Model", "Plain, tokens/s", *names]]
    for record in records:
        cells = [_times(record, x, PLAIN) if x in record.contenders else "" for x in names]
        rows.append([_title(record), f"{_speed(record, PLAIN):.1f}", *cells])
    return rows


def waiting(records: list[Record]) -> Rows:
    """Each cell has a figure for `auto`, and then each peer's best."""
    peers = list(records[0].terms.get("peers", ()))
    rows = [[" / ".join(["selfspec", *peers]), *WAITS]]
    for record in records:
        names = [_engines(record).get(engine, []) for engine in (AUTO, *peers)]
        engines = [[record.outcomes(name) for name in x] for x in names]
        cells = [" / ".join(_wait(column, x) for x in engines) for column in WAITS]
        rows.append([_title(record), *cells])
    return rows


def start(records: list[Record]) -> Rows:
    rows = [["Model", "Process", "First token, s", "Whole reply, s"]]
    for record in records:
        for place, name in enumerate(record.contenders):
            outcomes = record.outcomes(name)
            seconds = (median(x[key] for x in outcomes) for key in ("first_token", "whole_reply"))
            rows.append(["" if place else _title(record), name, *(f"{x:.1f}" for x in seconds)])
    return rows


def passes(records: list[Record]) -> Rows:
    rows = [["Model", "1 row, ms", "Share of bandwidth", *(f"{x} rows" for x in ROWS)]]
    for record in records:
        found = record.outcomes("passes")
        one, share, bandwidth = (
            median(x[key] for x in found)
            for key in ("pass_ms", "share_of_bandwidth", "read_gb_per_second")
        )
        costs = (f"{median(x['cost_by_rows'][count] for x in found):.2f}" for count in ROWS)
        rows.append([_title(record), f"{one:.1f}", f"{share:.0%} of {bandwidth:.0f} GB/s", *costs])
    return rows


def pauses(records: list[Record]) -> Rows:
    """The ordinary request, and the worst of the heavy ones."""
    rows = [["Beside", "Longest pause, s"]]
    for record in records:
        longest = {x: max(y["pause"] for y in record.outcomes(x)) for x in record.contenders}
        ordinary, *heavy = longest
        worst = max(heavy, key=longest.__getitem__)
        rows.append([ordinary, f"{longest[ordinary]:.2f}"])
        rows.append([f"the worst of {len(heavy)} heavy requests: {worst}", f"{longest[worst]:.2f}"])
    return rows


def load(records: list[Record]) -> Rows:
    rows = [["The same as alone", "Dropped", "Refused", "Wrong", "MB, halfway", "MB, at the end"]]
    for outcome in (x for record in records for x in record.outcomes("load")):
        counts = (sum(by_route.values()) for by_route in outcome["outcomes"].values())
        memory = outcome["resident_mb"]
        rows.append([f"{x:,.0f}" for x in (*counts, memory[(len(memory) - 1) // 2], memory[-1])])
    return rows


def divergence(records: list[Record]) -> Rows:
    rows = [["Form", "Weights, MB", "Mean KL", "95% interval"]]
    for record in records:
        for name in record.contenders:
            outcomes = record.outcomes(name)
            nats, interval = ratio((x["nats"], x["tokens"]) for x in outcomes)
            ends = " to ".join(f"{x:.3g}" for x in interval or ())
            rows.append([name, f"{outcomes[0]['bytes'] / 1e6:.0f}", f"{nats:.3g}", ends])
    return rows


def table(kind: str, records: list[Record]) -> Rows:
    if kind not in TABLES:
        raise SelfspecError(f"there is no table {kind}; choose from {', '.join(TABLES)}")
    measure = kind if kind in get_args(Measure) else "replies"
    if any(record.run.measure != measure for record in records):
        raise SelfspecError(f"the table {kind} needs runs that measure {measure}")
    return TABLES[kind](records)


def _title(record: Record) -> str:
    return record.run.title or record.run.model


def _engines(record: Record) -> dict[str, list[str]]:
    engines: dict[str, list[str]] = {}
    for name in record.contenders:
        engines.setdefault(name.partition(": ")[0], []).append(name)
    return engines


def _speed(record: Record, name: str) -> float:
    return figures.speed(record.outcomes(name), record.run.clients)


def _both(record: Record, name: str, other: str) -> tuple[list[Outcome], list[Outcome]]:
    """Their outcomes in the turns that both took."""
    turns = [turn for turn in record.turns if name in turn and other in turn]
    return [turn[name] for turn in turns], [turn[other] for turn in turns]


def _times(record: Record, name: str, other: str) -> str:
    ours, theirs = (figures.speed(x, record.run.clients) for x in _both(record, name, other))
    return f"{ours / theirs:.2f}×" if theirs else "-"


def _same(record: Record, name: str) -> str:
    pairs = zip(*map(figures.replies, _both(record, name, PLAIN)), strict=True)
    same = [ours["digest"] == plain["digest"] for ours, plain in pairs]
    return f"{sum(same)}/{len(same)}"


def _wait(column: str, modes: list[list[Outcome]]) -> str:
    figure, form = WAITS[column]
    return format(best, form) if (best := min(map(figure, modes), default=0)) else "-"


WAITS: dict[str, tuple[Callable[[list[Outcome]], float], str]] = {
    "First token, s": (figures.first_token, ".2f"),
    "Whole reply, s": (figures.whole_reply, ".2f"),
    "Peak memory, MB": (figures.peak_mb, ",.0f"),
}
# A measure's own table has its name.
TABLES: dict[str, Callable[[list[Record]], Rows]] = {
    "replies": contenders,
    "speed": speed,
    "gains": gains,
    "waiting": waiting,
    "start": start,
    "passes": passes,
    "pauses": pauses,
    "load": load,
    "divergence": divergence,
}
