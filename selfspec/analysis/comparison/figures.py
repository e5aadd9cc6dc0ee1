"""The comparison's figures, drawn from its rows at their lowest temperature."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from selfspec.analysis.plots import new_axes

Rows = Sequence[dict[str, Any]]
# Borobia, Seguí-Mas and Tormo-Carbó, arXiv 2605.01106: greedy alpha by k, and perplexity ratio.
CITED = {
    "Falcon-H1-0.5B, component": ({2: 0.680, 4: 0.370, 8: 0.186}, 3.15),
    "Qwen3.5-0.8B, component-no-mlp": ({2: 0.038, 4: 0.019, 8: 0.009}, 81.96),
    "Qwen2.5-0.5B, layer-skip": ({2: 0.520, 4: 0.326, 8: 0.179}, None),
}
MARKERS = {
    "component": "o", "component-no-mlp": "X", "layer-skip": "s", "early-exit": "v",
    "early-exit+head": "*", "lookup": "D", "auto": "P",
}  # fmt: skip


def acceptance_by_k(rows: Rows) -> Axes:
    """Each model's recurrent path, or else its layer skip, or else whatever was measured."""
    axes = _axes(rows, "Acceptance by draft length", "k", "α")
    for colour, label, own in _models(rows):
        drafts = list(dict.fromkeys(row["draft"] for row in own))
        shown = [x for x in drafts if "component" in x] or [x for x in drafts if "skip" in x]
        for draft in shown or drafts:
            line = [row for row in own if row["draft"] == draft]
            _draw(axes, line, "k", "alpha", colour, f"{label}, {draft}", "-")
    for style, (name, (alphas, _)) in zip(("--", ":", "-."), CITED.items(), strict=True):
        axes.plot(
            list(alphas), list(alphas.values()), style, c="grey", label=f"cited, greedy: {name}"
        )
    return _finish(axes)


def agreement_by_exit_layer(rows: Rows) -> Axes:
    axes = _axes(rows, "Early exits", "share of the layers run", "top-1 agreement")
    for colour, label, own in _models(rows, one_k=True):
        exits = [x | {"depth": x["exit_layer"] / x["layers"]} for x in own if x["exit_layer"]]
        for head, suffix in (False, ""), (True, ", with a head"):
            line = [row for row in exits if row["head"] == head]
            _draw(axes, line, "depth", "top1_agreement", colour, label + suffix, "-")
    axes.set_xlim(0, 1)
    return _finish(axes)


def acceptance_by_perplexity(rows: Rows) -> Axes:
    k = min(row["k"] for row in rows)
    axes = _axes(rows, "Perplexity as a predictor", "draft's perplexity / model's", f"α at k = {k}")
    axes.set_xscale("log")
    for marker, (name, (alphas, ratio)) in zip("oXs", CITED.items(), strict=True):
        if ratio and k in alphas:
            axes.plot(
                ratio, alphas[k], marker, c="grey", mfc="none", label=f"cited, greedy: {name}"
            )
    return _scatter(axes, rows, "perplexity_ratio", "alpha")


def acceptance_by_cost(rows: Rows) -> Axes:
    axes = _axes(rows, "What pays", "cost of a drafted token, in passes", "acceptance per token")
    axes.plot([0, 1], [0, 1], "--", c="grey", label="break-even: drafts above it can pay")
    return _scatter(axes, rows, "draft_cost", "acceptance")


FIGURES = acceptance_by_k, agreement_by_exit_layer, acceptance_by_perplexity, acceptance_by_cost


def _axes(rows: Rows, title: str, x: str, y: str) -> Axes:
    temperature = min(row["temperature"] for row in rows)
    return new_axes(f"{title} ({rows[0]['protocol']} protocol, T = {temperature:g})", x, y)


def _models(rows: Rows, one_k: bool = False) -> list[tuple[str, str, Rows]]:
    """Each model's colour, label and rows."""
    temperature, k = (min(row[name] for row in rows) for name in ("temperature", "k"))
    rows = [x for x in rows if x["temperature"] == temperature and (x["k"] == k or not one_k)]
    layouts = {row["model"]: row["layout"] for row in rows}
    return [
        (f"C{i}", f" {Path(name).name} ({layout})", [x for x in rows if x["model"] == name])
        for i, (name, layout) in enumerate(layouts.items())
    ]  # The space keeps a name that begins with an underscore in the legend.


def _draw(axes: Axes, rows: Rows, x: str, y: str, colour: str, label: str, style: str) -> None:
    rows = sorted((row for row in rows if None not in (row[x], row[y])), key=lambda row: row[x])
    if not rows:
        return
    xs, marker = [row[x] for row in rows], MARKERS[rows[0]["draft"].split()[0]]
    axes.plot(xs, [row[y] for row in rows], marker + style, c=colour, label=label)
    low, high = zip(*(row[f"{y}_ci"] or [row[y]] * 2 for row in rows), strict=True)
    axes.vlines(xs, low, high, colour, alpha=0.5)


def _scatter(axes: Axes, rows: Rows, x: str, y: str) -> Axes:
    keys: dict[str, Line2D] = {}
    for colour, label, own in _models(rows, one_k=True):
        axes.plot([], [], c=colour, lw=5, label=label)
        for row in (row for row in own if None not in (row[x], row[y])):
            _draw(axes, [row], x, y, colour, "", "")
            draft = row["draft"].split()[0]
            keys[draft] = Line2D([], [], marker=MARKERS[draft], ls="", c="black", label=draft)
    for key in keys.values():
        axes.add_line(key)
    return _finish(axes)


def _finish(axes: Axes) -> Axes:
    axes.set_ylim(0, 1)
    figure = axes.get_figure(root=True)
    assert figure
    figure.set_figwidth(10.5)
    if axes.get_legend_handles_labels()[0]:
        legend = axes.legend(loc="upper left", bbox_to_anchor=(1.01, 1), fontsize=8, frameon=False)
        for text in legend.get_texts():
            text.set_parse_math(False)
    return axes
