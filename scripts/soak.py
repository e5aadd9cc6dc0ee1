"""Compares drafted replies with plain decoding's, across models, drafts, precisions and batches.

    python scripts/soak.py [--tokens N] [--seed N] [--model NAME ...] [--jobs N]

Token ids, text, finish reasons and log-probabilities must match bit for bit, or the exit status is
1. It runs on the CPU. Progress is saved in the cache folder, and the same command resumes it.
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
from contextlib import closing, suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from itertools import count, islice, pairwise, zip_longest
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import soak_cases
from soak_cases import MODELS, Case, is_tiny

import selfspec
from selfspec.cli import Parser, output
from selfspec.engine.results import Result
from selfspec.errors import SelfspecError, counted
from selfspec.host.files import (
    cache_folder,
    model_location,
    read_versioned,
    shipped_folder,
    write_json,
)
from selfspec.kernels.cpu.machine import FEATURES
from selfspec.loading.code_version import code_version
from selfspec.loading.preparing import own_stamp
from selfspec.options import DRAFTS, check_number

FORMAT_VERSION = 1
COLUMNS = "tokens", "drafted", "accepted", "differences"
AHEAD = 8  # Cases queued for each process, so that a slow one does not hold up the others.


class Outcome(NamedTuple):
    name: str
    replies: list[tuple[dict[str, str], Counter[str]]]  # The labels and the counts of each.
    failures: list[str]


@dataclass
class Progress:
    made_by: str  # A hash of the code and the models.
    cases: int = 0
    seconds: float = 0
    tokens: int = 0
    failures: list[str] = field(default_factory=list)  # Each case's first difference.
    tables: dict[str, dict[str, Counter[str]]] = field(default_factory=dict)

    @classmethod
    def resume(cls, path: Path, made_by: str) -> "Progress":
        """Starts afresh if the file is missing, damaged, or the work of other code."""
        with suppress(SelfspecError, KeyError, TypeError):
            saved = cls(**read_versioned(path, FORMAT_VERSION)["progress"])
            if saved.made_by == made_by:
                output.note(f"Resuming from {saved.tokens:,} tokens in {path}")
                return saved
        return cls(made_by)

    def save(self, path: Path) -> None:
        write_json(path, {"format_version": FORMAT_VERSION, "progress": vars(self)})

    def add(self, outcome: Outcome) -> None:
        self.cases += 1
        self.failures += outcome.failures[:1]
        for labels, counts in outcome.replies:
            self.tokens += counts["tokens"]
            for title, label in labels.items():
                rows = self.tables.setdefault(title, {})
                rows[label] = counts + Counter(rows.get(label, {}))

    def faults(self) -> list[str]:
        """Beside differences: in a long run, a draft that was never right or never wrong."""
        rows = self.tables.get("draft", {})
        faults = self.failures.copy()
        for draft in sorted(set(DRAFTS) - {"none"}) if self.covers_all else ():
            total = sum((Counter(x) for k, x in rows.items() if k.split()[0] == draft), Counter())
            if not 0 < total["accepted"] < total["drafted"]:
                faults.append(f"Draft {draft} was not tested: it needs right and wrong guesses.")
        return faults

    @property
    def covers_all(self) -> bool:
        """Whether every built-in model has had a turn, so that every draft should have run."""
        return self.tables.get("family", {}).keys() >= set(MODELS)

    def report(self) -> None:
        """A token is *varied* if its reply has not yet had it after the same token."""
        for title, rows in self.tables.items():
            lines = [[title, *COLUMNS, "varied"]]
            for label, row in sorted(rows.items()):
                numbers = (f"{row.get(column, 0):,}" for column in COLUMNS)
                lines.append([label, *numbers, f"{row['varied'] / row['tokens']:.0%}"])
            output.table(lines)
            print()
        verdict = f"differences in {len(self.failures)}" if self.failures else "no difference"
        print(f"{self.tokens:,} tokens in {counted(self.cases, 'case')}: {verdict}.")
        for fault in self.faults():
            print(fault)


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
    replies, failures, rerun = [], [], f"Rerun with: {command(args, number)}"
    try:
        case = Case(args.model, args.seed, number)
        for labels, text, draft, drafted in case.trials():
            if found := difference(text.plain, drafted):
                about = (
                    f"{labels}, {case.setting}\n  {draft | text.options}\n  prompt {text.prompt}"
                )
                failures.append(f"Case {number} differs: {found}\n  {about}\n{rerun}")
            counts = Counter(
                tokens=len(drafted.token_ids),
                drafted=drafted.stats.num_draft_tokens,
                accepted=drafted.stats.num_accepted_draft_tokens,
                differences=int(bool(found)),
                varied=len(set(pairwise([None, *drafted.token_ids]))),
            )
            replies.append((labels, counts))
    except Exception as error:
        error.add_note(rerun)
        raise
    return Outcome(f"Case {number}: {case.name} ({case.precision})", replies, failures)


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
    silence_warnings()


def silence_warnings() -> None:
    logging.getLogger("selfspec").setLevel(logging.ERROR)  # Each quantised model would warn.


def soak(args: Namespace) -> Progress:
    name = hashlib.sha256(repr((args.seed, args.model)).encode()).hexdigest()[:16]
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
        *map(Path, [__file__, soak_cases.__file__, soak_cases.tiny.__file__]),
    ]
    stamps = [own_stamp(x) for x in map(model_location, models) if Path(x).exists()]
    versions = code_version(), version("numpy"), version("torch"), sys.version, sorted(FEATURES)
    digest = hashlib.sha256(repr((stamps, versions)).encode())
    for path in files:
        digest.update(path.read_bytes())
    return digest.hexdigest()[:32]


def command(args: Namespace, case: int) -> str:
    models = [] if args.model == MODELS else ["--model", *args.model]
    return shlex.join(["python", __file__, "--seed", str(args.seed), "--case", str(case), *models])


def parse(argv: Sequence[str] | None) -> Namespace:
    parser = Parser(prog="soak.py", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--tokens", type=int, default=1_000_000, metavar="N", help="to compare (default 1000000)")
    add("--seed", type=int, default=0, metavar="N", help="from which every case is drawn")
    add("--model", nargs="+", default=MODELS, metavar="NAME", help="Hub names, folders, GGUF "
        "files or tiny:FAMILY (default: every family, the matched models and SmolLM2)")  # fmt: skip
    add("--jobs", type=int, metavar="N", help="processes (default 2, or 1 with --model)")
    add("--case", type=int, metavar="N", help="run this case alone, and save nothing")
    add("--restart", action="store_true", help="ignore saved progress")
    args = parser.parse_args(argv)
    for flag, least in ("tokens", 1), ("seed", 0), ("case", 0), ("jobs", 1):
        check_number(flag, getattr(args, flag), least, whole=True)
    args.jobs = args.jobs or (2 if args.model == MODELS else 1)  # Each holds a model twice.
    if unknown := set(filter(is_tiny, args.model)) - set(MODELS):
        choices = ", ".join(filter(is_tiny, MODELS))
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
    progress.report()
    return int(bool(progress.faults()))


if __name__ == "__main__":
    silence_warnings()
    sys.exit(main())
