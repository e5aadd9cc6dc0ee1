"""Compares drafted replies with plain decoding's, across models, drafts, precisions and batches.

    python scripts/soak.py [--tokens N] [--seed N] [--model NAME ...] [--jobs N]

Token ids, text, finish reasons and log-probabilities must match bit for bit, or the exit status is
1. It runs on the CPU. Progress is saved in the cache folder, and the same command resumes it.

From 300,000 tokens on, a run of the default models also fails unless it covered every source,
tensor type and tile, with a tenth of its tokens from real weights. Tiles differ by instruction set,
and each set has its own progress. For those of AVX2 alone, run it with --tokens 300000 and

    NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=+avx,+avx2,+fma,+f16c
"""

import hashlib
import logging
import os
import shlex
import signal
import sys
import time
from argparse import Namespace
from collections import Counter, deque
from collections.abc import Generator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from importlib.metadata import version
from itertools import count, islice, pairwise, zip_longest
from multiprocessing import get_context
from pathlib import Path

import torch
from soak_cases import Case
from soak_models import FAMILIES, MODELS, is_tiny
from soak_progress import Outcome, Progress

import selfspec
from selfspec.cli import Parser, output
from selfspec.engine.results import Result
from selfspec.errors import SelfspecError
from selfspec.host.files import cache_folder, model_location, shipped_folder
from selfspec.kernels.cpu.machine import CPU, FEATURES
from selfspec.loading.code_version import code_version
from selfspec.loading.gguf.tensors import TYPES
from selfspec.loading.preparing import own_stamp
from selfspec.options import check_number

AHEAD = 32  # Cases queued for each process, so that a slow one does not hold up the others.
LONG = 300_000  # Tokens. With this many, the default models must cover everything.
HELPERS = "tiny.py", "converter.py", "random_blocks.py"  # Those of the tests that make its models.


def difference(plain: Result, drafted: Result) -> str | None:
    """The first one, in words."""

    def facts(result: Result) -> list[str]:
        bits = map(float.hex, result.logprobs or ())
        tokens = [f"id {x} with logprob {y}" for x, y in zip_longest(result.token_ids, bits)]
        return [*tokens, f"finish reason {result.finish_reason} with text {result.text!r}"]

    for at, (expected, got) in enumerate(zip(facts(plain), facts(drafted), strict=False)):
        if expected != got:
            return f"new token {at} is {got}, but plain decoding gives {expected}"
    return None


def run_case(args: Namespace, number: int) -> Outcome:
    rows, failures, rerun = [], [], f"Rerun with: {command(args, number)}"
    tokens = 0
    try:
        case = Case(args.model, args.seed, number)
        for labels, text, draft, drafted, sources in case.trials():
            if found := difference(text.plain, drafted):
                about = (
                    f"{labels}, {case.setting}\n  {draft | text.options}\n  prompt {text.prompt}"
                )
                failures.append(f"Case {number} differs: {found}\n  {about}\n{rerun}")
            # A grammar guesses whatever the draft, so it must not stand in for one that never does.
            grammar_guessed, grammar_accepted = sources.get("grammar", (0, 0))
            counts = Counter(
                tokens=len(drafted.token_ids),
                drafted=drafted.stats.num_draft_tokens - grammar_guessed,
                accepted=drafted.stats.num_accepted_draft_tokens - grammar_accepted,
                differences=int(bool(found)),
                varied=len(set(pairwise([None, *drafted.token_ids]))),
            )
            tokens += counts["tokens"]
            rows += [(title, label, counts) for title, label in labels.items()]
            for source, (guessed, accepted) in sources.items():
                own = Counter({**counts, "drafted": guessed, "accepted": accepted})
                rows.append(("source", source, own))
    except Exception as error:
        error.add_note(rerun)
        raise
    name = f"Case {number}: {case.name} ({case.precision})"
    return Outcome(name, tokens, rows, case.tiles.seen(), failures)


def outcomes(args: Namespace, first: int) -> Generator[Outcome]:
    """In order, and without end. A small model's time goes to Python, so each job is a process."""
    if args.jobs == 1:
        yield from (run_case(args, number) for number in count(first))
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # The jobs share the cores.
    pool = ProcessPoolExecutor(args.jobs, get_context("spawn"), initializer=start_job)
    try:
        futures = (pool.submit(run_case, args, number) for number in count(first))
        queue = deque(islice(futures, AHEAD * args.jobs))
        for future in futures:
            queue.append(future)
            yield queue.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def start_job() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends the job, and not just its case.
    torch.set_num_threads(1)  # It only builds and checks models, and the jobs share the cores.
    silence_warnings()


def silence_warnings() -> None:
    logging.getLogger("selfspec").setLevel(logging.ERROR)  # Each quantised model would warn.


def soak(args: Namespace) -> Progress:
    run = args.seed, args.model, CPU, sorted(FEATURES)
    name = hashlib.sha256(repr(run).encode()).hexdigest()[:16]
    path, made_by = cache_folder() / "soak" / f"{name}.json", fingerprint(args.model)
    progress = Progress(made_by) if args.restart else Progress.resume(path, made_by)
    began = time.perf_counter() - progress.seconds
    with closing(outcomes(args, progress.cases)) as coming:
        while progress.tokens < args.tokens:
            progress.add(outcome := next(coming))
            progress.seconds = time.perf_counter() - began
            progress.save(path)
            so_far = f"{progress.tokens:,} tokens in {progress.seconds:.0f} s"
            output.note(f"{outcome.name}{' DIFFERS' * bool(outcome.failures)}; {so_far}")
    return progress


def fingerprint(models: Sequence[str]) -> str:
    """Covers the library, what it ships and rests on, the soak, and the user's own model files."""
    files = [
        *sorted(Path(selfspec.__file__).parent.rglob("*.py")),
        *sorted(shipped_folder().rglob("*.safetensors")),
        *sorted(Path(__file__).parent.glob("soak*.py")),
        *(Path(__file__).parents[1] / "tests" / name for name in HELPERS),
    ]
    stamps = [own_stamp(x) for x in map(model_location, models) if Path(x).exists()]
    versions = code_version(), version("numpy"), version("torch"), sys.version, sorted(FEATURES)
    digest = hashlib.sha256(repr((stamps, versions)).encode())
    for path in files:
        digest.update(path.read_bytes())
    return digest.hexdigest()[:32]


def command(args: Namespace, case: int) -> str:
    models = [] if args.model == MODELS else ["--model", *args.model]
    words = ["python", __file__, "--seed", str(args.seed), "--case", str(case), *models]
    chosen = [f"{key}={x}" for key, x in os.environ.items() if key.startswith("NUMBA_CPU_")]
    return shlex.join([*chosen, *words])


def parse(argv: Sequence[str] | None) -> Namespace:
    parser = Parser(prog="soak.py", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--tokens", type=int, default=1_000_000, metavar="N", help="to compare (default 1000000)")
    add("--seed", type=int, default=0, metavar="N", help="from which every case is drawn")
    add("--model", nargs="+", default=MODELS, metavar="NAME", help="Hub names, folders, GGUF "
        "files, tiny:FAMILY, or tiny:TYPE:dense and tiny:TYPE:experts for a GGUF type "
        "(default: every tiny one, the matched models and SmolLM2)")  # fmt: skip
    add("--jobs", type=int, metavar="N", help="processes (default 2, or 1 with --model)")
    add("--case", type=int, metavar="N", help="run this case alone, and save nothing")
    add("--restart", action="store_true", help="ignore saved progress")
    args = parser.parse_args(argv)
    for flag, least in ("tokens", 1), ("seed", 0), ("case", 0), ("jobs", 1):
        check_number(flag, getattr(args, flag), least, whole=True)
    args.jobs = args.jobs or (2 if args.model == MODELS else 1)  # Each holds a model twice.
    if unknown := set(filter(is_tiny, args.model)) - set(MODELS):
        choices = (
            f"{', '.join(FAMILIES)}, or tiny:TYPE:dense or tiny:TYPE:experts with one of "
            + ", ".join(TYPES)
        )
        raise SelfspecError(f"there is no model {min(unknown)}; choose from {choices}")
    return args


def main(argv: Sequence[str] | None = None) -> int:
    try:
        args = parse(argv)
        if args.case is None:
            progress = soak(args)
        else:
            progress = Progress(made_by="")
            progress.add(run_case(args, args.case))
    except KeyboardInterrupt:
        return 130
    except (SelfspecError, OSError) as error:
        output.note("\n".join([f"soak.py: error: {error}", *getattr(error, "__notes__", ())]))
        return 2
    long = args.model == MODELS and progress.tokens >= LONG
    progress.report(long)
    return int(bool(progress.faults(long)))


if __name__ == "__main__":
    silence_warnings()
    sys.exit(main())
