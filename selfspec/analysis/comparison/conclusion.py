"""What a comparison's rows support and what they don't, in words that are computed from them."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from selfspec.analysis.comparison import paired
from selfspec.analysis.comparison.grid import Grid
from selfspec.analysis.comparison.paired import ENOUGH, LEVEL, Finding, Ratio
from selfspec.analysis.comparison.tally import Row
from selfspec.errors import counted

Gaps = dict[tuple[str, str, str], Finding]  # By draft, higher model and lower model.
Claim = tuple[bool, str]  # Whether the data support it, and the sentence.
LONG = 4  # A shorter draft has no depth to speak of.
BULLET = textwrap.TextWrapper(
    100, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False, break_long_words=False
)


def conclude(rows: Sequence[Row], others: Mapping[str, Sequence[Row]] | None = None) -> str:
    """`others` are studies of the same models by name, in which the order might differ."""
    grid = Grid(rows)
    if grid.prompts < ENOUGH:
        more = ", and telling models apart takes more" if len(grid.models) > 1 else ""
        return f"Nothing can be concluded from fewer than {ENOUGH} prompts{more}."
    grids = {name: Grid(own) for name, own in (others or {}).items()}
    gaps, elsewhere = _gaps(grid), {name: _gaps(other) for name, other in grids.items()}
    claims = [*_by_draft(gaps), *_drift(rows)]
    sections = {
        "The answer": [*_best_models(grid, gaps, elsewhere.values()), *_best_drafts(grid)]
        or ["There is nothing to compare."],
        "Supported": [text for supported, text in claims if supported],
        "Not supported": [text for supported, text in claims if not supported],
        "In other studies": [_score(name, grids[name], x) for name, x in elsewhere.items() if x],
        "How sure": list(_method(grid)),
    }
    return "\n\n".join(
        "\n".join([title, *map(BULLET.fill, texts)]) for title, texts in sections.items() if texts
    )


def _gaps(grid: Grid) -> Gaps:
    return paired.between({draft: grid.alphas(draft) for draft in grid.drafts})


def _shown(gaps: Gaps) -> list[tuple[str, str, str]]:
    return [key for key, finding in gaps.items() if finding.shown]


def _best_models(grid: Grid, gaps: Gaps, elsewhere: Iterable[Gaps]) -> Iterator[str]:
    if not gaps:
        return
    if grid.prompts < (needed := paired.prompts_needed(len(gaps))):
        yield f"{grid.prompts} prompts are too few to tell the models apart: use {needed} or more."
        return
    shown = _shown(gaps)
    anywhere = {*shown, *(key for other in elsewhere for key in _shown(other))}
    beaten = {lower for *_, lower in anywhere}
    wins = {model: [key for key in shown if key[1] == model] for model in grid.models}
    for model, own in wins.items():
        if model not in beaten and len({lower for *_, lower in own}) == len(grid.models) - 1:
            drafts = _listed(draft for draft, *_ in own)
            yield f"{model} beats every other model, with {drafts}, and is never shown to trail."
            break
    else:
        yield "No model is shown to draft best: none beats all the others and never trails."
    drafts = f", with {_listed(draft for draft, *_ in shown)}" if shown else ""
    tested = counted(len(gaps), "difference")
    yield f"Of {tested} between models, this study shows {len(shown)}{drafts}."
    if both := sorted(draft for draft, a, b in anywhere if (draft, b, a) in anywhere):
        yield f"One study shows the reverse of another's order, with {_listed(both)}."


def _best_drafts(grid: Grid) -> Iterator[str]:
    """Models with the same answer share a sentence."""
    by_draft = {draft: grid.alphas(draft) for draft in grid.drafts}
    answers: dict[tuple[str, tuple[str, ...]], dict[str, Finding]] = {}
    for model in grid.models:
        alphas = {draft: own[model] for draft, own in by_draft.items() if model in own}
        if len(alphas) > 1:
            best, second, *_ = ranked = sorted(alphas, key=lambda draft: -alphas[draft].value)
            leads = {draft: _leads(by_draft[best], by_draft[draft])[model] for draft in ranked[1:]}
            # To be best it must pass every test, so their number calls for no correction.
            level = tuple(draft for draft, lead in leads.items() if lead.p > LEVEL)
            answers.setdefault((best, level), {})[model] = leads[second]
    for (best, level), margins in answers.items():
        models = "every model" if len(margins) == len(grid.models) > 1 else _listed(margins)
        values = sorted(f"{by_draft[best][model].value:.2f}" for model in margins)
        verdict = f"is not shown to beat {_listed(level)}" if level else "beats every other draft"
        yield (
            f"On {models}, {best} is accepted most ({_listed([values[0], values[-1]], 'to')}), and "
            f"{verdict}. Its least lead is {_sized(min(margins.values(), key=lambda x: x.value))}."
        )


def _leads(first: Mapping[str, Ratio], second: Mapping[str, Ratio]) -> dict[str, Finding]:
    return paired.each({model: first[model] - second[model] for model in first if model in second})


def _by_draft(gaps: Gaps) -> Iterator[Claim]:
    for draft in dict.fromkeys(draft for draft, *_ in gaps):
        own = {key[1:]: finding for key, finding in gaps.items() if key[0] == draft}
        shown = [f"{a} beats {b} by {_sized(x)}" for (a, b), x in own.items() if x.shown]
        if shown:
            yield True, f"With {draft}, {'; '.join(shown)}."
        if rest := {pair: finding for pair, finding in own.items() if not finding.shown}:
            a, b = max(rest, key=lambda pair: rest[pair].value)
            which = "No other gap" if shown else "No gap"
            widest = f"{a} over {b}, {_sized(rest[a, b])}"
            yield False, f"{which} is shown with {draft}. The widest: {widest}."


def _drift(rows: Sequence[Row]) -> Iterator[Claim]:
    """If rounding errors piled up in a draft's state, its later guesses would fail more often."""
    k = max((row["k"] for row in rows if row["draft"] == "low-bit"), default=0)
    if k < LONG:
        return
    grid, half = Grid(rows, k), k // 2
    early, late = grid.by_depth("low-bit", 1, half), grid.by_depth("low-bit", half + 1, k)
    changes = {model: late[model] - early[model] for model in late}
    measure = f"From guesses 1-{half} to {half + 1}-{k}, low-bit's acceptance changes by"
    yield from _falls("Drift", measure, paired.each(changes))

    dense = [x for x in changes if grid.cells[x, "low-bit"][0]["layout"].startswith("dense")]
    for control in dense[:1]:
        gaps = {key[1:]: gap for key, gap in paired.between({"": changes}).items()}
        gaps |= {(b, a): -gap for (a, b), gap in gaps.items()}
        beyond = {model: gaps[model, control] for model in changes if model not in dense}
        yield from _falls("Drift of recurrent state", f"That change, less {control}'s", beyond)


def _falls(claim: str, measure: str, changes: Mapping[str, Finding]) -> Iterator[Claim]:
    for falls, verdict in (True, "is shown"), (False, "is not shown"):
        own = {name: x for name, x in changes.items() if falls == (x.shown and x.value < 0)}
        if sizes := "; ".join(f"{name} {_sized(x, 3)}" for name, x in own.items()):
            yield falls, f"{claim} {verdict}. {measure}: {sizes}."


def _score(name: str, grid: Grid, gaps: Gaps) -> str:
    shown = _shown(gaps)
    won, lost = (Counter(key[place] for key in shown) for place in (1, 2))
    scores = ", ".join(f"{model} {won[model]}-{lost[model]}" for model in grid.models)
    count = f"{name} ({grid.setting}): {len(shown)} of {len(gaps)} differences shown."
    return f"{count} Each model's wins and losses: {scores}." if shown else count


def _method(grid: Grid) -> Iterator[str]:
    yield (
        f"Differences are in alpha at k = {grid.k} ({grid.setting}), paired over prompts, with 95% "
        "intervals. One is shown if it passes at 5% after Holm's correction for all of a "
        "study's pairs of models. Acceptance is not speed."
    )
    if grid.seeds != [1]:
        seeds = _listed(map(str, grid.seeds), "or")
        yield f"Intervals include the spread over training seeds: {seeds} for each model."
    elif len(grid.models) > 1:
        yield "Each model was trained once, so a difference may be luck, and not its layout."


def _sized(finding: Finding, places: int = 2) -> str:
    value, low, high = (f"{x:z.{places}f}" for x in (finding.value, finding.low, finding.high))
    return f"{value} ({low} to {high})"


def _listed(names: Iterable[str], word: str = "and") -> str:
    *others, last = dict.fromkeys(names)
    return f"{', '.join(others)} {word} {last}" if others else last
