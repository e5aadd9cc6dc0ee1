"""Many prompts, greedy, from the first prompt's reading to the last reply's end."""

import os
import tempfile
from argparse import Namespace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

from contest import end_tokens
from engines import LlamaCppBatch, Selfspec, Terms
from ratios import ratio
from to_gguf import suits_llama_cpp, write_gguf
from worker import Worker

from selfspec.analysis.turns import race
from selfspec.cli import output
from selfspec.loading.checkpoint import Checkpoint
from selfspec.prompt_file import read_prompts

COUNT = 16
ALONE = "selfspec auto, one at a time"
AUTO, PLAIN = "selfspec auto, together", "selfspec none, together"


def main(args: Namespace) -> None:
    checkpoint, most = Checkpoint(args.model), args.max_new_tokens
    encoded = (checkpoint.prompts.encode(entry.prompt) for entry in read_prompts(args.prompts))
    prompts = sorted(encoded, key=len)[:COUNT]
    with tempfile.TemporaryDirectory() as folder:
        threads, context = len(os.sched_getaffinity(0)), len(prompts[-1]) + most
        terms = Terms(args.model, threads, context, end_tokens(checkpoint), Path(folder))
        ours = Worker(Selfspec, terms, {})
        modes: dict[str, tuple[Worker, dict[str, Any]]] = {
            ALONE: (ours, {"batch_size": 1}),
            AUTO: (ours, {"batch_size": COUNT}),
            PLAIN: (ours, {"batch_size": COUNT, "draft": "none"}),
        }
        if find_spec("llama_cpp") and suits_llama_cpp(checkpoint):
            write_gguf(checkpoint, "f16", terms.gguf("f16"))
            for flash, unified in (False, False), (False, True), (True, False), (True, True):
                load = {"weights": "f16", "flash": flash, "unified": unified, "texts": len(prompts)}
                name = "llama.cpp f16, together" + ", flash" * flash + ", one cache" * unified
                modes[name] = Worker(LlamaCppBatch, terms, load), {}

        def run(worker: Worker, settings: dict[str, Any], _: int) -> tuple[list[list[int]], float]:
            return worker.replies(prompts, most, settings)

        contenders = {name: partial(run, *mode) for name, mode in modes.items()}
        runs = race(contenders, range(args.turns), progress=True)
        for worker in {worker for worker, _ in modes.values()}:
            worker.close()

    rates = {name: [sum(map(len, x)) / seconds for x, seconds in runs[name]] for name in runs}
    rows = [("mode", "tokens/s", "against one at a time", "same ids")]
    for name, outcomes in runs.items():
        same = sum(a == b for a, b in zip(outcomes[0][0], runs[ALONE][0][0], strict=True))
        speeds = f"{median(rates[name]):.1f}", ratio(rates[name], rates[ALONE])
        rows.append((name, *speeds, f"{same}/{len(prompts)}"))
    output.table(rows)
    print(f"\nTogether, auto is {ratio(rates[AUTO], rates[PLAIN])} plain.")
    print(f"{sum(map(len, prompts))} prompt tokens, {sum(map(len, runs[ALONE][0][0]))} new ones.")
