"""What a release promises: its names, flags, --json fields and files.

The tests hold today's code to the records in tests/release. To record a new release, run this
from its checkout: PYTHONPATH=.:scripts python tests/released.py tests/release/COMMIT
"""

import argparse
import contextlib
import dataclasses
import inspect
import io
import json
import os
import shutil
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from unittest import mock

import tiny
from safetensors.torch import load_file, save_file

import selfspec
from selfspec.cli import COMMANDS, main
from selfspec.options import Options
from selfspec.training.run import Run

SMALL = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=2, head_dim=8)
FINETUNE = "finetune", "--tokens", 48, "--length", 24, "--epochs", 30, "--threads", 1
COMPARE = (
    "compare",
    "--limit",
    2,
    "-k",
    2,
    "--temperature",
    0,
    "--max-new-tokens",
    8,
    "--threads",
    1,
)
GENERATE = "generate", "--prompts", "own.jsonl", "--max-new-tokens", 6, "--stop", "!!", "--seed", 1
SKIP = "generate", "Hi", "--max-new-tokens", 4, "--draft", "layer-skip", "--skip", "auto"
OWN_DATA = '"A line"\n{"Messages": [{"Role": "System", "content": "Hush"}, {"role": "user", "content": "é"}]}\n'
RUNS = {
    "generate": ["generate", "Hi", "--max-new-tokens", 4, "--logprobs"],
    "chat": ["chat", "--max-new-tokens", 4],
    "finetune": [*FINETUNE, "--epochs", 1, "--out", "head"],
    "compare": COMPARE,
    "check": ["check", "Hi", "--max-new-tokens", 4, "--draft", "lookup"],
    "bench": ["bench", "--limit", 1, "--max-new-tokens", 4],
    "bench --sweep": ["bench", "--sweep", "--limit", 1, "--max-new-tokens", 3],
    "bench --passes": ["bench", "--passes", 8],
}


def run(*args):
    out = io.StringIO()
    with contextlib.redirect_stdout(out), mock.patch("sys.stdin", io.StringIO("Hi\n")):
        assert main([*map(str, args), "--json"]) == 0
    return tiny.records(out.getvalue())


def names():
    """A line for each public name, attribute, argument and option."""
    lines = {f"option {x.name}={x.default!r}" for x in dataclasses.fields(Options)}
    for name in selfspec.__all__:
        value = getattr(selfspec, name)
        lines.add(name)
        if inspect.isfunction(value) or dataclasses.is_dataclass(value):
            lines |= _arguments(name, value)
        if inspect.isclass(value):
            lines.add(f"{name} is a {value.__base__.__name__}")
            for attribute, member in vars(value).items():
                if not attribute.startswith("_"):
                    lines.add(f"{name}.{attribute}")
                    if inspect.isfunction(member):
                        lines |= _arguments(f"{name}.{attribute}", member)
    return lines


def _arguments(name, function):
    return {
        f"{name}({'*' if x.kind >= x.KEYWORD_ONLY else place}: {x.replace(annotation=x.empty)})"
        for place, x in enumerate(inspect.signature(function).parameters.values())
    }


def flags():
    """A line for each flag, with what it takes and its default, and for each of its choices."""
    lines = set()
    for command in COMMANDS:
        command.add_arguments(parser := argparse.ArgumentParser(add_help=False))
        for action in parser._actions:
            for flag in action.option_strings or [action.metavar]:
                name = f"{command.__name__.rpartition('.')[2]} {flag}"
                lines.add(f"{name} nargs={action.nargs} default={action.default}")
                lines |= {f"{name} {choice}" for choice in action.choices or ()}
    return lines


def fields(command, model):
    """A line for each field that one of `RUNS` prints. It writes in the current folder."""

    def paths(record):
        for key, value in record.items():
            yield key
            if isinstance(value, dict):
                yield from (f"{key}.{path}" for path in paths(value))

    return {path for record in run(*RUNS[command], "--model", model) for path in paths(record)}


def record(folder):
    """The model is a bf16 Qwen3.5 that keeps its small tensors in fp32, as the published ones do."""
    model = folder / "model"
    module = tiny.build(
        "qwen3_5_text", **SMALL, layer_types=tiny.LAYERS[1:3], max_position_embeddings=450
    )
    small = {name: x.clone() for name, x in module.state_dict().items() if x.ndim == 1}
    module.bfloat16().save_pretrained(model)
    weights = {name: x.clone() for name, x in load_file(model / "model.safetensors").items()}
    save_file(weights | small, model / "model.safetensors")
    tiny.tokenizer().save_pretrained(model)

    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        os.environ["SELFSPEC_CACHE"] = scratch
        promises = {"names": sorted(names()), "flags": sorted(flags())}
        promises["fields"] = {command: sorted(fields(command, model)) for command in RUNS}
    (folder / "interface.json").write_text(json.dumps(promises, indent=1) + "\n")

    with contextlib.chdir(folder), mock.patch.object(Path, "resolve", lambda path: path):
        os.environ["SELFSPEC_CACHE"] = "cache"
        Path("own.jsonl").write_text(OWN_DATA, "utf-8")
        with (  # Leaves the run as a kill would, with the trainer's state.
            mock.patch.object(Run, "finish"),
            mock.patch("selfspec.training.trainer.SAVE_SECONDS", 0),
        ):
            run(*FINETUNE, "--model", "model", "--data", "own.jsonl")
        run(*COMPARE, "--model", "model", "--out", "comparison")
        run(*GENERATE, "--model", "model", "--out", "replies.jsonl")
        run(*SKIP, "--model", "model")
        import_module("soak").main(["--model", "tiny:llama", "--tokens", "1"])
    shutil.copy("scripts/matched/results/dense-seed0.json", folder / "matched.json")
    for pattern in "*.png", "*.svg", "*.pdf", "*.csv", "checked/*", "prepared/*":
        for path in folder.rglob(pattern):
            path.unlink()


if __name__ == "__main__":
    record(Path(sys.argv[1]).resolve())
