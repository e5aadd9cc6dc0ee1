"""This checkout beside another, each in a process of its own. A turn is one prompt, greedy."""

import json
import subprocess
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from prompts import varied
from ratios import ratio

from selfspec.analysis.turns import race
from selfspec.cli import output
from selfspec.errors import SelfspecError
from selfspec.prompt_file import read_prompts

DRAFTS = "none", "auto"
# Only what 0.1.0 has too. Each turn starts afresh, so that no prompt or reply is known already.
SERVER = """
import json, sys, time, selfspec
from selfspec.kernels.cpu import backend
decoders, interpret, calls = {}, backend.interpret, []
def timed(*arguments):
    began = time.perf_counter()
    interpret(*arguments)
    calls.append(time.perf_counter() - began)
for prompt, draft, most in map(json.loads, sys.stdin):
    if draft not in decoders:
        decoders[draft] = selfspec.load(sys.argv[1], device="cpu", draft=draft, temperature=0)
        decoders[draft].generate([0], max_new_tokens=8)
    decoders[draft]._pipeline.engine.forget()
    backend.interpret = timed
    first = next(chunks := decoders[draft].stream(prompt, max_new_tokens=most))
    calls.clear()
    result = [first, *chunks][-1].result.as_dict()
    result["stats"]["python_seconds"] = result["stats"]["decode_seconds"] - sum(calls)
    print(json.dumps(result), flush=True)
"""


def main(args: Namespace) -> None:
    if not (args.other / "selfspec").is_dir():
        raise SelfspecError(f"{args.other} is not a checkout of selfspec")
    entries = read_prompts(args.prompts)
    prompts = [entries[index].prompt for index in varied(entries)][: args.turns]

    def ask(server: Any, draft: str, prompt: Any) -> Any:
        request = json.dumps([prompt, draft, args.max_new_tokens])
        print(request, file=server.stdin, flush=True)
        return json.loads(server.stdout.readline())

    with ExitStack() as stack:
        command, pipe = [sys.executable, "-c", SERVER, args.model], subprocess.PIPE
        servers = {
            name: stack.enter_context(
                subprocess.Popen(command, stdin=pipe, stdout=pipe, cwd=folder, text=True)
            )
            for name, folder in (("this", Path(__file__).parents[2]), ("other", args.other))
        }
        asks = {f"{x} {y}": partial(ask, servers[x], y) for y, x in product(DRAFTS, servers)}
        runs = race(asks, prompts, progress=True)

    rows = [("draft", "decoding speed", "prefill speed", "ms in Python a round", "same ids")]
    for draft in DRAFTS:
        ours, theirs = runs[f"this {draft}"], runs[f"other {draft}"]
        pairs = list(zip(ours, theirs, strict=True))
        timed = [(a["stats"], b["stats"]) for a, b in pairs if a["stats"]["num_decoded_tokens"]]
        decoding, prefill = (
            ratio([b[name] for _, b in timed], [a[name] for a, _ in timed])
            for name in ("decode_seconds", "prefill_seconds")
        )
        same = sum(a["token_ids"] == b["token_ids"] for a, b in pairs)
        python = " against ".join(f"{_in_python(x):.2f}" for x in zip(*timed, strict=True))
        rows.append((draft, decoding, prefill, python, f"{same}/{len(pairs)}"))
    output.table(rows)


def _in_python(stats: Sequence[dict[str, float]]) -> float:
    """Milliseconds outside the compiled calls, for each round."""
    return 1000 * sum(x["python_seconds"] for x in stats) / sum(x["num_spec_steps"] for x in stats)
