"""Time to the first token of a 512-token prompt, for both engines on the same GGUF file."""

import os
from argparse import Namespace
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
from engines import LlamaCpp, Selfspec, Terms
from modes import grid
from ratios import ratio
from worker import Worker

from selfspec.analysis.turns import race
from selfspec.cli import output

TOKENS = 512
SETTINGS = grid(flash=[False, True], chunk=[512, 128])


def main(args: Namespace) -> None:
    rows = [["file", "selfspec, tokens/s", "llama.cpp", "selfspec is", "llama.cpp ran with"]]
    for file in args.files:
        terms = Terms(file, len(os.sched_getaffinity(0)), TOKENS + 8, frozenset(), Path())
        workers = [Worker(LlamaCpp, terms, x) for x in SETTINGS] + [Worker(Selfspec, terms, {})]
        prompts = np.random.default_rng(0).integers(256, size=(args.turns, TOKENS)).tolist()
        contenders = {i: partial(_seconds, worker) for i, worker in enumerate(workers)}
        *theirs, ours = race(contenders, prompts, progress=True).values()
        for worker in workers:
            worker.close()
        best = min(theirs, key=median)
        speeds = (f"{TOKENS / median(x):.0f}" for x in (ours, best))
        rows.append([file, *speeds, ratio(best, ours), str(SETTINGS[theirs.index(best)])])
    output.table(rows)


def _seconds(worker: Worker, prompt: list[int]) -> float:
    return worker.reply(prompt, 1, {}, cold=True).prefill_seconds
