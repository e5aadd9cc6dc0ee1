"""A whole fine-tuning run: write texts, train the head, save it."""

import hashlib
import json
import logging
import random
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from time import monotonic
from typing import Any

import torch
from accelerate import Accelerator
from tqdm import tqdm

from selfspec.decoding.engine import Engine
from selfspec.drafting import head_file
from selfspec.drafting.head_file import HeadFile
from selfspec.drafting.layer_skip import check_exit_layer
from selfspec.errors import SelfspecError
from selfspec.files import cache_folder, check_writable, read_versioned, write_json
from selfspec.loading.checkpoint import Checkpoint, choose_device
from selfspec.prompts import Prompt, PromptFormat
from selfspec.training.batch import streamline
from selfspec.training.network import choose_shape
from selfspec.training.objective import Objective, token_mass
from selfspec.training.recipe import Recipe
from selfspec.training.scripts import Playwright
from selfspec.training.store import Store
from selfspec.training.trainer import Trainer
from selfspec.training.writer import Actor, write

FORMAT_VERSION = 1  # Of a run's folder.
WRITING, WORKING = 0.55, 0.93  # Shares of the budget: writing, and writing with training.
log = logging.getLogger(__name__)


def finetune(
    checkpoint: Checkpoint,
    recipe: Recipe,
    out: Path | None = None,
    data: Sequence[Prompt] = (),
    overwrite: bool = False,
    device: str = "auto",
    threads: int | None = None,
) -> tuple[Engine, HeadFile, Path] | None:
    """Returns the engine with its new head, the head and its folder, in the main process only."""
    check_exit_layer(recipe.exit_layer, checkpoint.layers)
    if out:
        _check_destination(out, overwrite)
    place = choose_device(device)
    accelerator = Accelerator(cpu=place.type == "cpu")
    place = place if place.index is not None else accelerator.device
    module = checkpoint.module(device_map=None if place.type == "cpu" else {"": place})
    engine = Engine(module, threads)
    out = out or cache_folder() / "heads" / f"{Path(checkpoint.name).name}-{engine.fingerprint[:8]}"
    _check_destination(out, overwrite)

    run = Run(engine, recipe, data, accelerator)
    if not run.checkpoint.exists():
        streamline(module, engine.model.backend)
        run.write_texts(module, checkpoint.prompts)
    del module
    began = monotonic()
    for path in tqdm(run.store.shapes, "Reading the exit layer", disable=run.silent):
        run.store.add_exit(engine.model, path)

    mass = accelerator.reduce(token_mass(run.store, engine.model.vocabulary).to(place), "sum")
    objective = Objective(engine.model, mass.cpu(), recipe.exit_state)
    shape = choose_shape(engine.model.width, engine.parameters)
    trainer = Trainer(accelerator, objective, run.store, shape, recipe)
    budget = 60 * recipe.minutes
    left = WORKING * budget - run.seconds - (monotonic() - began)
    trainer.train(max(left, budget / 5), run.checkpoint)

    tokens = int(accelerator.reduce(torch.tensor(run.store.tokens, device=place), "sum"))
    facts = {"tokens": tokens, "own_prompts": len(data), "processes": accelerator.num_processes}
    tensors = trainer.network.export() | {"vocabulary": objective.vocabulary}
    if not recipe.exit_state:
        for name in "input_gain", "input_shift":
            tensors[name][shape.width : 2 * shape.width] = 0
    head = HeadFile(
        checkpoint.name, engine.fingerprint, recipe.exit_layer, shape, tensors,
        asdict(recipe) | facts, trainer.metrics(),
    )  # fmt: skip
    if accelerator.is_main_process:
        head.save(out)
        head_file.remember(engine.fingerprint, out)
        engine.use_head(out)
    run.finish()
    accelerator.end_training()
    return (engine, head, out) if accelerator.is_main_process else None


class Run:
    """One process's folder in the cache. Its texts outlive the run, and later runs add to them."""

    def __init__(
        self, engine: Engine, recipe: Recipe, data: Sequence[Prompt], accelerator: Any
    ) -> None:
        self.engine, self.recipe, self.data = engine, recipe, data
        self.rank, self.processes = accelerator.process_index, accelerator.num_processes
        self.silent = not accelerator.is_main_process
        source = json.dumps([recipe.seed, recipe.length, list(data)]).encode()
        name = f"{engine.fingerprint[:16]}-{hashlib.sha256(source).hexdigest()[:8]}"
        folder = cache_folder() / "runs" / name / f"process-{self.rank}"
        check_writable(folder)
        self.note = folder / "run.json"
        noted = read_versioned(self.note, FORMAT_VERSION) if self.note.exists() else {}
        self.seconds: float = noted.get("writing_seconds", 0.0)
        self.store = Store(folder, recipe.exit_layer)
        blind = "" if recipe.exit_state else "-blind"
        self.checkpoint = folder / f"trainer-exit{recipe.exit_layer}{blind}.safetensors"
        if self.store.tokens:
            stage = "Resuming training on" if self.checkpoint.exists() else "Resuming with"
            log.info("%s the %d tokens in %s", stage, self.store.tokens, folder)

    def write_texts(self, module: Any, prompts: PromptFormat) -> None:
        recipe, store = self.recipe, self.store
        playwright = Playwright(prompts, self.data)
        ends = self.engine.ends | {prompts.tokenizer.eos_token_id}
        length, wanted = min(recipe.length, prompts.context), recipe.tokens / self.processes
        deadline = monotonic() + WRITING * 60 * recipe.minutes - self.seconds
        texts = min(24, recipe.batch_size)  # Until we know how many fit in the time.
        bar = tqdm(
            desc="Writing", unit=" tokens", initial=store.tokens, disable=self.silent, mininterval=2
        )
        while not store.tokens or (store.tokens < wanted and monotonic() < deadline):
            began, before = monotonic(), bar.n
            texts = max(2, min(texts, -int((store.tokens - wanted) // length)))

            def go_on(texts: int = texts, before: int = before) -> bool:
                bar.update(texts)
                return monotonic() < deadline or bar.n - before < 48 * texts

            rng = random.Random(f"{recipe.seed}/{self.rank}/{len(store.shapes)}")
            actors = [
                Actor(playwright.script(random.Random(rng.random())), ends) for _ in range(texts)
            ]
            store.add(write(module, actors, length, rng.getrandbits(32), go_on))
            took = monotonic() - began
            self.seconds += took
            self._note()
            texts = min(recipe.batch_size, int(texts * (deadline - monotonic()) / took))
            if texts < 2:
                break
        bar.close()

    def finish(self) -> None:
        self.seconds = 0.0
        self._note()
        self.checkpoint.unlink(missing_ok=True)

    def _note(self) -> None:
        write_json(self.note, {"format_version": FORMAT_VERSION, "writing_seconds": self.seconds})


def _check_destination(out: Path, overwrite: bool) -> None:
    if (out / head_file.DESCRIPTION).exists() and not overwrite:
        raise SelfspecError(f"{out} already holds a head; pass --overwrite, or another --out")
    check_writable(out)
