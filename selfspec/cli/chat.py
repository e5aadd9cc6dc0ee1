"""Hold a conversation. Ctrl-C stops a reply; /reset starts afresh; /exit or Ctrl-D leaves."""

import sys
from argparse import ArgumentParser, Namespace
from contextlib import closing, suppress
from functools import partial
from typing import TYPE_CHECKING

from selfspec.cli import flags, output
from selfspec.errors import SelfspecError
from selfspec.messages import Message

if TYPE_CHECKING:
    from selfspec.pipeline import Pipeline


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON line for each reply")
    parser.add_argument("--show-drafts", action="store_true", help="colour tokens by their origin")
    flags.add_model(parser)
    flags.add_prompting(parser, 1024, file=False)
    flags.add_drafting(parser)
    flags.add_sampling(parser)


def run(args: Namespace) -> None:
    options = flags.options(args)
    checkpoint = flags.open_checkpoint(args, options)
    if not checkpoint.prompts.chat:
        raise SelfspecError(f"{args.model} has no chat template; use `selfspec generate`")
    pipeline = flags.start(args, checkpoint, options)
    reply = partial(_reply, pipeline, pipeline.drafts.choose(options).source, args)
    output.note(__doc__.partition(". ")[2])
    messages: list[Message] = []
    while (line := _ask(args.json)) not in ("/exit", "/quit"):
        if line == "/reset":
            messages = []
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                messages = [*asked, {"role": "assistant", "content": reply(asked)}]
            except SelfspecError as error:
                output.note(f"selfspec: {error} (/reset clears the conversation)")


def _ask(json: bool) -> str:
    try:
        if sys.stdin.isatty() and sys.stdout.isatty() and not json:
            with suppress(ImportError):
                import readline  # noqa: F401  Gives `input` line editing and history.
            return input("> ").strip()
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        return input().strip()
    except EOFError:
        return "/exit"


def _reply(pipeline: "Pipeline", source: str, args: Namespace, messages: list[Message]) -> str:
    text, result = "", None
    with suppress(KeyboardInterrupt), closing(pipeline.stream(messages)) as stream:
        for chunk in stream:
            text, result = text + chunk.text, chunk.result
            if not args.json:
                output.show(chunk, args.show_drafts)
    if args.json:
        output.json_line(result.as_dict() if result else {"text": text, "finish_reason": "abort"})
    else:
        print(flush=True)
    if result:
        output.note(output.summary(result.stats, source))
    return text
