"""Finds each mode's best settings, then runs all the modes on one prompt after another."""

import hashlib
import json
import shutil
from argparse import Namespace
from collections.abc import Iterable
from dataclasses import asdict
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any

from engines import ENGINES, Terms
from modes import Mode, Settings, all_modes, file_modes
from prompts import encode, varied
from report import rate
from to_gguf import suits_llama_cpp, write_gguf
from tqdm import tqdm
from transformers import GenerationConfig
from worker import Worker

import selfspec
from selfspec.analysis.turns import rotated
from selfspec.errors import SelfspecError
from selfspec.host.files import (
    cache_folder,
    check_writable,
    read_versioned,
    shipped_folder,
    write_json,
)
from selfspec.loading import generation_config, prepared
from selfspec.loading.checkpoint import Checkpoint
from selfspec.loading.formats import read_checkpoint
from selfspec.loading.gguf.checkpoint import GgufCheckpoint
from selfspec.loading.gguf.location import is_gguf, locate
from selfspec.prompt_file import read_prompts

FORMAT_VERSION = 1
PACKAGES = {"llama.cpp": "llama-cpp-python"}


class Contest:
    def __init__(self, args: Namespace) -> None:
        self.args, self.workers = args, dict[str, Worker]()
        check_writable(args.out.parent)
        entries = read_prompts(args.prompts)
        self.checkpoint = checkpoint = read_checkpoint(args.model)
        self.modes = [mode for mode in _modes(checkpoint, args) if mode.engine in args.engines]
        used = entries[: args.limit]
        self.prompts = [
            encode(checkpoint.prompts, entries, i, args.context) for i in range(len(used))
        ]
        self.samples = [self.prompts[i] for i in varied(used)][
            : 1 if args.context else args.audition
        ]
        context = max(map(len, self.prompts)) + args.max_new_tokens
        if context > checkpoint.prompts.max_positions:
            raise SelfspecError(f"a prompt and its reply take {context} tokens, too many to fit")
        self.record = self._open_record()
        folder = cache_folder() / "peers" / _digest([str(args.out.resolve()).encode()])
        shutil.rmtree(folder, ignore_errors=True)  # What a killed run left.
        self.terms = Terms(args.model, args.threads, context, end_tokens(checkpoint), folder)

    def run(self) -> dict[str, Any]:
        """The record's `modes`: for each, its settings, audition and replies by prompt."""
        results: dict[str, Any] = self.record["modes"]
        if "selfspec" in self.args.engines:  # A first load would be charged for torch.
            Worker(ENGINES["selfspec"], self.terms, {}).close()
        for mode in tqdm(self.modes, "Choosing settings"):
            if mode.name not in results:
                results[mode.name] = {"engine": mode.engine, **self._audition(mode), "replies": {}}
                write_json(self.args.out, self.record)
                self._dismiss()
        for turn in tqdm(range(self.record["prompts_done"], len(self.prompts)), "Timing"):
            for mode in rotated(self.modes, turn):
                if not (mode.slow and turn % self.args.slow_every):
                    result, most = results[mode.name], self.args.max_new_tokens
                    worker = self._worker(mode, result["load"])
                    reply = worker.reply(self.prompts[turn], most, result["call"], cold=True)
                    result["replies"][str(turn)] = asdict(reply)
            self.record["prompts_done"] = turn + 1
            write_json(self.args.out, self.record)
        self._dismiss()
        shutil.rmtree(self.terms.folder, ignore_errors=True)
        return results

    def _audition(self, mode: Mode) -> dict[str, Any]:
        """Picks the way to load, and then the way to call, by decoding speed."""
        load, call, tried = mode.loads[0], mode.calls[0], []
        if len(mode.loads) > 1:
            trials = self._try(mode, [(x, call) for x in mode.loads], prompts=4, tokens=24)
            load, tried = trials[0]["load"], trials
        if len(mode.calls) > 1:  # What a draft gains depends on the text, so this takes more.
            trials = self._try(mode, [(load, x) for x in mode.calls], prompts=None, tokens=64)
            call, tried = trials[0]["call"], tried + trials
        return {"load": load, "call": call, "audition": tried}

    def _try(
        self, mode: Mode, pairs: list[tuple[Settings, Settings]], prompts: int | None, tokens: int
    ) -> list[dict[str, Any]]:
        """The fastest first."""
        trials: list[dict[str, Any]] = [{"load": a, "call": b, "replies": []} for a, b in pairs]
        most = min(tokens, self.args.max_new_tokens)
        for prompt, trial in product(self.samples[: 1 if mode.slow else prompts], trials):
            reply = self._worker(mode, trial["load"]).reply(prompt, most, trial["call"], cold=False)
            trial["replies"].append(asdict(reply))
        return sorted(trials, key=lambda trial: -rate(trial["replies"]))

    def _worker(self, mode: Mode, load: Settings) -> Worker:
        key = json.dumps([mode.engine, load])
        if key not in self.workers:
            if "weights" in load and not (path := self.terms.gguf(load["weights"])).exists():
                assert isinstance(self.checkpoint, Checkpoint)
                write_gguf(self.checkpoint, load["weights"], path)
            self.workers[key] = Worker(ENGINES[mode.engine], self.terms, load)
        return self.workers[key]

    def _dismiss(self) -> None:
        while self.workers:
            self.workers.popitem()[1].close()

    def _open_record(self) -> dict[str, Any]:
        args = self.args
        ours = [*Path(selfspec.__file__).parent.rglob("*.py"), *Path(__file__).parent.glob("*.py")]
        ours += [*shipped_folder().rglob("head.json"), *cache_folder().glob("heads/**/*.json")]
        names = "model", "assistant", "draft_models", "threads", "max_new_tokens", "slow_every"
        files = [x for x in (args.model, *args.draft_models) if is_gguf(x)]
        packages = [*args.engines, "torch", *(["bitsandbytes", "torchao"] if args.original else [])]
        terms = {name: getattr(args, name) for name in names} | {
            "prompts": _digest([json.dumps(self.prompts).encode()]),
            "audition": args.audition,
            "original": args.original and [args.original, args.bits],
            "files": prepared.stamp([locate(x) for x in files]),
            "code_and_heads": _digest(path.read_bytes() for path in sorted(ours)),
            "versions": {name: version(PACKAGES.get(name, name)) for name in packages},
        }
        if not args.out.exists():
            return {
                "format_version": FORMAT_VERSION,
                "terms": terms,
                "prompts_done": 0,
                "modes": {},
            }
        record = read_versioned(args.out, FORMAT_VERSION)
        if record.get("terms") != terms:
            raise SelfspecError(
                f"{args.out} holds another run, or one of other code or heads; choose another --out"
            )
        return record


def _modes(checkpoint: Checkpoint | GgufCheckpoint, args: Namespace) -> list[Mode]:
    for name in args.draft_models:
        if GgufCheckpoint(name).prompts.vocabulary != checkpoint.prompts.vocabulary:
            raise SelfspecError(f"the draft model {name} has another vocabulary")
    if isinstance(checkpoint, GgufCheckpoint):
        if (
            args.original
            and Checkpoint(args.original).config.vocab_size != checkpoint.config.vocab_size
        ):
            raise SelfspecError(f"{args.original} has another vocabulary than {args.model}")
        return file_modes(args.draft_models, args.original, args.bits)
    if args.original:
        raise SelfspecError("--original goes with a GGUF file as --model")
    if "llama.cpp" in args.engines and not suits_llama_cpp(checkpoint):
        raise SelfspecError("llama.cpp needs a Llama model with unscaled RoPE; set --engines")
    if "transformers" in args.engines and (
        Checkpoint(args.assistant).prompts.vocabulary != checkpoint.prompts.vocabulary
    ):
        raise SelfspecError(f"{args.assistant} has another vocabulary; set --assistant")
    return all_modes(checkpoint.layers, args.assistant, args.draft_models)


def end_tokens(checkpoint: Checkpoint | GgufCheckpoint) -> frozenset[int]:
    config = checkpoint.generation_config or GenerationConfig.from_model_config(checkpoint.config)
    return frozenset(generation_config.ends(config) | checkpoint.prompts.ends)


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]
