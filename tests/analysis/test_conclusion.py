"""The comparison's statistics, words and figures, on made-up rounds whose truth is known."""

import numpy as np
import pytest

from selfspec.analysis import plots
from selfspec.analysis.comparison import figures, paired
from selfspec.analysis.comparison.conclusion import conclude
from selfspec.analysis.comparison.grid import Grid
from selfspec.analysis.comparison.paired import Ratio


def row(model, draft, chance, k=2, prompts=24, seed=0, **more):
    """`chance` is that of accepting a guess: one for all, or one for each prompt or depth."""
    chance = np.broadcast_to(chance, (40, prompts, k))
    rng = np.random.default_rng([seed, *f"{model}{draft}".encode()])
    accepted = (rng.random(chance.shape) < chance).cumprod(2).sum(0)
    alpha = accepted.mean() / 40
    return dict(
        model=model, draft=draft, k=k, temperature=0, protocol="running", prompts=prompts, layout=model,
        alpha=alpha, alpha_ci=[alpha - 0.1, alpha + 0.1], acceptance=alpha, acceptance_ci=None,
        rounds_by_prompt=[[40, *x] for x in accepted.tolist()], perplexity_ratio=2, draft_cost=0.5,
    ) | more  # fmt: skip


def words(*arguments):
    return " ".join(conclude(*arguments).split())


def test_equal_counts_give_students_paired_test():
    """Student's sleep data, for which R's t.test gives 0.7001 to 2.4599, and p = 0.002833."""
    gaps = np.array([[1.2, 2.4, 1.3, 1.3, 0.0, 1.0, 1.8, 0.8, 4.6, 1.4]])
    (found,) = paired.each({"sleep": Ratio.of(gaps, np.ones_like(gaps))}).values()
    assert (found.low, found.high) == pytest.approx((0.7001, 2.4599), abs=0.01)
    assert found.p == pytest.approx(0.002833, abs=5e-4) and found.shown


@pytest.mark.parametrize(("seeds", "luck"), [(1, 0), (3, 0.05)])
def test_equal_models_are_seldom_told_apart(monkeypatch, seeds, luck):
    monkeypatch.setattr(paired, "DRAWS", 2000)
    rng, wrong = np.random.default_rng(0), 0
    for _ in range(300):
        ease, rounds = rng.uniform(0.3, 0.7, 24), rng.integers(5, 15, (4, seeds, 24))
        hits = rng.binomial(rounds, ease + rng.normal(0, luck, (4, seeds, 1)))
        found = paired.between({"draft": dict(enumerate(map(Ratio.of, hits, rounds)))})
        wrong += any(x.shown for x in found.values())
    assert 0 < wrong <= 0.07 * 300


def test_pairing_finds_a_gap_that_the_prompts_differences_would_hide():
    ease = np.linspace(0.1, 0.8, 24)[:, None]
    rows = [row("a", "component", ease), row("b", "component", ease + 0.1)]
    a, b = paired.each(Grid(rows).alphas("component")).values()
    assert a.high > b.low and "With component, b beats a by" in words(rows)


@pytest.mark.parametrize(("drafts", "needed"), [(1, 6), (2, 7), (7, 9)])
def test_too_few_prompts_for_any_gap_are_named_with_the_number_that_would_do(drafts, needed):
    def answer(prompts):
        chances = ("a", 0.9), ("b", 0.2)
        return words(
            [row(x, f"d{i}", y, prompts=prompts) for x, y in chances for i in range(drafts)]
        )

    assert f"use {needed} or more" in answer(needed - 1) and "a beats" not in answer(needed - 1)
    assert "a beats every other model" in answer(needed) and "too few" not in answer(needed)


def test_a_gap_within_the_luck_of_seeds_is_not_shown():
    rows = [row("a", "component", 0.5), row("b", "component", 0.65)]
    assert "b beats every other model, with component" in words(rows) and "trained once" in words(
        rows
    )
    rows += [row("a", "component", 0.65, seed=1), row("b", "component", 0.55, seed=1)]
    assert "No model is shown" in words(rows) and "seeds: 2 for each" in words(rows)
    assert len(Grid(rows).alphas("component")["a"].by_seed) == 2


def test_prompts_that_gave_no_round_or_no_spread_give_no_certainty():
    ended = [[0, 0, 0]] * 23
    rows = [
        row(x, "lookup", 0, rounds_by_prompt=[y, *ended])
        for x, y in (("a", [3, 3, 3]), ("b", [3, 0, 0]))
    ]
    assert "1 of 1 difference could be noise. How sure" in words(rows)
    rows = [row("a", "lookup", 1, prompts=5), row("b", "lookup", 0, prompts=5)]
    assert "too few to tell" in words(rows) and "intervals allow" not in words(rows)
    (gap,) = paired.between({"lookup": Grid(rows).alphas("lookup")}).values()
    assert (gap.value, gap.low) == pytest.approx((1, 0.48), abs=0.005)


def test_one_of_two_that_are_level_is_not_called_best():
    text = words([row(x, "component", y) for x, y in dict(a=0.7, b=0.7, c=0.3).items()])
    assert "No model is shown to draft best" in text and "1 of 3 differences could be noise" in text


def test_no_model_is_best_if_the_order_changes():
    chances = {"component": (0.3, 0.7), "layer-skip": (0.7, 0.3), "low-bit": (0.7, 0.9)}
    rows = [
        row(x, draft, y) for draft in chances for x, y in zip("ab", chances[draft], strict=True)
    ]
    text = words(rows)
    assert "No model is shown to draft best" in text
    assert "With component, b beats a" in text and "With layer-skip, a beats b" in text
    assert "On b, low-bit is accepted most (0.8" in text and "beats every other draft" in text
    assert "On a, " in text and "is not shown to beat" in text


@pytest.mark.parametrize("layout", ["dense", "dense + experts"])
def test_drift_is_a_fall_with_depth_among_the_guesses_that_are_reached(layout):
    rows = [
        row("dense", "low-bit", 0.9, k=8, layout=layout),
        row("drifting", "low-bit", np.linspace(0.95, 0.7, 8), k=8),
    ]
    text = words(rows)
    assert "changes by: drifting -0.1" in text and "less dense's: drifting -0.1" in text
    assert "dense -0" not in text and "shown to drift" not in text
    assert "No model's low-bit drafts are shown to drift" in words(rows[:1])
    assert Grid(rows).by_depth("low-bit", 8, 8)["dense"].value == pytest.approx(0.9, abs=0.03)


def test_the_gaps_that_are_not_shown_take_one_line_with_their_bound():
    rows = [row(model, f"d{i}", 0.5) for model in "abcd" for i in range(9)]
    gaps = paired.between({f"d{i}": Grid(rows).alphas(f"d{i}") for i in range(9)})
    most, draft = max((gap.high, key[0]) for key, gap in gaps.items())
    bound = f"The most that their intervals allow is {most:.2f}, with {draft}."
    assert f"Not shown - 54 of 54 differences could be noise. {bound} How sure" in words(rows)


def test_a_model_whose_replies_were_too_short_for_a_round_is_left_blank():
    rows = [row("x/a", "lookup", 0.5), row("y/a", "lookup", 0, rounds_by_prompt=[[0, 0, 0]] * 24)]
    header, line = Grid(rows).table()
    assert header[1:] == ["x/a", "y/a"] and line[2] == "-" and "beats" not in words(rows)


def legend(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


@pytest.mark.parametrize("draw", [figures.acceptance_by_k, figures.acceptance_by_perplexity])
def test_the_paper_is_cited_only_beside_its_own_protocol(draw):
    changes = {}, dict(protocol="paper", temperature=0.6), dict(protocol="paper")
    cited = [
        "Falcon-H1-0.5B, component" in legend(draw([row("a", "component", 0.5, **x)]))
        for x in changes
    ]
    assert cited == [False, False, True]


def test_reliance_has_a_point_for_each_seed_and_the_papers_beside_its_protocol():
    rows = [
        row(model, draft, 0.5, seed=seed, protocol=protocol, perplexity_ratio=2 + seed)
        for protocol in ("running", "paper")
        for model, draft in (("a", "component"), ("b", "component"), ("b", "low-bit"))
        for seed in range(3)
    ]
    running, paper = (
        sorted(x for line in axes.lines for x in line.get_xdata())
        for axes in figures.acceptance_by_reliance(rows).axes
    )
    assert running == [2, 2, 3, 3, 4, 4] and paper == sorted([*running, 3.15, 81.96])


def test_skip_sets_look_different_and_an_outlier_stays_at_the_edge():
    rows = [row("a", f"layer-skip {n}", 0.5, perplexity_ratio=2 + 1e9 * (n == 0)) for n in range(9)]
    (axes,) = figures.acceptance_by_perplexity(rows).axes
    assert len({line.get_marker() for line in axes.lines}) == 9 and axes.get_xlim()[1] < 200


def test_users_names_are_drawn_as_typed(tmp_path):
    figure = figures.acceptance_by_draft([row("_$^$", "early-exit+head $\\nothing$", 0.5)])
    plots.save(figure, tmp_path / "figure.png")  # Both names would be bad mathematics.
    assert legend(figure) == [r"_\$^\$"]
