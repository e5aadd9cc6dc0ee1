"""Flags that several commands share, and what they lead to."""

import dataclasses
import gc
import json
import logging
import os
import shlex
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from selfspec.cli.template_file import read_template
from selfspec.errors import SelfspecError, first_line
from selfspec.host.files import user_path
from selfspec.host.system import default_threads
from selfspec.options import DEFAULT_MODEL, DRAFT_BITS, DRAFTS, RULES, Options, check_number
from selfspec.precision import KV_CACHE_DTYPES, QUANTIZE, Precision
from selfspec.prompt_file import Entry, read_text

if TYPE_CHECKING:
    from selfspec.loading.opening import NamedSource
    from selfspec.pipeline import Pipeline

PROMPTS_HELP = "text (one prompt a line), CSV, TSV, JSON or JSON Lines"
log = logging.getLogger(__name__)


def add_machine(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("machine").add_argument
    add("--device", default="auto", help="auto (the default), cpu, cuda, cuda:N or mps")
    add("--threads", type=int, metavar="N", help="CPU threads (default: all that we may use)")
    add("--quantize", choices=QUANTIZE, help="round the model's weights; this changes its output")


def add_model(parser: ArgumentParser, inference: bool = True) -> None:
    add = parser.add_argument_group("model").add_argument
    add("--model", default=DEFAULT_MODEL, metavar="NAME_OR_PATH", help="default: %(default)s")
    if inference:
        add("--head", metavar="PATH_OR_HUB_ID|none", help="exit head (default: one that fits)")
        add("--device-map", choices=["auto"], help="spread the model over several devices")
        add(
            "--kv-cache-dtype",
            choices=KV_CACHE_DTYPES,
            default="auto",
            help="fp16 halves a long text's memory on a CPU, and changes the output a little",
        )
    add_machine(parser)


def add_prompting(parser: ArgumentParser, max_new_tokens: int | None, file: bool = True) -> None:
    add = parser.add_argument_group("prompts").add_argument
    if file:
        add("--prompts", metavar="FILE", help=PROMPTS_HELP)
        add("--raw", action="store_true", help="use no chat template")
        add(
            "--continue-final-message",
            action="store_true",
            help="carry on the last message, and begin no new one",
        )
    add("--system", metavar="TEXT", help="system message")
    add_chat_template(add)
    add(
        "--chat-template-kwargs",
        type=_json,
        metavar="JSON",
        help="""variables for the chat template, such as '{"enable_thinking": false}'""",
    )
    default = "" if max_new_tokens is None else " (default: %(default)s)"
    add(
        "--max-new-tokens",
        type=int,
        default=max_new_tokens,
        metavar="N",
        help="longest reply" + default,
    )


def add_chat_template(add: Callable[..., object]) -> None:
    """The value is the file's text, so a replica on another machine does not need the file."""
    meaning = "a Jinja chat template, in place of the model's own"
    add("--chat-template", type=_template, metavar="FILE", help=meaning)


def _template(path: str) -> str:
    try:
        return read_template(path)
    except (OSError, SelfspecError) as error:
        raise ArgumentTypeError(str(error)) from error


def _json(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ArgumentTypeError(f"invalid JSON ({first_line(error)})") from error


def add_drafting(parser: ArgumentParser, several: bool = False) -> None:
    add = parser.add_argument_group("drafting").add_argument
    if several:
        add(
            "--draft", dest="drafts", nargs="+", action="extend", choices=DRAFTS, help="what drafts"
        )
    else:
        add("--draft", choices=DRAFTS, help="what drafts (default: auto, which uses whatever pays)")
    add(
        "--draft-bits",
        choices=DRAFT_BITS,
        help="draft with a rounded copy of the weights (default: auto for the drafts auto and "
        "low-bit, else none)",
    )
    add("--exit-layer", type=int, metavar="N", help="number of layers that the draft runs")
    add(
        "--skip",
        metavar="SPEC|auto",
        help="from 0, inclusive: 12-17, 3,5, 8-20:attention, 0-9:experts=2, 3=mean; auto searches",
    )
    add("--num-draft-tokens", type=int, metavar="K", help="draft chains of K, whatever they cost")


def add_sampling(parser: ArgumentParser, several: bool = False) -> None:
    add = parser.add_argument_group("sampling", "Defaults come from the checkpoint.").add_argument
    add("--temperature", type=float, metavar="T", help="0 is greedy; any higher value samples")
    add("--top-k", type=int, metavar="K", help="keep the K likeliest tokens; 0 keeps all")
    add("--top-p", type=float, metavar="P", help="keep the likeliest tokens that add up to P")
    add("--min-p", type=float, metavar="P", help="drop tokens below P times the likeliest")
    add("--repetition-penalty", type=float, metavar="X", help="1 is none")
    add("--seed", type=int, metavar="N", help="makes sampling repeatable")
    if several:
        add("--rule", dest="rules", nargs="+", choices=RULES, help="verification rules")
    else:
        add("--rule", choices=RULES, help="verification rule (default: coupled if seeded)")
        add("--stop", action="append", metavar="TEXT", help="end before this text; repeatable")


def add_batch_size(add: Callable[..., object]) -> None:
    meaning = f"replies that run together (default: {Options.batch_size})"
    add("--batch-size", type=int, metavar="N", help=meaning)


def add_structure(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("structured output").add_argument
    add("--json-schema", type=_schema, metavar="FILE_OR_JSON", help="reply in JSON of this shape")
    add("--regex", metavar="PATTERN", help="reply with text that matches this, from start to end")


def _schema(given: str) -> object:
    if not given.lstrip().startswith("{"):
        try:
            with user_path(given).open("rb") as file:
                given = read_text(file, given)
        except (OSError, SelfspecError) as error:
            raise ArgumentTypeError(first_line(error)) from error
    if not isinstance(schema := _json(given), dict):
        raise ArgumentTypeError('a schema is a JSON object, such as {"type": "object"}')
    return schema


def options(args: Namespace) -> Options:
    check_number("threads", args.threads, 1, whole=True)
    names = [field.name for field in dataclasses.fields(Options)]
    return Options().but(**{name: getattr(args, name, None) for name in names})


def use_threads(args: Namespace) -> None:
    """Holds torch to our number, if it has been imported."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(min(args.threads or default_threads(), os.cpu_count() or 1))


@contextmanager
def _uncollected() -> Iterator[None]:
    """What imports make lives for ever, so the collector need not walk it again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@_uncollected()
def open_checkpoint(
    args: Namespace, chosen: Options, entries: Iterable[Entry] = ()
) -> "NamedSource":
    """Checks all that can be checked before the weights are read."""
    from selfspec.drafting.layer_skip import check_exit_layer, parse_skip
    from selfspec.loading import opening

    precision = Precision(args.quantize, args.kv_cache_dtype)
    checkpoint = opening.open_checkpoint(args.model, args.device, args.device_map, precision)
    checkpoint.prompts = checkpoint.prompts.with_template(args.chat_template)
    use_threads(args)
    if chosen.exit_layer is not None:
        check_exit_layer(chosen.exit_layer, checkpoint.layers)
    if chosen.skip not in (None, "auto"):
        parse_skip(str(chosen.skip), checkpoint.layers)
    for entry in entries:
        try:
            checkpoint.prompts.encode(entry.prompt, chosen.but(**entry.options))
        except SelfspecError as error:
            raise SelfspecError(entry.placed(error)) from error
    return checkpoint


@_uncollected()
def start(args: Namespace, checkpoint: "NamedSource", chosen: Options) -> "Pipeline":
    from selfspec.pipeline import Pipeline

    if named := getattr(args, "drafts", None):  # Or `auto` would be prepared for nothing.
        chosen = chosen.but(**for_draft(chosen, named[0]))
    pipeline = Pipeline.open(checkpoint, chosen, args.head, args.threads)
    exits = chosen.draft in ("auto", "early-exit") and chosen.skip is None
    exits = exits and not pipeline.drafts.choose(chosen).spec.mtp
    if exits and args.head is None and not pipeline.drafts.heads.at(chosen.exit_layer):
        command = f"selfspec finetune --model {shlex.quote(args.model)}"
        command += f" --quantize {args.quantize}" if args.quantize else ""
        command += f" --exit-layer {chosen.exit_layer}" if chosen.exit_layer else ""
        command += " --chat-template FILE" if args.chat_template else ""
        which = f"head for exit layer {chosen.exit_layer}" if chosen.exit_layer else "exit head"
        log.info("This model has no %s yet. For more speed, train one: %s", which, command)
    trimmed = chosen.top_k or chosen.top_p or chosen.min_p or chosen.seed is not None
    if trimmed and chosen.temperature is None and not pipeline.sampling(chosen).temperature:
        log.info("This checkpoint decodes greedily; give --temperature to sample.")
    return pipeline


def for_draft(chosen: Options, name: str) -> dict[str, object]:
    """Options for one draft of several: --exit-layer and --skip go only to those they suit."""
    return {
        "draft": name,
        "exit_layer": chosen.exit_layer if name in ("auto", "early-exit", "low-bit") else None,
        "skip": chosen.skip if name in ("auto", "layer-skip", "low-bit") else None,
    }
