"""Figures. They use no pyplot, and so no global state."""

import math
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from selfspec.analysis.sweep import exit_name
from selfspec.host.files import replacing

SUFFIXES = ".png", ".svg", ".pdf"
# Okabe and Ito's colours for the colour-blind, less yellow. A marker tells apart what they cannot.
COLOURS = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"
MARKERS = "osD^vPX*<>h"
WIDTH = 7.0  # In inches: a page's text.
LONGEST_LABEL = 34  # A third of that width, in characters.
Style = dict[str, Any]


def style(index: int) -> Style:
    return {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)]}


def label(text: str, longest: int = LONGEST_LABEL) -> str:
    """Users' text, short enough to fit. Matplotlib would read dollar signs as mathematics."""
    if len(text) > longest:
        text = f"{text[: longest // 2]}…{text[1 - longest // 2 :]}"
    return text.replace("$", r"\$")


def panels(
    title: str, names: Sequence[str], x: str, y: str, height: float = 2.3, stacked: bool = False
) -> tuple[Figure, list[Axes]]:
    """A panel for each name, on shared axes unless they are `stacked`. Names are users' text."""
    columns = 1 if stacked else min(len(names), 2 if len(names) == 4 else 3)
    rows = math.ceil(len(names) / columns)
    figure = Figure(figsize=(WIDTH, 1.1 + max(height * rows, 2.7)), layout="constrained")
    figure.suptitle(title, fontsize=10)
    made: list[Axes] = []
    for index, name in enumerate(names):
        first = made[0] if made and not stacked else None
        made.append(
            axes := figure.add_subplot(rows, columns, index + 1, sharex=first, sharey=first)
        )
        axes.set_title(label(name, 3 * LONGEST_LABEL // columns), fontsize=9)
        axes.set_xlabel(x if index + columns >= len(names) else "", fontsize=9)
        axes.set_ylabel("" if index % columns else y, fontsize=9)
        axes.tick_params(labelsize=8)
        axes.grid(alpha=0.2)
        axes.spines[["top", "right"]].set_visible(False)
    return figure, made


def legend(figure: Figure, styles: Mapping[str, Style]) -> Figure:
    """Below the panels, in as many columns as fit."""
    if styles:
        keys = [Line2D([], [], **Style(ls="") | one) for one in styles.values()]
        names = list(map(label, styles))
        columns = min(110 // (max(map(len, names)) + 8), len(names))
        figure.legend(
            keys, names, loc="outside lower center", ncols=columns, fontsize=8, frameon=False
        )
    return figure


def save(figure: Figure, path: Path) -> None:
    """Publishers refuse the Type 3 fonts that a PDF would have by default."""
    with replacing(path) as scratch, rc_context({"pdf.fonttype": 42}):
        figure.savefig(scratch, dpi=200)
    figure.set_layout_engine("none")  # Any other format keeps this layout, which is slow to find.


def loss_curve(model: str, losses: Sequence[float], steps: int) -> Figure:
    figure, (axes,) = panels("Training of the exit head", [model], "step", "loss")
    axes.plot([steps * (i + 0.5) / len(losses) for i in range(len(losses))], losses, c=COLOURS[0])
    return figure


def sweep(model: str, rows: Sequence[dict[str, Any]]) -> Figure:
    title = "Speed of early exits, measured (solid) and predicted (dashed)"
    figure, (axes,) = panels(title, [model], "draft tokens", "speed-up", 3.2)
    styles = {}
    for index, (_, group) in enumerate(groupby(rows, lambda row: row["exit_layer"])):
        own = list(group)
        lengths, measured, predicted = (
            [row[name] for row in own]
            for name in ("num_draft_tokens", "speedup", "predicted_speedup")
        )
        styles[exit_name(own[0])] = look = style(index)
        axes.plot(lengths, measured, **look)
        axes.plot(lengths, predicted, "--", color=look["color"])
    levels = {
        "the adaptive default": (rows[0]["default_speedup"], "-."),
        "plain decoding": (1, ":"),
    }
    for name, (speedup, dashes) in levels.items():
        styles[name] = {"color": "black", "ls": dashes, "lw": 1}
        axes.axhline(speedup, **styles[name])
    axes.set_ylim(bottom=0)
    return legend(figure, styles)
