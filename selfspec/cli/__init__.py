"""The command line. Commands import what is slow only once their arguments have been checked."""

import argparse
import io
import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import selfspec
from selfspec.cli import bench, cache, chat, check, compare, finetune, generate, output, serve
from selfspec.errors import OUT_OF_MEMORY, SelfspecError, is_out_of_memory

COMMANDS = generate, chat, serve, finetune, compare, bench, check, cache


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {output.escaped(message)} (see --help)\n")


class _Version(argparse.Action):
    """argparse's own would have the version looked up at every start."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> NoReturn:
        print(f"selfspec {selfspec.__version__}")
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    try:
        with _printing():
            args = _parser().parse_args(argv)
            return int(args.run(args) or 0)
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except BrokenPipeError:
        return 0
    except Exception as error:
        short = is_out_of_memory(error)
        if not short and not isinstance(error, SelfspecError | OSError):
            raise
        output.note(f"selfspec: error: {OUT_OF_MEMORY if short else error}")
        return 2


def _parser() -> Parser:
    parser = Parser(prog="selfspec", description="Exact self-speculative decoding.")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in COMMANDS:
        name = command.__name__.rpartition(".")[2]
        sub = commands.add_parser(
            name, help=command.__doc__, description=command.__doc__, allow_abbrev=False
        )
        command.add_arguments(sub)
        sub.set_defaults(run=command.run)
    return parser


@contextmanager
def _printing() -> Iterator[None]:
    """Shows the library's notes, and at the end sees that all the output has been written."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    log, handler = logging.getLogger("selfspec"), output.Notes()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.getChild("progress").setLevel(logging.INFO if sys.stderr.isatty() else logging.WARNING)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(logging.NOTSET)
        log.getChild("progress").setLevel(logging.NOTSET)
        with output.flushed():
            pass  # Whatever is still in the buffer.
