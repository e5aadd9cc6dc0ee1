"""Trains the matched models and their exit heads. After a kill, the same command resumes."""

import argparse
import math
import os
import shutil
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import torch
from corpus import Corpus, shuffled
from muon import Muon
from recipes import RECIPES, Recipe
from safetensors.torch import load_file, save_file
from shapes import SHAPES, build
from torch import Tensor
from tqdm import trange

from selfspec.cli import main as selfspec
from selfspec.host.files import cache_folder, replacing, shipped_folder, write_json
from selfspec.training.precision import fast_products

STEP_TOKENS, WARM_UP, SAVE_STEPS = 2048, 40, 100
PROMPTS = 200  # Held-out texts that are saved for the studies.
REPLY_TOKENS = 32  # The room that is left after each.


def optimisers(model: Any, rate: float) -> list[torch.optim.Optimizer]:
    """Muon for the layers' matrices, and AdamW for the rest."""
    named = dict(model.named_parameters())
    matrices = [x for name, x in named.items() if x.ndim == 2 and "embed" not in name]
    rest = [x for name, x in named.items() if x.ndim != 2 or "embed" in name]
    return [
        Muon(matrices, rate, decay=0.1),
        torch.optim.AdamW(rest, rate, betas=(0.9, 0.98), weight_decay=0, fused=True),
    ]


def descend(
    model: Any, both: list[torch.optim.Optimizer], loss: Tensor, step: int, steps: int
) -> None:
    """One update, at the rate that the schedule gives this `step`."""
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    schedule = min((step + 1) / WARM_UP, 1, (1 - step / steps) / 0.6)
    for optimiser in both:
        optimiser.param_groups[0]["lr"] = optimiser.defaults["lr"] * schedule
        optimiser.step()
    model.zero_grad()


def train(model: Any, texts: Tensor, recipe: Recipe, saved: Path) -> None:
    both, steps, size = optimisers(model, recipe.rate), recipe.steps, STEP_TOKENS // recipe.length

    def take(step: int) -> float:
        batch = texts[(step * size + torch.arange(size)) % len(texts)]
        with fast_products(batch.device):
            loss = model(batch, labels=batch, use_cache=False).loss
        descend(model, both, loss, step, steps)
        return float(loss.detach())

    take(0)  # Optimisers make their state in the first step.
    state = {"done": torch.tensor(1)}
    for name, x in model.named_parameters():
        state[name] = x.data
        state |= {f"{name}/{key}": y for one in both for key, y in one.state.get(x, {}).items()}
    for name, x in (load_file(saved) if saved.exists() else {}).items():
        state[name].copy_(x)
    done = int(state["done"])
    for step in (bar := trange(done, steps, initial=done, total=steps, mininterval=2)):
        bar.set_postfix(loss=f"{take(step):.2f}", refresh=False)
        if state["done"].add_(1) % SAVE_STEPS == 0:
            with replacing(saved) as scratch:
                save_file(state, scratch)


@torch.no_grad()
def perplexity(model: Any, texts: Tensor) -> float:
    losses = [model(text, labels=text, use_cache=False).loss for text in texts[:, None]]
    return math.exp(sum(losses) / len(losses))


def make(name: str, corpus: Corpus, seed: int, folder: Path) -> None:
    model, steps = build(name, corpus.recipe, seed), corpus.recipe.steps
    saved = cache_folder() / "matched" / f"{folder.name}-{corpus.sha256[:8]}-{steps}"
    train(model, shuffled(corpus.training, seed), corpus.recipe, saved)
    partial = folder.with_name(f".{folder.name}")
    shutil.rmtree(partial, ignore_errors=True)
    model.bfloat16().save_pretrained(partial)
    corpus.tokenizer.save_pretrained(partial)
    facts = {
        "format_version": 1,
        "parameters": model.num_parameters(),
        "seed": seed,
        "steps": steps,
        "tokens": steps * STEP_TOKENS,
        "corpus_tokens": corpus.training.numel(),
        "corpus_sha256": corpus.sha256,
        "held_out_tokens": corpus.held_out.numel(),
        "held_out_perplexity": round(
            perplexity(type(model).from_pretrained(partial, dtype=torch.float32), corpus.held_out),
            3,
        ),
    }
    write_json(partial / "training.json", facts)
    write_json(partial / "held_out.json", {"prompts": corpus.prompts(PROMPTS, REPLY_TOKENS)})
    partial.rename(folder)
    saved.unlink(missing_ok=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("text", type=Path, help="a folder of .txt files, or of .py files for --recipe code")
    add(
        "--recipe",
        choices=RECIPES,
        default="docs",
        help="default: docs, that of the shipped models",
    )
    add("--out", type=Path, default=shipped_folder() / "matched", help="finished models are kept")
    add("--only", nargs="+", choices=SHAPES, default=SHAPES)
    add("--steps", type=int, help=f"each of {STEP_TOKENS:,} tokens")
    add("--head-tokens", type=int, help="for each exit head")
    add("--seed", type=int, nargs="+", default=[0], help="of the weights, the order and the head")
    args = parser.parse_args()
    given = {"steps": args.steps, "head_tokens": args.head_tokens}
    recipe = replace(RECIPES[args.recipe], **{k: x for k, x in given.items() if x is not None})
    torch.set_flush_denormal(True)  # Decayed states are full of them, and they are slow.
    corpus = Corpus(args.text, recipe)
    for seed, name in product(args.seed, args.only):
        folder = args.out / (recipe.prefix + name + (f"-seed{seed}" if seed else ""))
        if not folder.exists():
            make(name, corpus, seed, folder)
        if recipe.head_tokens and not (folder / "head" / "head.json").exists():
            places = "--model", os.path.relpath(folder), "--out", str(folder / "head")
            amounts = "--tokens", str(recipe.head_tokens), "--seed", str(seed)
            if status := selfspec(["finetune", *places, *amounts]):
                raise SystemExit(status)


if __name__ == "__main__":
    main()
