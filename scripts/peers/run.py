"""Times selfspec and its rivals in turns, saves as it goes, and prints the tables.

It needs Linux and the `serve` extra. After a kill, the same command resumes. Without PROMPTS, it
only shows what --out holds.
"""

import os
import shlex
import shutil
import signal
import sys
from argparse import Namespace
from functools import partial
from importlib import import_module
from pathlib import Path

import msgspec
from pages import filled
from plan import Run, read_plan
from race import Programs, Race
from results import read_results, write_results
from tables import table

from selfspec.cli import Parser, output
from selfspec.errors import SelfspecError
from selfspec.host.files import cache_folder, check_writable, replacing, user_path
from selfspec.loading.gguf.location import is_gguf

RUN_FLAGS = "model", "limit", "max_new_tokens", "draft_models"


def parse() -> Namespace:
    parser = Parser(prog="run.py", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("prompts", nargs="?", metavar="PROMPTS", help="a file, in the formats of `generate`")
    add("--out", type=user_path, required=True, metavar="FILE", help="JSON, saved as it goes")
    add("--peer", action="append", default=[], metavar="NAME=PROGRAM", help="a llama-server")
    add("--checkout", type=user_path, metavar="DIR", help="another version of selfspec to time")
    add("--plan", type=user_path, metavar="FILE", help="the runs to make, as in plan.toml")
    add("--only", nargs="+", metavar="RUN", help="make only these runs of the plan")
    add("--write", type=user_path, nargs="+", default=[], metavar="PAGE", help="fill its tables")
    add = parser.add_argument_group("one run, instead of a plan").add_argument
    add("--model", help="a checkpoint, or a GGUF file if there are peers")
    add("--limit", type=int, metavar="N", help="prompts (default: 12)")
    add("--max-new-tokens", type=int, metavar="N", help="default: 128")
    add("--draft-models", nargs="+", metavar="GGUF", help="for the peers to try")
    return parser.parse_args()


def main(args: Namespace) -> None:
    if args.prompts:
        measure(args)
    records = read_results(args.out)
    for name, record in records.items():
        if record.turns and name in (args.only or records):
            print(output.escaped(f"{name}: {record.run.title or record.run.model}"))
            output.table(table(record.run.measure, [record]))
            print()
    for page in args.write:
        text = filled(page.read_text("utf-8-sig"), records)
        with replacing(page) as scratch:
            scratch.write_text(text, "utf-8")


def measure(args: Namespace) -> None:
    if sys.platform != "linux":
        raise SelfspecError("peak memory is read from /proc, so this needs Linux")
    if args.checkout and not (args.checkout / "selfspec").is_dir():
        raise SelfspecError(f"{args.checkout} is not a checkout of selfspec")
    runs, programs, own_cache = _runs(args), _programs(args.peer), cache_folder()
    check_writable(args.out.parent)
    records = read_results(args.out, to_resume=True) if args.out.exists() else {}
    save = partial(write_results, args.out, records)
    for name, run in runs.items():
        os.environ["SELFSPEC_CACHE"] = str(run.cache or own_cache)
        race = Race(name, run, args.prompts, programs, args.checkout, records, save)
        import_module(run.measure).measure(race)


def _runs(args: Namespace) -> dict[str, Run]:
    given = {name: x for name in RUN_FLAGS if (x := getattr(args, name)) is not None}
    if args.plan:
        if given:
            raise SelfspecError(f"--{min(given).replace('_', '-')} does not go with --plan")
        runs = read_plan(args.plan)
    else:
        runs = {"replies": msgspec.convert(given, Run)}
        if args.peer and not is_gguf(runs["replies"].model):
            raise SelfspecError("a peer needs a GGUF file as --model")
    if unknown := set(args.only or ()) - set(runs):
        raise SelfspecError(f"there is no run {min(unknown)}; choose from {', '.join(runs)}")
    runs = {name: runs[name] for name in args.only or runs}
    for run in runs.values():
        for path in run.files:
            if not Path(path).exists():
                raise SelfspecError(f"{path} is missing")
    return runs


def _programs(peers: list[str]) -> Programs:
    """PROGRAM may have flags of its own."""
    programs = {}
    for name, _, command in (peer.partition("=") for peer in peers):
        words = [os.path.expanduser(word) for word in shlex.split(command)]
        if not words or not shutil.which(words[0]):
            raise SelfspecError(f"--peer takes NAME=PROGRAM, and {name} names no program")
        if name in programs:
            raise SelfspecError(f"two peers are called {name}")
        programs[name] = words
    return programs


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers end too.
    try:
        main(parse())
    except (SelfspecError, OSError, ValueError) as error:
        output.note(f"error: {error}")
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
