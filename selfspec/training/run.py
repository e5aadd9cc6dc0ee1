"""A run's folder in the cache, and the writing of its texts within the time budget.

Its run.json notes the budget, the time spent, and whether the texts are `self_written`, which means
without --data. A run with no such mark counts as private. Beside it are the texts and features (see
`store`), and the trainer's state until it finishes.
"""

import hashlib
import json
import logging
import random
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic
from typing import Any

from safetensors import SafetensorError, safe_open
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
from selfspec.training.writer import UNDRAFTED, ScriptedSampler, write

FORMAT_VERSION = 1
WRITING = 0.65  # Its share of the budget. The rest is enough for three or four epochs.
log = logging.getLogger(__name__)


class Run:
    """One process's part. Its texts outlive the run, and later runs add to them."""

    def __init__(
        self, pipeline: Pipeline, recipe: Recipe, data: Sequence[Prompt], accelerator: Any,
        start: HeadFile | None,
    ) -> None:  # fmt: skip
        self.pipeline, self.recipe = pipeline, recipe
        self.rank, self.processes = accelerator.process_index, accelerator.num_processes
        self.silent = not accelerator.is_main_process
        given = [recipe.chat_template] if recipe.chat_template else []
        source = json.dumps([recipe.seed, recipe.length, list(data), recipe.raw, *given]).encode()
        name = f"{pipeline.target.fingerprint[:16]}-{hashlib.sha256(source).hexdigest()[:8]}"
        folder = cache_folder() / "runs" / name / f"process-{self.rank}"
        check_writable(folder)
        make_private(folder.parent)
        self.note = folder / "run.json"
        noted = read_versioned(self.note, FORMAT_VERSION) if self.note.exists() else {}
        self.seconds: float = noted.get("writing_seconds", 0.0)
        self.self_written: bool = noted.get("self_written", False) if noted else not data
        origin = ""
        if start:  # Only a run from the same head may resume this one.
            origin = "-" + hashlib.sha256(start.tensors["fuse"].tobytes()).hexdigest()[:8]
        seeing = folder / f"trainer-exit{recipe.exit_layer}{origin}.safetensors"
        blind = folder / f"trainer-exit{recipe.exit_layer}-blind{origin}.safetensors"
        # The first layer adds next to nothing, and beside a quantised target it is dear to run.
        spared = pipeline.model.bits < 16 and recipe.exit_layer == 1 and not seeing.exists()
        self.blind = start.blind if start else spared or not recipe.exit_state
        self.checkpoint = blind if self.blind else seeing
        self.store = Store(folder, 0 if self.blind else recipe.exit_layer)
        minutes, tokens = noted.get("minutes", 0), noted.get("tokens", 0)
        larger = recipe.minutes > minutes or recipe.tokens > tokens
        self.wants_text = larger or not self.checkpoint.exists()
        if self.store.tokens:
            stage = "Resuming with" if self.wants_text else "Resuming training on"
            log.info("%s the %d tokens in %s", stage, self.store.tokens, folder)

    def write_texts(self, scripts: ScriptMaker) -> None:
        recipe, store, prompts = self.recipe, self.store, self.pipeline.prompts
        length, wanted = min(recipe.length, prompts.max_positions), recipe.tokens / self.processes
        deadline = monotonic() + WRITING * 60 * recipe.minutes - self.seconds
        each = self.pipeline.drafts.choose(UNDRAFTED).runner.most_bytes(length)
        most = min(recipe.batch_size, max(2, self.pipeline.engine.scheduler.memory_limit // each))
        texts = min(max(24, int(4 * recipe.minutes)), most)  # The first batch shows the speed.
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
                texts = min(most, int(texts * (deadline - monotonic()) / took))
                if texts < 2:
                    break
        self._note()

    def saved_mlp_width(self) -> int:
        """That of the head whose training is to be resumed, or 0."""
        with suppress(OSError, SafetensorError), safe_open(self.checkpoint, "np") as file:
            return int(file.get_slice("w.down").get_shape()[1])
        return 0

    def finish(self) -> None:
        self.seconds = 0.0
        self._note()
        self.checkpoint.unlink(missing_ok=True)

    def _note(self) -> None:
        budget = {"minutes": self.recipe.minutes, "tokens": self.recipe.tokens}
        progress = {"writing_seconds": self.seconds, "self_written": self.self_written}
        version = {"format_version": FORMAT_VERSION}
        write_json(self.note, version | budget | progress)
