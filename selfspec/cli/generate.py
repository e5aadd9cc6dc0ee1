"""Generate text, faster, with the same output."""

import sys
from argparse import ArgumentParser, Namespace
from contextlib import closing

from selfspec.cli import flags, replies
from selfspec.errors import SelfspecError
from selfspec.host.files import user_path
from selfspec.options import Options
from selfspec.prompt_file import Entry, PromptFile, read_text
from selfspec.text.messages import as_messages


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt", nargs="?", metavar="PROMPT", help="- reads standard input")
    add("--json", action="store_true", help="print one JSON line for each prompt")
    add("--logprobs", action="store_true", help="add log-probabilities to --json or --out")
    add("--show-drafts", action="store_true", help="colour tokens by their origin")
    add("--template", metavar="TEXT", help="make each prompt from a record: 'Classify: {review}'")
    add("--out", type=user_path, metavar="FILE", help="write JSON Lines here, and resume")
    flags.add_batch_size(add)
    flags.add_model(parser)
    flags.add_prompting(parser, Options.max_new_tokens)
    flags.add_drafting(parser)
    flags.add_sampling(parser)
    flags.add_structure(parser)


def run(args: Namespace) -> int:
    options = flags.options(args)
    if args.logprobs and not (args.json or args.out):
        raise SelfspecError("--logprobs needs --json or --out")
    if args.prompts is None:
        if args.out or args.template is not None:
            raise SelfspecError(f"{'--out' if args.out else '--template'} needs --prompts")
        return replies.print_one(args, options, Entry(_prompt(args.prompt)))
    if args.prompt is not None:
        raise SelfspecError("give a prompt or --prompts, not both")
    with closing(PromptFile(args.prompts, args.template, options.continue_final_message)) as file:
        return (replies.save_all if args.out else replies.print_all)(args, options, file)


def _prompt(given: str | None) -> str:
    if given is None and sys.stdin.isatty():
        raise SelfspecError("give a prompt, or --prompts FILE, or - to read standard input")
    if given is None or given == "-":
        given = read_text(sys.stdin.buffer, "standard input").removesuffix("\n")
    as_messages(given)
    return given
