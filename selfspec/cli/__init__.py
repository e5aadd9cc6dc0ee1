"""The command line. Commands import what is slow only once their arguments have been checked."""

import argparse
import io
import logging
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from selfspec.cli import bench, cache, chat, check, compare, finetune, generate, output, serve
from selfspec.errors import SelfspecError

COMMANDS = generate, chat, serve, finetune, compare, bench, check, cache


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {output.escaped(message)} (see --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="selfspec", description="Exact self-speculative decoding.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in COMMANDS:
        name = command.__name__.rpartition(".")[2]
        sub = commands.add_parser(
            name, help=command.__doc__, description=command.__doc__, allow_abbrev=False
        )
        command.add_arguments(sub)
        sub.set_defaults(run=command.run)
    args = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    log, handler = logging.getLogger("selfspec"), output.Notes()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.getChild("progress").setLevel(logging.INFO if sys.stderr.isatty() else logging.WARNING)
    try:
        return int(args.run(args) or 0)
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes on exit.
        return 0
    except (SelfspecError, OSError) as error:
        output.note(f"selfspec: error: {error}")
        return 2
    finally:
        log.removeHandler(handler)
        log.setLevel(logging.NOTSET)
        log.getChild("progress").setLevel(logging.NOTSET)
