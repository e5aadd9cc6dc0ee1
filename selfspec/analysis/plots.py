"""Figures. They use no pyplot, and so no global state."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from selfspec.files import replacing


def new_axes(title: str, x: str, y: str) -> Axes:
    axes = Figure(figsize=(7.5, 4.4), layout="constrained").add_subplot()
    axes.set_title(title, parse_math=False)  # A model's name may hold a dollar sign.
    axes.set(xlabel=x, ylabel=y)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def save(axes: Axes, path: Path) -> None:
    figure = axes.get_figure(root=True)
    assert figure
    with replacing(path) as scratch:
        figure.savefig(scratch, dpi=110)


def loss_curve(model: str, losses: Sequence[float], steps: int) -> Axes:
    axes = new_axes(f"Exit head for {model}", "step", "training loss")
    axes.plot([steps * (i + 0.5) / len(losses) for i in range(len(losses))], losses)
    return axes


def sweep(model: str, rows: Sequence[dict[str, Any]]) -> Axes:
    axes = new_axes(f"{model}\nmeasured (solid) and predicted (dashed)", "draft tokens", "speed-up")
    for layer, group in groupby(rows, lambda row: row["exit_layer"]):
        lengths, measured, predicted = zip(
            *((row["num_draft_tokens"], row["speedup"], row["predicted_speedup"]) for row in group),
            strict=True,
        )
        (line,) = axes.plot(lengths, measured, "o-", label=f"exit after layer {layer}")
        axes.plot(lengths, predicted, "--", color=line.get_color())
    best = next(row for row in rows if row["best"])
    axes.plot(best["num_draft_tokens"], best["speedup"], "k*", markersize=14, label="best")
    axes.axhline(1, color="grey", linewidth=1, label="plain decoding")
    axes.set_ylim(bottom=0)
    axes.legend(loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False)
    return axes
