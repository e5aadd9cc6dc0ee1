"""What a comparison's rows support and what they don't, in words that are computed from them."""

import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence

from selfspec.analysis.comparison import paired
from selfspec.analysis.comparison.grid import Grid
from selfspec.analysis.comparison.paired import ENOUGH, LEVEL, Finding, Ratio
from selfspec.analysis.comparison.tally import Row
from selfspec.errors import counted

Gaps = dict[tuple[str, str, str], Finding]  # By draft, higher model and lower model.
LONG = 4  # A shorter draft has no depth to speak of.
BULLET = textwrap.TextWrapper(
    100, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False, break_long_words=False
)


def conclude(rows: Sequence[Row]) -> str:
    """The answer, the differences that are shown, and one line for the rest."""
    grid = Grid(rows)
    if grid.prompts < ENOUGH:
        more = ", and telling models apart takes more" if len(grid.models) > 1 else ""
        return f"Nothing can be concluded from fewer than {ENOUGH} prompts{more}."
    gaps = paired.between({draft: grid.alphas(draft) for draft in grid.drafts})
    drifts = list(_drifts(rows))
    sections = {
        "The answer": [*_best_model(grid, gaps), *_best_drafts(grid)]
        or ["There is nothing to compare."],
        "Shown": [*_shown_gaps(gaps), *filter(None, drifts)],
        "Not shown": list(_rest(gaps, no_drift=bool(drifts) and not any(drifts))),
        "How sure": [_method(grid)],
    }
    return "\n\n".join(
        "\n".join([title, *map(BULLET.fill, texts)]) for title, texts in sections.items() if texts
    )


def _best_model(grid: Grid, gaps: Gaps) -> Iterator[str]:
    if not gaps:
        return
    if grid.prompts < (needed := paired.prompts_needed(len(gaps))):
        yield f"{grid.prompts} prompts are too few to tell the models apart: use {needed} or more."
        return
    shown = [key for key, finding in gaps.items() if finding.shown]
    beaten = {lower for *_, lower in shown}
    for model in grid.models:
        wins = [key for key in shown if key[1] == model]
        if model not in beaten and len({lower for *_, lower in wins}) == len(grid.models) - 1:
            drafts = _listed(draft for draft, *_ in wins)
            yield f"{model} beats every other model, with {drafts}, and is never shown to trail."
            return
    yield "No model is shown to draft best: none beats all the others and never trails."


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
            f"{verdict}. Its least lead is {min(margins.values(), key=lambda x: x.value).sized()}."
        )


def _leads(first: Mapping[str, Ratio], second: Mapping[str, Ratio]) -> dict[str, Finding]:
    return paired.each({model: first[model] - second[model] for model in first if model in second})


def _shown_gaps(gaps: Gaps) -> Iterator[str]:
    """A line for each draft, in which a model's wins share a clause."""
    wins: dict[str, dict[str, list[str]]] = {}
    for (draft, higher, lower), gap in gaps.items():
        if gap.shown:
            wins.setdefault(draft, {}).setdefault(higher, []).append(f"{lower} by {gap.sized()}")
    for draft, own in wins.items():
        clauses = (f"{model} beats {_listed(losers)}" for model, losers in own.items())
        yield f"With {draft}, {'; '.join(clauses)}."


def _rest(gaps: Gaps, no_drift: bool) -> Iterator[str]:
    rest, sentences = [(gap.high, key[0]) for key, gap in gaps.items() if not gap.shown], []
    if rest:
        sentences.append(f"{len(rest)} of {counted(len(gaps), 'difference')} could be noise.")
        most, draft = max(rest)
        if most < 1:
            sentences.append(f"The most that their intervals allow is {most:.2f}, with {draft}.")
    if no_drift:
        sentences.append("No model's low-bit drafts are shown to drift.")
    if sentences:
        yield " ".join(sentences)


def _drifts(rows: Sequence[Row]) -> Iterator[str]:
    """If rounding errors piled up in a draft's state, its later guesses would fail more often.

    Yields a sentence for each test that can be made, which is empty unless it shows a fall.
    """
    k = max((row["k"] for row in rows if row["draft"] == "low-bit"), default=0)
    if k < LONG:
        return
    grid, half = Grid(rows, k), k // 2
    early, late = grid.by_depth("low-bit", 1, half), grid.by_depth("low-bit", half + 1, k)
    changes = {model: late[model] - early[model] for model in late}
    measure = f"From guesses 1-{half} to {half + 1}-{k}, low-bit's acceptance changes by"
    yield _falls(f"Drift. {measure}", paired.each(changes))

    dense = [x for x in changes if grid.cells[x, "low-bit"][0]["layout"].startswith("dense")]
    for control in dense[:1]:
        gaps = paired.differences(changes)
        beyond = {model: gaps[model, control] for model in changes if model not in dense}
        yield _falls(f"Drift of recurrent state. The change with depth, less {control}'s", beyond)


def _falls(measure: str, changes: Mapping[str, Finding]) -> str:
    falls = [f"{name} {x.sized(3)}" for name, x in changes.items() if x.shown and x.value < 0]
    return f"{measure}: {'; '.join(falls)}." if falls else ""


def _method(grid: Grid) -> str:
    method = f"Figures are alpha at k = {grid.k} ({grid.setting}), with 95% intervals"
    if grid.seeds != [1]:
        seeds = _listed(map(str, grid.seeds), "or")
        method += f" that include the spread over training seeds: {seeds} for each model"
    elif len(grid.models) > 1:
        method += ". Each model was trained once, so a difference may be luck, and not its layout"
    return f"{method}. Acceptance is not speed."


def _listed(names: Iterable[str], word: str = "and") -> str:
    *others, last = dict.fromkeys(names)
    return f"{', '.join(others)} {word} {last}" if others else last
