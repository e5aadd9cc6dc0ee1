"""A run's folder in the cache, and the writing of its texts within the time budget."""

import hashlib
import json
import logging
import random
from collections.abc import Sequence
from time import monotonic
from typing import Any

from tqdm import tqdm

from selfspec.drafting.heads.head_file import HeadFile
from selfspec.host.files import (
    cache_folder,
    check_writable,
    make_private,
    read_versioned,
    write_json,
)
from selfspec.pipeline import Pipeline
from selfspec.text.prompts import Prompt
from selfspec.training.recipe import Recipe
from selfspec.training.scripts import ScriptMaker
from selfspec.training.store import Store
from selfspec.training.writer import ScriptedSampler, write

FORMAT_VERSION = 1
WRITING = 0.55  # Its share of the budget.
log = logging.getLogger(__name__)


class Run:
    """One process's part. Its texts outlive the run, and later runs add to them."""

    def __init__(
        self, pipeline: Pipeline, recipe: Recipe, data: Sequence[Prompt], accelerator: Any,
        start: HeadFile | None,
    ) -> None:  # fmt: skip
        self.pipeline, self.recipe, self.data = pipeline, recipe, data
        self.rank, self.processes = accelerator.process_index, accelerator.num_processes
        self.silent = not accelerator.is_main_process
        source = json.dumps([recipe.seed, recipe.length, list(data), recipe.raw]).encode()
        name = f"{pipeline.target.fingerprint[:16]}-{hashlib.sha256(source).hexdigest()[:8]}"
        folder = cache_folder() / "runs" / name / f"process-{self.rank}"
        check_writable(folder)
        make_private(folder.parent)
        self.note = folder / "run.json"
        noted = read_versioned(self.note, FORMAT_VERSION) if self.note.exists() else {}
        self.seconds: float = noted.get("writing_seconds", 0.0)
        self.store = Store(folder, recipe.exit_layer)
        kind = recipe.suffix
        if start:  # Only a run from the same head may resume this one.
            kind += "-" + hashlib.sha256(start.tensors["fuse"].tobytes()).hexdigest()[:8]
        self.checkpoint = folder / f"trainer-exit{recipe.exit_layer}{kind}.safetensors"
        minutes, tokens = noted.get("minutes", 0), noted.get("tokens", 0)
        larger = recipe.minutes > minutes or recipe.tokens > tokens
        self.wants_text = larger or not self.checkpoint.exists()
        if self.store.tokens:
            stage = "Resuming with" if self.wants_text else "Resuming training on"
            log.info("%s the %d tokens in %s", stage, self.store.tokens, folder)

    def write_texts(self) -> None:
        recipe, store, prompts = self.recipe, self.store, self.pipeline.prompts
        scripts = ScriptMaker(prompts, self.data, recipe.raw)
        length, wanted = min(recipe.length, prompts.max_positions), recipe.tokens / self.processes
        deadline = monotonic() + WRITING * 60 * recipe.minutes - self.seconds
        texts = min(max(24, int(4 * recipe.minutes)), recipe.batch_size)  # Until we know what fits.
        with tqdm(
            desc="Writing", unit=" tokens", initial=store.tokens, disable=self.silent, mininterval=2
        ) as bar:
            while not store.tokens or (store.tokens < wanted and monotonic() < deadline):
                began, before = monotonic(), bar.n
                texts = max(2, min(texts, -int((store.tokens - wanted) // length)))

                def go_on(texts: int = texts, before: int = before) -> bool:
                    bar.update(texts)
                    return monotonic() < deadline or bar.n - before < 48 * texts

                rng = random.Random(f"{recipe.seed}/{self.rank}/{len(store.shapes)}")
                samplers = [
                    ScriptedSampler(scripts.script(random.Random(rng.random())), self.pipeline.ends)
                    for _ in range(texts)
                ]
                store.add(write(self.pipeline, samplers, length, rng.getrandbits(32), go_on))
                self.checkpoint.unlink(missing_ok=True)  # Training starts anew on more text.
                took = monotonic() - began
                self.seconds += took
                self._note()
                texts = min(recipe.batch_size, int(texts * (deadline - monotonic()) / took))
                if texts < 2:
                    break
        self._note()

    def finish(self) -> None:
        self.seconds = 0.0
        self._note()
        self.checkpoint.unlink(missing_ok=True)

    def _note(self) -> None:
        budget = {"minutes": self.recipe.minutes, "tokens": self.recipe.tokens}
        version = {"format_version": FORMAT_VERSION}
        write_json(self.note, version | budget | {"writing_seconds": self.seconds})
