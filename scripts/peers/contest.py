"""Finds each mode's best settings, then runs all the modes on one prompt after another."""

import hashlib
import json
from argparse import Namespace
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from engines import Terms
from modes import Mode, Settings, all_modes
from report import rate
from tqdm import tqdm
from transformers import GenerationConfig
from worker import Worker

from selfspec.errors import SelfspecError
from selfspec.files import check_writable, read_versioned, write_json
from selfspec.loading.checkpoint import Checkpoint
from selfspec.prompt_file import read_prompts
from selfspec.prompts import PromptFormat

FORMAT_VERSION = 1
AUDITION_PROMPTS, AUDITION_TOKENS = 4, 32
PACKAGES = {"llama.cpp": "llama-cpp-python"}


class Contest:
    def __init__(self, args: Namespace, folder: Path) -> None:
        """`folder` is for llama.cpp's copies of the weights."""
        self.args = args
        check_writable(args.out.parent)
        texts = [entry.prompt for entry in read_prompts(args.prompts)]
        checkpoint = Checkpoint(args.model)
        self.prompts = _encode(checkpoint.prompts, texts, args.context)[: args.limit]
        context = max(map(len, self.prompts)) + args.max_new_tokens
        if context > checkpoint.prompts.context:
            raise SelfspecError(f"a prompt and its reply take {context} tokens, too many to fit")
        modes = all_modes(checkpoint.layers, args.assistant)
        self.modes = [mode for mode in modes if mode.engine in args.engines]
        self.record = self._open_record()
        self.checkpoint = checkpoint
        ends = GenerationConfig.from_pretrained(checkpoint.name).eos_token_id
        ends = frozenset([ends] if isinstance(ends, int) else ends or ())
        self.terms = Terms(args.model, args.threads, context, ends, folder)
        self.workers: dict[str, Worker] = {}

    def run(self) -> dict[str, Any]:
        """The record's `modes`: for each, its settings, audition and replies by prompt."""
        results: dict[str, Any] = self.record["modes"]
        for mode in tqdm(self.modes, "Choosing settings"):
            if mode.name not in results:
                results[mode.name] = {"engine": mode.engine, **self._audition(mode), "replies": {}}
                write_json(self.args.out, self.record)
                self._dismiss()
        for turn in tqdm(range(self.record["prompts_done"], len(self.prompts)), "Timing"):
            first = turn % len(self.modes)  # Rotates, so that drift in speed favours nobody.
            for mode in self.modes[first:] + self.modes[:first]:
                if not (mode.slow and turn % self.args.slow_every):
                    result, most = results[mode.name], self.args.max_new_tokens
                    worker = self._worker(mode, result["load"])
                    reply = worker.reply(self.prompts[turn], most, result["call"], cold=True)
                    result["replies"][str(turn)] = asdict(reply)
            self.record["prompts_done"] = turn + 1
            write_json(self.args.out, self.record)
        self._dismiss()
        return results

    def _audition(self, mode: Mode) -> dict[str, Any]:
        """Picks the way to load and then the way to call, by speed on the run's first prompts."""
        tried: list[dict[str, Any]] = []

        def best(pairs: list[tuple[Settings, Settings]]) -> dict[str, Any]:
            replies: list[list[dict[str, Any]]] = [[] for _ in pairs]
            for prompt in self.prompts[: 1 if mode.slow or self.args.context else AUDITION_PROMPTS]:
                for (load, call), runs in zip(pairs, replies, strict=True):
                    reply = self._worker(mode, load).reply(prompt, most, call, cold=False)
                    runs.append(asdict(reply))
            for (load, call), runs in zip(pairs, replies, strict=True):
                tried.append({"load": load, "call": call, "tokens_per_second": rate(runs)})
            return max(tried, key=lambda trial: trial["tokens_per_second"])

        most = min(AUDITION_TOKENS, self.args.max_new_tokens)
        chosen = {"load": mode.loads[0], "call": mode.calls[0]}
        if len(mode.loads) > 1:
            chosen = best([(load, chosen["call"]) for load in mode.loads])
        if len(mode.calls) > 1:
            chosen = best([(chosen["load"], call) for call in mode.calls[1:]])
        return {"load": chosen["load"], "call": chosen["call"], "audition": tried}

    def _worker(self, mode: Mode, load: Settings) -> Worker:
        key = json.dumps([mode.engine, load])
        if key not in self.workers:
            if "weights" in load and not (path := self.terms.gguf(load["weights"])).exists():
                from to_gguf import write_gguf  # Only llama.cpp needs the gguf package.

                write_gguf(self.checkpoint, load["weights"], path)
            self.workers[key] = Worker(mode.engine, self.terms, load)
        return self.workers[key]

    def _dismiss(self) -> None:
        while self.workers:
            self.workers.popitem()[1].close()

    def _open_record(self) -> dict[str, Any]:
        args = self.args
        names = "model", "assistant", "threads", "max_new_tokens", "slow_every"
        terms = {name: getattr(args, name) for name in names} | {
            "prompts": hashlib.sha256(json.dumps(self.prompts).encode()).hexdigest(),
            "versions": {name: version(PACKAGES.get(name, name)) for name in args.engines},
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
            raise SelfspecError(f"{args.out} holds another run; choose another --out")
        return record


def _encode(form: PromptFormat, prompts: list[Any], context: int | None) -> list[list[int]]:
    """With `context`, the prompts after each one in the file go before it, in the same turn."""
    encoded = [form.encode(prompt) for prompt in prompts]
    if not context:
        return encoded
    texts = [form.render(prompt, raw=True) for prompt in prompts]
    for index, text in enumerate(texts):
        missing = context - len(encoded[index])
        filler = form.tokenize("\n\n".join(texts[index + 1 :] + texts[:index]))
        if len(filler) < missing:
            raise SelfspecError(f"all the prompts together are shorter than {context} tokens")
        if missing > 0:
            encoded[index] = form.encode(f"{form.tokenizer.decode(filler[:missing])}\n\n{text}")
    return encoded
