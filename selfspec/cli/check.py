"""Check on your model that logits match transformers' and that drafts change nothing."""

from argparse import ArgumentParser, Namespace
from typing import Any

from selfspec.cli import flags, output
from selfspec.errors import counted
from selfspec.options import check_number
from selfspec.prompt_file import Entry, read_prompts


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="?", metavar="PROMPT", help="default: two built-in ones")
    parser.add_argument("--json", action="store_true", help="print one JSON line for each check")
    flags.add_model(parser)
    flags.add_prompting(parser, 24)
    flags.add_drafting(parser, several=True)


def run(args: Namespace) -> int:
    options = flags.options(args)
    check_number("max_new_tokens", options.max_new_tokens, 1)
    entries = [] if args.prompt is None else [Entry(args.prompt)]
    entries += read_prompts(args.prompts, None, args.continue_final_message) if args.prompts else []

    from selfspec.adapters import describe
    from selfspec.analysis.benchmark import built_in_prompts
    from selfspec.analysis.exactness import check
    from selfspec.loading.deferred import defer_rounded
    from selfspec.loading.formats import read_checkpoint

    entries = entries or built_in_prompts()[:2]
    checkpoint = flags.open_checkpoint(args, options, entries)
    pipeline = flags.start(args, checkpoint, options)
    names = args.drafts or pipeline.drafts.names(options.draft_bits)
    drafts = {name: flags.for_draft(options, name) for name in names}
    for name in drafts.keys() - {"auto"}:  # A fixed length puts even a poor drafter to work.
        drafts[name]["num_draft_tokens"] = options.num_draft_tokens or 3
    module, failures = read_checkpoint(args.model).module(), 0
    if roundings := pipeline.target.precision.roundings(describe(module)):
        defer_rounded(module, roundings)
    for number, entry in enumerate(entries, 1):
        ids = checkpoint.prompts.encode(entry.prompt, options.but(**entry.options))
        for finding in check(pipeline, module, ids, drafts):
            failures += not finding["ok"]
            if args.json:
                output.json_line({"prompt": number} | finding)
            else:
                print(f"prompt {number}: {_describe(finding)}", flush=True)
    output.note(f"{counted(failures, 'check')} failed." if failures else "All checks passed.")
    return int(bool(failures))


def _describe(finding: dict[str, Any]) -> str:
    text = f"{'ok    ' if finding['ok'] else 'FAILED'} {finding['check']}"
    if "max_error" in finding:
        return f"{text} (largest difference {finding['max_error']:.1e})"
    if "first_difference" in finding:
        detail = "new token {position} is {got}, not {expected}; their logit gap is {gap:.1e}"
        detail += ", which is within rounding" if finding["ok"] else ""
        return f"{text}: {detail.format(**finding['first_difference'])}"
    return f"{text} ({finding['tokens']} tokens)"
