"""The studies of the matched models. results/ keeps each seed's counts, in place of its weights.

With no arguments, this prints what they add up to. The notebook draws them.
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import selfspec
from selfspec.analysis import plots
from selfspec.analysis.comparison import figures, paired
from selfspec.analysis.comparison.conclusion import conclude
from selfspec.analysis.comparison.grid import Grid
from selfspec.analysis.comparison.paired import Finding
from selfspec.analysis.comparison.settings import CONTROL
from selfspec.analysis.comparison.tally import Row
from selfspec.cli.output import table
from selfspec.host.files import MATCHED, model_location, read_versioned, replacing
from selfspec.prompt_file import read_prompts

FORMAT_VERSION = 1
RESULTS = Path(__file__).with_name("results")
COMMON = {"device": "cpu", "timed_prompts": 0}  # Only a CPU has the rounded copy.
RUNNING = COMMON | {"raw": True, "k": 2, "temperatures": 0.6, "max_new_tokens": 32}
PAPER = COMMON | {"protocol": "paper", "temperatures": 0}
STUDIES: dict[str, dict[str, Any]] = {
    "sampled": RUNNING,
    "greedy": RUNNING | {"temperatures": 0},
    "long": RUNNING | {"drafts": "low-bit", "k": 16, "max_new_tokens": 128},
    "paper": PAPER,
    "wikitext": PAPER | {"k": 2},
}
# The code models read held-out code. With no head, their `auto` would be lookup alone.
OWN_BRANCHES = "early-exit", "layer-skip", "component", CONTROL, "low-bit"
CODE_STUDIES: dict[str, dict[str, Any]] = {
    "sampled": RUNNING | {"drafts": ("lookup", *OWN_BRANCHES), "limit": 64},
    "paper": PAPER | {"drafts": OWN_BRANCHES},
}
CODE = tuple(name.replace("matched:", "code-") for name in MATCHED)
SETS = {"docs": MATCHED, "code": CODE}
PROTOCOLS = {"running": "sampled", "paper": "paper"}  # The study that both sets have of each.
KEPT = (
    "layout", "layers", "draft", "k", "temperature", "protocol", "exit_layer", "skip", "head",
    "prompts", "alpha", "alpha_ci", "acceptance", "top1_agreement", "perplexity_ratio",
    "weights_read", "acceptance_without", "rounds_by_prompt",
)  # fmt: skip


def seeds() -> list[dict[str, Any]]:
    files = [read_versioned(path, FORMAT_VERSION) for path in RESULTS.glob("*.json")]
    return sorted(files, key=lambda file: ((MATCHED + CODE).index(file["model"]), file["seed"]))


def stored(study: str, models: Sequence[str] = MATCHED) -> list[Row]:
    """The rows of every seed of these models."""
    files = [file for file in seeds() if file["model"] in models]
    return [{"model": x["model"]} | row for x in files for row in x["studies"][study]]


def both(study: str) -> list[Row]:
    return stored(study, MATCHED + CODE)


def reliance_table() -> list[list[str]]:
    """Each hybrid without its attention: how much worse it predicts, and how well it drafts."""
    lines = [["component", "perplexity ratio", *(f"alpha, {x}" for x in PROTOCOLS)]]
    for models in SETS.values():
        grids = [Grid(stored(study, models)) for study in PROTOCOLS.values()]
        intervals = [grid.intervals("component") for grid in grids]
        for model in intervals[0]:
            ratios = [row["perplexity_ratio"] for row in grids[-1].cells[model, "component"]]
            alphas = ("{:.2f} ({:.2f} to {:.2f})".format(*x[model]) for x in intervals)
            lines.append([model, f"{min(ratios):.2f} to {max(ratios):.2f}", *alphas])
    return lines


def layout_table() -> list[list[str]]:
    """The two layouts that have the same recurrent block, each drafting with `component`."""
    lines = [["parallel less interleaved", *(f"alpha, {x}" for x in PROTOCOLS)]]
    for name, models in SETS.items():
        cells = []
        for grid in (Grid(stored(study, models)) for study in PROTOCOLS.values()):
            gaps = paired.differences(grid.alphas("component"))
            parallel, interleaved = (grid.labels[x] for x in models if x.endswith("mamba2"))
            cells.append(gaps[parallel, interleaved].sized())
        lines.append([name, *cells])
    return lines


def mean_gains(grid: Grid, draft: str) -> dict[str, Finding]:
    """What the mean adds to alpha."""
    zeros, means = grid.alphas(draft), grid.alphas(f"{draft}-mean")
    return paired.each({model: means[model] - zeros[model] for model in means})


def mean_table() -> list[list[str]]:
    """In running text, over the seeds that were measured with the mean."""
    drafts, rows = ("component", "component-no-mlp"), list[Row]()
    for file in seeds():
        own = file["studies"]["sampled"]
        if any(row["draft"] == CONTROL for row in own):
            rows += [{"model": file["model"]} | row for row in own]
    lines = [["mean less zero, running", *drafts]]
    for models in SETS.values():
        grid = Grid([row for row in rows if row["model"] in models])
        columns = [mean_gains(grid, draft) for draft in drafts]
        lines += [[x, *(y[x].sized(3) if x in y else "-" for y in columns)] for x in columns[0]]
    return lines


def report() -> None:
    """Prints the tables and the conclusion of the manual."""
    code = stored("sampled", CODE)
    for lines in reliance_table(), layout_table(), mean_table(), Grid(code).table():
        table(lines)
        print()
    print(conclude(code))


def measure(model: str, lines: Path | None) -> None:
    """Times are left out, since they belong to one machine."""
    folder = Path(model_location(model))
    training = read_versioned(folder / "training.json", 1)
    seed = training.get("seed", 0)
    name = folder.name.removesuffix(f"-seed{seed}")
    if name in CODE:
        chosen, files = CODE_STUDIES, dict.fromkeys(CODE_STUDIES, folder / "held_out.json")
    elif lines:
        chosen, files = STUDIES, {"wikitext": lines}
    else:
        raise SystemExit(f"measuring {model} needs --wikitext")
    studies = {}
    for study, options in chosen.items():
        prompts = [x.prompt for x in read_prompts(files[study])] if study in files else None
        rows = selfspec.compare(model, prompts, progress=True, **options)
        studies[study] = [{field: row[field] for field in KEPT} for row in rows]
    known_as = name if name in CODE else f"matched:{name}"
    about = {"format_version": FORMAT_VERSION, "model": known_as, "seed": seed}
    content = about | {"training": training, "studies": studies}
    with replacing(RESULTS / f"{name}-seed{seed}.json") as scratch:
        scratch.write_text(json.dumps(content, separators=(",", ":")) + "\n", "utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="to measure: matched:NAME, or train.py's folders")
    parser.add_argument("--wikitext", type=Path, metavar="FILE", help="a prompt file of its lines")
    parser.add_argument("--figure", type=Path, metavar="FILE", help="draw the answer there")
    args = parser.parse_args()
    for given in args.models:
        measure(given, args.wikitext)
    if not args.models:
        report()
    if args.figure:
        plots.save(figures.acceptance_by_reliance(both("sampled") + both("paper")), args.figure)
