"""The studies of the matched models. results/ keeps each seed's counts, in place of its weights.

With no arguments, this prints what they add up to. The notebook runs the same studies.
"""

import argparse
import json
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import selfspec
from selfspec.analysis.comparison.conclusion import conclude
from selfspec.analysis.comparison.grid import Grid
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
KEPT = (
    "layout", "layers", "draft", "k", "temperature", "protocol", "exit_layer", "skip", "head",
    "prompts", "alpha", "alpha_ci", "acceptance", "top1_agreement", "perplexity_ratio",
    "weights_read", "acceptance_without", "rounds_by_prompt",
)  # fmt: skip


def seeds() -> list[dict[str, Any]]:
    files = [read_versioned(path, FORMAT_VERSION) for path in RESULTS.glob("*.json")]
    return sorted(files, key=lambda file: (MATCHED.index(file["model"]), file["seed"]))


def stored(study: str, first_seed: int = 0) -> list[Row]:
    """The rows of every seed from `first_seed` on, under the names of the shipped models."""
    files = [file for file in seeds() if file["seed"] >= first_seed]
    return [{"model": x["model"]} | row for x in files for row in x["studies"][study]]


def run(study: str, models: Sequence[str | Path], limit: int) -> list[Row]:
    """Measures `models`, and adds any other seeds of theirs that have read the same prompts."""
    rows = selfspec.compare(models, limit=limit, **STUDIES[study])
    measured = {(row["model"], row["prompts"]) for row in rows}
    rows += [row for row in stored(study, 1) if (row["model"], row["prompts"]) in measured]
    order = [str(model) for model in models]  # As in the manual's tables.
    return sorted(rows, key=lambda row: order.index(row["model"]))


def others(paper: Sequence[Row], models: Sequence[str] = MATCHED) -> dict[str, Sequence[Row]]:
    """The studies that the conclusion checks the main one against."""
    found = {
        "Greedy text": stored("greedy"),
        "The ends of our passages": paper,
        "WikiText-2 lines": stored("wikitext"),
    }
    kept = {name: [x for x in rows if x["model"] in models] for name, rows in found.items()}
    return {name: rows for name, rows in kept.items() if rows}


def report() -> None:
    """Prints the conclusion and the tables of the manual."""
    grid = Grid(sampled := stored("sampled"))
    perplexities = [
        " ".join(f"{x['training']['held_out_perplexity']:.2f}" for x in own)
        for _, own in groupby(seeds(), lambda file: file["model"])
    ]
    by_seed = [*grid.table_by_seed(), ["held-out perplexity", *perplexities]]
    print(conclude(sampled + stored("long"), others(stored("paper"))))
    for rows in grid.table(), by_seed, *(Grid(stored(x)).table() for x in ("paper", "wikitext")):
        print()
        table(rows)


def measure(model: str, lines: Path) -> None:
    """Times are left out, since they belong to one machine."""
    folder = Path(model_location(model))
    training = read_versioned(folder / "training.json", 1)
    seed = training.get("seed", 0)
    name = folder.name.removesuffix(f"-seed{seed}")
    prompts, studies = {"wikitext": [entry.prompt for entry in read_prompts(lines)]}, {}
    for study, options in STUDIES.items():
        rows = selfspec.compare(model, prompts.get(study), progress=True, **options)
        studies[study] = [{field: row[field] for field in KEPT} for row in rows]
    about = {"format_version": FORMAT_VERSION, "model": f"matched:{name}", "seed": seed}
    content = about | {"training": training, "studies": studies}
    with replacing(RESULTS / f"{name}-seed{seed}.json") as scratch:
        scratch.write_text(json.dumps(content, separators=(",", ":")) + "\n", "utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="to measure: matched:NAME, or train.py's folders")
    parser.add_argument("--wikitext", type=Path, metavar="FILE", help="a prompt file of its lines")
    args = parser.parse_args()
    if args.models and not args.wikitext:
        parser.error("measuring needs --wikitext")
    for given in args.models:
        measure(given, args.wikitext)
    if not args.models:
        report()
