"""Trains the matched models and their exit heads. After a kill, the same command resumes."""

import argparse
import math
import os
import shutil
from pathlib import Path
from typing import Any

import torch
from corpus import Corpus
from muon import Muon
from safetensors.torch import load_file, save_file
from shapes import SHAPES, build
from torch import Tensor
from tqdm import trange

from selfspec.cli import main as selfspec
from selfspec.host.files import cache_folder, replacing, shipped_folder, write_json
from selfspec.training.precision import fast_products

BATCH = 4
RATE, WARM_UP = 4e-3, 40
SAVE_STEPS = 100


def optimisers(model: Any) -> list[torch.optim.Optimizer]:
    """Muon for the layers' matrices, and AdamW for the rest."""
    named = dict(model.named_parameters())
    matrices = [x for name, x in named.items() if x.ndim == 2 and "embed" not in name]
    rest = [x for name, x in named.items() if x.ndim != 2 or "embed" in name]
    return [
        Muon(matrices, RATE, decay=0.1),
        torch.optim.AdamW(rest, RATE, betas=(0.9, 0.98), weight_decay=0, fused=True),
    ]


def descend(
    model: Any, both: list[torch.optim.Optimizer], loss: Tensor, step: int, steps: int
) -> None:
    """One update, at the rate that the schedule gives this `step`."""
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    schedule = min((step + 1) / WARM_UP, 1, (1 - step / steps) / 0.6)
    for optimiser in both:
        optimiser.param_groups[0]["lr"] = RATE * schedule
        optimiser.step()
    model.zero_grad()


def train(model: Any, texts: Tensor, steps: int, saved: Path) -> None:
    both = optimisers(model)

    def take(step: int) -> float:
        batch = texts[(step * BATCH + torch.arange(BATCH)) % len(texts)]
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


def make(name: str, corpus: Corpus, steps: int, seed: int, folder: Path) -> None:
    model = build(name, seed)
    saved = cache_folder() / "matched" / f"{folder.name}-{corpus.sha256[:8]}-{steps}"
    train(model, corpus.training, steps, saved)
    partial = folder.with_name(f".{folder.name}")
    shutil.rmtree(partial, ignore_errors=True)
    model.bfloat16().save_pretrained(partial)
    corpus.tokenizer.save_pretrained(partial)
    facts = {
        "format_version": 1,
        "parameters": model.num_parameters(),
        "seed": seed,
        "steps": steps,
        "tokens": steps * corpus.training[:BATCH].numel(),
        "corpus_tokens": corpus.training.numel(),
        "corpus_sha256": corpus.sha256,
        "held_out_tokens": corpus.held_out.numel(),
        "held_out_perplexity": round(
            perplexity(type(model).from_pretrained(partial, dtype=torch.float32), corpus.held_out),
            3,
        ),
    }
    write_json(partial / "training.json", facts)
    partial.rename(folder)
    saved.unlink(missing_ok=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a folder of .txt files")
    parser.add_argument(
        "--out",
        type=Path,
        default=shipped_folder() / "matched",
        help="finished models there are kept",
    )
    parser.add_argument("--only", nargs="+", choices=SHAPES, default=SHAPES)
    parser.add_argument("--steps", type=int, default=2000, help="each of 2,048 tokens")
    parser.add_argument("--head-tokens", default="100000", help="for each exit head")
    parser.add_argument(
        "--seed", type=int, default=0, help="of the first weights, the texts' order and the head"
    )
    args = parser.parse_args()
    torch.set_flush_denormal(True)  # Decayed states are full of them, and they are slow.
    corpus = Corpus(args.text, args.seed)
    for name in args.only:
        folder = args.out / (f"{name}-seed{args.seed}" if args.seed else name)
        if not folder.exists():
            make(name, corpus, args.steps, args.seed, folder)
        if not (folder / "head" / "head.json").exists():
            places = "--model", os.path.relpath(folder), "--out", str(folder / "head")
            recipe = "--tokens", args.head_tokens, "--seed", str(args.seed)
            if status := selfspec(["finetune", *places, *recipe]):
                raise SystemExit(status)


if __name__ == "__main__":
    main()
