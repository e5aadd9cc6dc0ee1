"""Eight clients at once, each of which sends its next prompt when its last reply has ended."""

import os
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np
from prompts import selection
from ratios import ratio
from servers import SELFSPEC, Stream, started

from selfspec.analysis.turns import race
from selfspec.cli import output
from selfspec.loading.opening import open_checkpoint

CLIENTS = 8
LLAMA_MODES = {
    "": ("-fa", "off", "--no-kv-unified"),
    ", flash": ("-fa", "on", "--no-kv-unified"),
    ", flash, one cache": ("-fa", "on", "--kv-unified"),
    ", flash, lookup": ("-fa", "on", "--no-kv-unified", "--spec-type", "ngram-simple"),
}


def main(args: Namespace) -> None:
    form = open_checkpoint(args.model).prompts
    prompts = selection(form, args.prompts, args.limit, args.longest)
    threads, context = len(os.sched_getaffinity(0)), max(map(len, prompts)) + args.max_new_tokens
    slots = "-np", CLIENTS, "-c", CLIENTS * (context + 1)
    theirs = args.llama_server, "-m", args.model, "-t", threads, *slots
    commands: dict[str, Any] = {
        "selfspec": (*SELFSPEC, "--model", args.model, "--threads", threads)
    }
    commands |= {f"llama.cpp{name}": theirs + flags for name, flags in LLAMA_MODES.items()}

    def run(command: Any, _: int) -> tuple[list[Stream], float]:
        """A new server for each turn, which so remembers none of the prompts."""
        with started(command) as server, ThreadPoolExecutor(CLIENTS) as pool:
            server.stream(form.tokenize("Once upon a time"), 16)
            began = perf_counter()
            streams = list(pool.map(partial(server.stream, most=args.max_new_tokens), prompts))
            return streams, perf_counter() - began

    runs = race({name: partial(run, x) for name, x in commands.items()}, range(args.turns), True)
    rates = {name: [sum(x.tokens for x in all) / took for all, took in runs[name]] for name in runs}
    rows = [("server", "tokens/s", "selfspec against it", "first token, median s", "p99 gap, ms")]
    for name, turns in runs.items():
        gaps = [np.diff(x.times) for streams, _ in turns for x in streams if len(x.times) > 1]
        first, later = median(x[0] for x in gaps), np.concatenate([x[1:] for x in gaps])
        speeds = f"{median(rates[name]):.1f}", ratio(rates["selfspec"], rates[name])
        rows.append((name, *speeds, f"{first:.2f}", f"{1000 * np.percentile(later, 99):.0f}"))
    output.table(rows)
    new = sum(x.tokens for x in runs["selfspec"][0][0])
    print(f"\n{len(prompts)} prompts of {sum(map(len, prompts))} tokens, and {new} new ones.")
