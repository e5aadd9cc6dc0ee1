"""Proves and times the Triton kernels on this machine's GPU, in ten minutes and with no network.

Each stage runs in a process of its own, so that neither a crash nor a hang costs the later ones.
Each finding is printed, and added to `findings.jsonl` in the folder given, as soon as it is known.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic
from typing import Any

FORMAT_VERSION = 1
# Each one's share of the time. What a stage does not use goes to the next.
STAGES = {
    "setup": 6, "kernels": 11, "exactness": 21, "speed": 27, "rows": 8, "threads": 20, "tiles": 7,
}  # fmt: skip
Finding = dict[str, Any]  # One that has "ok" is a check.


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("out", type=Path, metavar="FOLDER")
    add("--model", help="default: SmolLM2-1.7B if it is downloaded, or else random weights like it")
    add("--stages", nargs="+", choices=list(STAGES)[1:], default=list(STAGES)[1:])
    add("--minutes", type=float, default=9.5, help="default: %(default)s")
    add("--rehearse", action="store_true", help="on the CPU: a tiny model, in Triton's interpreter")
    add("--child", nargs=2, metavar=("STAGE", "SCRATCH"), help=argparse.SUPPRESS)
    return parser.parse_args()


def note(path: Path, stage: str, finding: Finding) -> None:
    line = json.dumps({"stage": stage} | finding)
    print(line, flush=True)
    with path.open("a", encoding="utf-8") as file:
        file.write(line + "\n")


def run_stage(args: argparse.Namespace, path: Path, stage: str, scratch: str) -> None:
    if args.rehearse:
        import interpreter

        interpreter.start()
    import first_run_stages
    from first_run_subject import Subject

    work: Callable[[Any], Iterator[Finding]] = getattr(first_run_stages, stage)
    for finding in work(Subject(args.model, Path(scratch), args.rehearse)):
        note(path, stage, finding)


def run_all(args: argparse.Namespace, path: Path) -> int:
    """A run adds to the findings of earlier ones. Its status is 1 unless every check passed."""
    note(path, "start", {"format_version": FORMAT_VERSION, "rehearsal": args.rehearse})
    earlier, deadline = len(path.read_text("utf-8").splitlines()), monotonic()
    shares = {name: x for name, x in STAGES.items() if name == "setup" or name in args.stages}
    search = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]  # It needs no install.
    env = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": os.pathsep.join(filter(None, search))}
    env.pop("OMP_NUM_THREADS", None)
    with TemporaryDirectory() as scratch:
        for stage, share in shares.items():
            began, command = monotonic(), [sys.executable, *sys.argv, "--child", stage, scratch]
            deadline += 60 * args.minutes * share / sum(shares.values())
            # The others depend on the setup, so it may take its time from theirs.
            limit = 60 * args.minutes if stage == "setup" else deadline - began
            try:
                status = subprocess.run(command, env=env, timeout=limit).returncode
                ending = f"failed with status {status}" if status else "finished"
            except subprocess.TimeoutExpired:
                ending = "ran out of time"
            seconds = round(monotonic() - began)
            note(path, stage, {"check": ending, "ok": ending == "finished", "seconds": seconds})
            if stage == "setup" and ending != "finished":
                break
    found = map(json.loads, path.read_text("utf-8").splitlines()[earlier:])
    failed = [f"{x['stage']}: {x['check']}" for x in found if not x.get("ok", True)]
    print("\n".join(["Failed:", *failed]) if failed else "Every check passed.")
    return int(bool(failed))


if __name__ == "__main__":
    arguments = parse()
    arguments.out.mkdir(parents=True, exist_ok=True)
    findings = arguments.out / "findings.jsonl"
    if arguments.child:
        run_stage(arguments, findings, *arguments.child)
    else:
        sys.exit(run_all(arguments, findings))
