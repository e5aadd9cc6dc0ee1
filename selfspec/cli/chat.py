"""Hold a conversation."""

import sys
from argparse import ArgumentParser, Namespace
from bisect import bisect_left
from contextlib import closing, suppress
from functools import partial
from typing import TYPE_CHECKING

from selfspec.cli import flags, output
from selfspec.errors import SelfspecError, counted
from selfspec.options import Options
from selfspec.text.messages import Message

if TYPE_CHECKING:
    from selfspec.pipeline import Pipeline
    from selfspec.text.prompts import PromptFormat

HELP = """\
/system TEXT  set the system message, and keep the conversation
/system       show it
/reset        start afresh
/help         show this
/exit         leave, as Ctrl-D does
Ctrl-C stops a reply. The arrow keys edit the line, and bring back earlier ones."""


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON line for each reply")
    parser.add_argument("--show-drafts", action="store_true", help="colour tokens by their origin")
    flags.add_model(parser)
    flags.add_prompting(parser, 1024, file=False)
    flags.add_drafting(parser)
    flags.add_sampling(parser)
    flags.add_structure(parser)


def run(args: Namespace) -> None:
    options = flags.options(args)
    checkpoint = flags.open_checkpoint(args, options)
    if not checkpoint.prompts.chat:
        raise SelfspecError(
            f"{args.model} has no chat template; give one with --chat-template FILE, or use "
            "`selfspec generate`"
        )
    pipeline = flags.start(args, checkpoint, options)
    reply = partial(_reply, pipeline, pipeline.drafts.choose(options).spec.words, args)
    output.note("/help lists the commands; /exit or Ctrl-D leaves.")
    messages, system = list[Message](), options.system
    while (line := _ask(args.json)) not in ("/exit", "/quit"):
        command, _, text = line.partition(" ")
        if line == "/reset":
            messages = []
        elif line == "/help":
            output.note(HELP)
        elif command == "/system":
            system = text.strip() or system
            output.note(f"System message: {system}" if system else "No system message is set.")
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                asked = _fitted(asked, pipeline.prompts, options.but(system=system))
                messages = [*asked, {"role": "assistant", "content": reply(asked, system)}]
            except SelfspecError as error:
                output.note(f"selfspec: {error}")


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


def _fitted(messages: list[Message], prompts: "PromptFormat", options: Options) -> list[Message]:
    """Drops the oldest turns, if they leave too little room for a reply to the last message.

    What stays must then be read again. So only half of what would fit stays, to make that rare.
    """

    def size(start: int) -> int:
        return len(prompts.tokenize(prompts.render(messages[start:], options)))

    most = prompts.max_positions - min(options.max_new_tokens, prompts.max_positions // 4)
    if len(messages) == 1 or size(0) <= most:
        return messages
    least = len(prompts.encode(messages[-1:], options))  # Refuses what can never fit.
    starts = range(0, len(messages) - 1, 2)
    turns = bisect_left(starts, True, key=lambda start: size(start) <= (least + most) // 2)
    output.note(f"The context is full, so the model forgets the oldest {counted(turns, 'turn')}.")
    return messages[2 * turns :]


def _reply(
    pipeline: "Pipeline", source: str, args: Namespace, messages: list[Message], system: str | None
) -> str:
    text, result = "", None
    with suppress(KeyboardInterrupt), closing(pipeline.stream(messages, system=system)) as stream:
        for chunk in stream:
            text, result = text + chunk.text, chunk.result
            if not args.json:
                output.show(chunk, args.show_drafts)
    if args.json:
        output.json_line(result.as_dict() if result else {"text": text, "finish_reason": "abort"})
    else:
        print(flush=True)
    if result and result.finish_reason == "length":
        tokens = len(result.token_ids)
        limit = "--max-new-tokens" if tokens == pipeline.defaults.max_new_tokens else "the context"
        output.note(
            f"The reply was cut at {counted(tokens, 'token')}, the most that {limit} allows."
        )
    if result:
        output.note(output.summary(result.stats, source))
    return text
