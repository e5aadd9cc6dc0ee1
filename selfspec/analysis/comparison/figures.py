"""The comparison's figures, drawn from its rows at their lowest temperature."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from selfspec.analysis.comparison import paired
from selfspec.analysis.comparison.grid import Grid
from selfspec.analysis.comparison.tally import Row
from selfspec.analysis.plots import Style, label, legend, panels, style
from selfspec.drafting.drafter import predicted_speedup
from selfspec.drafting.layer_skip import KINDS

Rows = Sequence[Row]
# Borobia, Seguí-Mas and Tormo-Carbó, arXiv 2605.01106: greedy alpha by k, and perplexity ratio.
CITED = {
    "Falcon-H1-0.5B, component": ({2: 0.680, 4: 0.370, 8: 0.186}, 3.15),
    "Qwen3.5-0.8B, component-no-mlp": ({2: 0.038, 4: 0.019, 8: 0.009}, 81.96),
    "Qwen2.5-0.5B, layer-skip": ({2: 0.520, 4: 0.326, 8: 0.179}, None),
}
USUAL = (
    "low-bit", "component", "early-exit+head", "layer-skip", "component-no-mlp", "layer-skip auto",
    "early-exit", "lookup", "auto", "auto+low-bit", "mtp", "component-mean",
    "component-no-mlp-mean",
)  # fmt: skip
COSTS = {
    "draft_cost": "time to draft a token, in passes",
    "weights_read": "share of the weights read",
}
MOST_COST, MOST_RATIO = 1.2, 100  # A point beyond these is drawn hollow, at the edge.
HOLLOW = {"marker": "o", "color": "grey", "mfc": "white"}
MOST_NUMBERED = 32  # With more layers, a cell of the map has no room for its number.
SPEEDUPS, LONGEST_CHAIN = (1.001, 1.5, 2, 3), 16


def acceptance_by_draft(rows: Rows) -> Figure:
    """The side-by-side table as a picture."""
    grid = Grid(rows)
    height = len(grid.drafts) * (0.12 + 0.08 * len(grid.models))
    figure, (axes,) = _panels(grid, "Acceptance", [""], f"α at k = {grid.k}", "", height)
    styles, shifts = _model_styles(grid), _shifts(grid.models, 0.7)
    for place, draft in enumerate(grid.drafts):
        axes.axhspan(place - 0.5, place + 0.5, color="black", alpha=0.05 * (place % 2), lw=0)
        for model, (value, low, high) in grid.intervals(draft).items():
            axes.hlines(y := place + shifts[model], low, high, styles[model]["color"], lw=1)
            axes.plot(value, y, ms=4, **styles[model])
    axes.set_yticks(range(len(grid.drafts)), map(label, grid.drafts))
    axes.set(xlim=(0, 1), ylim=(len(grid.drafts) - 0.5, -0.5))
    axes.yaxis.grid(False)
    return legend(figure, styles)


def acceptance_by_k(rows: Rows) -> Figure:
    grid, lengths = Grid(rows), sorted({row["k"] for row in rows})
    figure, made = _panels(grid, "Acceptance by draft length", _with_cited(grid), "k", "α")
    styles, shifts = _draft_styles(grid), _shifts(grid.drafts, 0.3)
    grids = [Grid(rows, k) for k in lengths]
    for axes, model in zip(made, grid.models, strict=False):
        for draft in grid.drafts:
            line = [row for one in grids for row in one.cells.get((model, draft), [])[:1]]
            _line(axes, [x["k"] * 2 ** shifts[draft] for x in line], line, "alpha", styles[draft])
    for name, look in _cited_styles(grid).items():
        made[-1].plot(*zip(*CITED[name][0].items(), strict=True), lw=1, ms=4, **look)
    made[0].set_xscale("log", base=2)
    made[0].set_xticks(lengths, map(str, lengths))
    made[0].set_ylim(-0.03, 1.03)
    return legend(figure, styles | _cited_styles(grid))


def acceptance_by_depth(rows: Rows) -> Figure:
    """Rounding errors that piled up in a draft's own state would make these lines fall."""
    grid = Grid(rows, max(row["k"] for row in rows))
    y = "acceptance, if reached"
    figure, made = _panels(grid, "Low-bit drafts by depth", grid.models, "depth in the draft", y)
    depths = {x: paired.each(grid.by_depth("low-bit", x, x)) for x in range(1, grid.k + 1)}
    for axes, (model, look) in zip(made, _model_styles(grid).items(), strict=True):
        own = {depth: found[model] for depth, found in depths.items() if model in found}
        axes.plot(list(own), [x.value for x in own.values()], lw=1, ms=4, **look)
        low, high = np.clip([(x.low, x.high) for x in own.values()], 0, 1).reshape(-1, 2).T
        axes.fill_between(list(own), low, high, color=look["color"], alpha=0.2, lw=0)
    made[0].set(xlim=(0.5, grid.k + 0.5), ylim=(min(made[0].get_ylim()[0], 0.6), 1.01))
    made[0].xaxis.set_major_locator(MaxNLocator(integer=True))
    return _noting_gaps(figure)


def agreement_by_exit_layer(rows: Rows) -> Figure:
    grid = Grid(rows)
    figure, made = _panels(
        grid, "Early exits", grid.models, "share of the layers run", "top-1 agreement"
    )
    styles = {
        "untrained": style(USUAL.index("early-exit")),
        "with a head": style(USUAL.index("early-exit+head")) | {"ls": ""},
    }
    for axes, model in zip(made, grid.models, strict=True):
        exits = sorted(
            (x for x in _own(grid, model) if x["exit_layer"]), key=lambda x: x["exit_layer"]
        )
        for head, look in enumerate(styles.values()):
            line = [row for row in exits if row["head"] == head]
            _line(axes, [x["exit_layer"] / x["layers"] for x in line], line, "top1_agreement", look)
    made[0].set(xlim=(0, 1), ylim=(-0.03, 1.03))
    return legend(_noting_gaps(figure), styles)


def acceptance_by_perplexity(rows: Rows) -> Figure:
    grid, x = Grid(rows), "draft's perplexity / model's"
    figure, made = _panels(
        grid, "Perplexity as a predictor", _with_cited(grid), x, f"α at k = {grid.k}"
    )
    styles = _scatter(made, grid, "perplexity_ratio", "alpha", MOST_RATIO)
    for name, look in _cited_styles(grid).items():
        alphas, ratio = CITED[name]
        if ratio and grid.k in alphas:
            made[-1].plot(ratio, alphas[grid.k], **look)
            styles[name] = look
    made[0].set_xscale("log")
    end = made[0].get_xlim()[1]
    ticks = (1, 1.5, 2, 3, 4, 6) if end < 10 else (1, 3, 10, 30, 100)
    made[0].set_xticks([x for x in ticks if x < end])
    made[0].xaxis.set_major_formatter("{x:g}")
    made[0].minorticks_off()
    return legend(_noting_gaps(figure), styles)


def acceptance_by_reliance(rows: Rows) -> Figure:
    """A point for each hybrid and seed, and a panel for each protocol."""
    protocols = dict.fromkeys(row["protocol"] for row in rows)
    grids = [Grid([row for row in rows if row["protocol"] == name]) for name in protocols]
    title, x = (
        "Hybrids that draft without their attention",
        "perplexity without attention / with it",
    )
    names = [f"{grid.protocol} protocol, {grid.sampling}" for grid in grids]
    figure, made = panels(title, names, x, f"α at k = {grids[0].k}", 3.0)
    layouts = list(dict.fromkeys(row["layout"] for row in rows if row["draft"] == "component"))
    styles = {name: style(index) for index, name in enumerate(layouts)}
    for axes, grid in zip(made, grids, strict=True):
        for (_, draft), seeds in grid.cells.items():
            if draft in ("component", "component-no-mlp"):
                look = styles[seeds[0]["layout"]]
                if draft == "component-no-mlp":
                    look = look | {"mfc": "none"}
                    styles["hollow: MLPs dropped too"] = HOLLOW
                ratios, alphas = (
                    [x[name] for x in seeds] for name in ("perplexity_ratio", "alpha")
                )
                front = 3 - layouts.index(seeds[0]["layout"]) / len(layouts)
                axes.plot(ratios, alphas, ls="", ms=4, mew=0.7, alpha=0.8, zorder=front, **look)
        for name in _cited_styles(grid):
            alphas_by_k, ratio = CITED[name]
            if ratio and grid.k in alphas_by_k:
                styles["cited: arXiv 2605.01106"] = look = {"marker": "*", "color": "black"}
                axes.plot(*(point := (ratio, alphas_by_k[grid.k])), ms=9, **look)
                axes.annotate(
                    name.split(",")[0],
                    point,
                    (0, 7),
                    textcoords="offset points",
                    size=7,
                    ha="center",
                )
    made[0].set(xscale="log", xlim=(0.85, max(made[0].get_xlim()[1], 200)), ylim=(-0.03, 1.03))
    made[0].xaxis.set_major_formatter("{x:g}")
    return legend(_noting_gaps(figure), styles)


def acceptance_by_cost(rows: Rows, cost: str = "draft_cost") -> Figure:
    """The grey lines join drafts of equal speed-up, by Leviathan et al.'s formula at the best k."""
    grid = Grid([x for x in rows if x["draft"] != "lookup"] or rows)  # The formula does not fit it.
    figure, made = _panels(grid, "What pays", grid.models, COSTS[cost], "acceptance per token")
    costs, chances = np.meshgrid(np.linspace(0, MOST_COST, 121), np.linspace(0, 1, 101))
    speedup: Callable[..., Any] = predicted_speedup  # It works on arrays too.
    best = np.max([speedup(chances, k + 1, costs) for k in range(LONGEST_CHAIN)], 0)
    for axes in made:
        axes.contour(costs, chances, best, SPEEDUPS, colors="grey", linewidths=0.7)
        for level in SPEEDUPS:  # Each is named where it starts, clear of any point.
            axes.text(-0.02, 1 - 1 / level, f"{level:.2g}×", c="grey", size=7, ha="right")
    made[0].set_xlim(-0.17, MOST_COST + 0.04)
    styles = _scatter(made, grid, cost, "acceptance", MOST_COST)
    return legend(_noting_gaps(figure), styles)


def worth_by_branch(rows: Rows) -> Figure:
    """From the search of `--skip auto`, which has its own prompts and samples at temperature 1."""
    grid = Grid(rows)
    title = "What each branch is worth: the acceptance that is lost without it"
    figure, made = panels(title, grid.models, "layer", "", 1.1, stacked=True)
    norm = LogNorm(1, 100)  # The first layer's worth dwarfs the rest.
    for axes, model in zip(made, grid.models, strict=True):
        searched = [row for row in _own(grid, model) if row.get("acceptance_without")]
        if not searched:
            continue
        kinds, losses = _losses(searched[0])
        axes.imshow(np.maximum(losses, 1), "cividis", norm, aspect="auto")
        axes.set_yticks(range(len(kinds)), kinds)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(False)
        for (kind, layer), loss in np.ndenumerate(losses):
            if np.isfinite(loss) and losses.shape[1] <= MOST_NUMBERED:
                colour = "white" if loss < 14 else "black"
                axes.text(layer, kind, f"{loss:.0f}", c=colour, size=7, ha="center", va="center")
    scale = ScalarMappable(norm, "cividis")
    _noting_gaps(figure).colorbar(scale, ax=made, label="per cent", format="{x:g}", aspect=35)
    return figure


FIGURES = (
    acceptance_by_draft, acceptance_by_k, acceptance_by_depth, agreement_by_exit_layer,
    acceptance_by_perplexity, acceptance_by_reliance, acceptance_by_cost, worth_by_branch,
)  # fmt: skip


def _losses(row: Row) -> tuple[list[str], np.ndarray]:
    """The model's kinds of branch, and [kinds, layers], with NaN where there is no such branch."""
    named = {name.partition(":")[2] for name in row["acceptance_without"]}
    kinds = [kind for kind in KINDS if kind in named]
    losses = np.full((len(kinds), row["layers"]), np.nan)
    for name, acceptance in row["acceptance_without"].items():
        layer, kind = name.split(":")
        losses[kinds.index(kind), int(layer)] = 100 * max(1 - acceptance, 0)
    return kinds, losses


def _panels(
    grid: Grid, title: str, names: Sequence[str], x: str, y: str, height: float = 2.3
) -> tuple[Figure, list[Axes]]:
    return panels(f"{title} ({grid.setting})", names, x, y, height)


def _own(grid: Grid, model: str) -> Iterator[Row]:
    return (rows[0] for (name, _), rows in grid.cells.items() if name == model)


def _model_styles(grid: Grid) -> dict[str, Style]:
    return {model: style(index) for index, model in enumerate(grid.models)}


def _draft_styles(grid: Grid) -> dict[str, Style]:
    """The usual drafts look the same in every figure."""
    names = list(dict.fromkeys([*USUAL, *grid.drafts]))
    return {draft: style(names.index(draft)) for draft in grid.drafts}


def _cited_styles(grid: Grid) -> dict[str, Style]:
    """The paper's figures belong only beside those of its own protocol."""
    if grid.protocol != "paper" or grid.temperature:
        return {}
    return {name: style(i) | {"color": "grey", "mfc": "white"} for i, name in enumerate(CITED)}


def _with_cited(grid: Grid) -> list[str]:
    return grid.models + ["cited: arXiv 2605.01106"] * bool(_cited_styles(grid))


def _shifts(names: Sequence[str], width: float) -> dict[str, float]:
    """Offsets that keep intervals from overlapping."""
    return {name: width * ((i + 0.5) / len(names) - 0.5) for i, name in enumerate(names)}


def _line(axes: Axes, xs: Sequence[float], rows: Rows, y: str, look: Style) -> None:
    if points := [
        (x, row[y], *(row[f"{y}_ci"] or [row[y]] * 2))
        for x, row in zip(xs, rows, strict=True)
        if row[y] is not None
    ]:
        xs, ys, low, high = zip(*points, strict=True)
        axes.vlines(xs, low, high, look["color"], lw=0.8, alpha=0.6)
        axes.plot(xs, ys, lw=1, ms=4.5, **look)


def _scatter(made: Sequence[Axes], grid: Grid, x: str, y: str, most: float) -> dict[str, Style]:
    """Returns the legend of what it drew."""
    styles, drawn = _draft_styles(grid), {}
    for axes, model in zip(made, grid.models, strict=False):
        for row in (row for row in _own(grid, model) if row[x] is not None):
            drawn[row["draft"]] = look = styles[row["draft"]]
            if row[x] > most:
                drawn[f"hollow: beyond {most:g}"] = HOLLOW
                look = look | {"mfc": "white"}
            _line(axes, [min(row[x], most)], [row], y, look)
    made[0].set_ylim(-0.03, 1.03)
    return drawn


def _noting_gaps(figure: Figure) -> Figure:
    for axes in figure.axes:
        if not axes.images and not any(np.size(line.get_xydata()) for line in axes.lines):
            axes.text(0.5, 0.5, "not measured", ha="center", c="grey", transform=axes.transAxes)
    return figure
