"""Time plain decoding, speculative decoding and transformers, interleaved in one run."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any

from selfspec.cli import flags, output
from selfspec.errors import SelfspecError
from selfspec.host.files import check_writable, user_path
from selfspec.options import Options, check_number
from selfspec.precision import Precision
from selfspec.prompt_file import Entry, read_prompts

if TYPE_CHECKING:
    from selfspec.analysis.baseline import Baseline
    from selfspec.pipeline import Pipeline


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--json", action="store_true", help="print JSON Lines instead of tables")
    add("--limit", type=int, metavar="N", help="use only the first N prompts")
    add("--after", metavar="FILE", help="answer these prompts first, for lookup to learn from")
    add("--no-transformers", action="store_true", help="leave transformers out")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--sweep", action="store_true", help="speed by draft length and exit layer")
    add(
        "--passes",
        type=int,
        nargs="*",
        metavar="CONTEXT",
        help="costs of single passes (default: at 200 tokens)",
    )
    parser.add_argument(
        "--plot",
        type=user_path,
        default="sweep.png",
        metavar="FILE",
        help="for --sweep (default: %(default)s)",
    )
    flags.add_model(parser)
    flags.add_prompting(parser, None)
    flags.add_drafting(parser, several=True)
    flags.add_sampling(parser, several=True)


def run(args: Namespace) -> None:
    if args.max_new_tokens is None:
        args.max_new_tokens = 32 if args.sweep else 128
    check_number("max_new_tokens", args.max_new_tokens, 2)
    check_number("limit", args.limit, 1)
    args.rule = args.rules and args.rules[0]
    options = flags.options(args)
    entries = (
        read_prompts(args.prompts, args.limit, args.continue_final_message) if args.prompts else []
    )
    earlier = read_prompts(args.after, None, args.continue_final_message) if args.after else []
    if earlier and (args.sweep or args.passes is not None):
        raise SelfspecError("--after does not go with --sweep or --passes")
    if args.sweep:
        if args.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise SelfspecError(f"the plot {args.plot} must be a .png, .svg or .pdf file")
        check_writable(args.plot.parent)
        # The sweep sets these for each chain, and the adaptive default must go without.
        options = replace(options, exit_layer=None, skip=None, num_draft_tokens=None)

    from selfspec.analysis.baseline import Baseline
    from selfspec.analysis.benchmark import built_in_prompts

    if args.passes is None:
        limit = args.limit or (2 if args.sweep and not entries else None)
        entries = (entries or built_in_prompts())[:limit]
    if any(x.prompt == y.prompt for x, y in product(earlier, entries)):
        raise SelfspecError("--after has a prompt that is also timed, so its reply would be known")
    checkpoint = flags.open_checkpoint(args, options, entries + earlier)
    for context in args.passes or ():
        check_number("passes", context, 1, checkpoint.prompts.max_positions - 20)
    pipeline = flags.start(args, checkpoint, options)
    for name in args.drafts or ():
        pipeline.drafts.choose(options.but(**flags.for_draft(options, name)))
    pipeline.generate([0], max_new_tokens=4)  # Warms everything up.
    if args.sweep:
        return _sweep(args, pipeline, entries)
    device = pipeline.model.backend.device
    baseline = None if args.no_transformers else Baseline(args.model, device, pipeline.prompts)
    if args.passes is not None:
        return _passes(args, pipeline, baseline)
    _answer_first(pipeline, earlier)
    return _race(args, options, pipeline, baseline, entries)


def _answer_first(pipeline: "Pipeline", earlier: list[Entry]) -> None:
    from tqdm import tqdm

    pipeline.engine.forget()
    for entry in tqdm(earlier, "Answering", disable=not earlier):
        pipeline.generate(entry.prompt, **entry.options)


def _about(args: Namespace) -> dict[str, str]:
    words = Precision(args.quantize, args.kv_cache_dtype).words
    return {"model": args.model} | ({"precision": words} if words else {})


def _race(
    args: Namespace, options: Options, pipeline: "Pipeline",
    baseline: "Baseline | None", entries: list[Entry],
) -> None:  # fmt: skip
    from selfspec import dropin
    from selfspec.analysis.benchmark import ours, summarise
    from selfspec.analysis.turns import race
    from selfspec.drafting.recalled.library import EMPTY
    from selfspec.drafting.recalled.store import Store

    rules, held = args.rules or [None], pipeline.engine.store
    if options.seed is not None and "rejection" in rules:  # It uses neither, so nor do the others.
        held, pipeline.library = Store(), EMPTY
    known = {"recalled_rows": held.count, "library_rows": len(pipeline.library.all)}
    contenders, plain = {}, {}
    for rule, name in product(rules, ["none", *(args.drafts or ["auto"])]):
        suffix = f" ({rule})" if len(rules) > 1 else ""
        contenders[name + suffix] = ours(
            pipeline, held, rule=rule, **flags.for_draft(options, name)
        )
        plain[name + suffix] = "none" + suffix
    first = next(iter(plain))
    if baseline:
        theirs = partial(baseline.run, options, pipeline.sampling(options))
        contenders[baseline.name] = theirs
        # It runs on transformers' floats, which need not be what a converted model's head fits.
        if not pipeline.target.facts.form:
            speculate = partial(dropin.speculate, head=args.head)
            contenders["drop-in"] = partial(theirs, custom_generate=speculate)
    trials = race(contenders, entries, progress=True)
    rows = {name: summarise(runs, trials[plain.get(name, first)]) for name, runs in trials.items()}
    if args.json:
        for name, row in rows.items():
            output.json_line(
                _about(args) | {"draft": name} | row | (known if name in plain else {})
            )
        return
    output.note(
        "At each turn, lookup knew {recalled_rows:,} rows from earlier prompts, and "
        "{library_rows:,} from texts that `finetune` had the model write.".format(**known)
    )
    if "drop-in" in rows and held.count:
        output.note("The drop-in had none of the first.")
    header = ("draft", "tokens/s", "speed-up", "tokens/round", "draft/verify/rest", "same as plain")
    output.table([header, *(_cells(name, row, name in plain) for name, row in rows.items())])
    if tasks := list(rows[first]["speedup_by_task"]):
        print()
        speeds = [
            [t, *(f"{row['speedup_by_task'][t]:.2f}x" for row in rows.values())] for t in tasks
        ]
        output.table([["task", *rows], *speeds])


def _cells(name: str, row: dict[str, Any], ours: bool) -> list[str]:
    inside = [
        f"{row['mean_acceptance_length']:.2f}",
        "/".join(f"{share:.0%}" for share in row["time_share"].values()),
    ]
    speed = f"{row['tokens_per_second']:.1f}", f"{row['speedup']:.2f}x"
    return [name, *speed, *(inside if ours else "--"), f"{row['same_as_plain']}/{row['prompts']}"]


def _sweep(args: Namespace, pipeline: "Pipeline", entries: list[Entry]) -> None:
    from selfspec.analysis import plots
    from selfspec.analysis.sweep import LENGTHS, advice, exit_name, sweep

    layers, head = pipeline.model.layers, pipeline.drafts.heads.default
    usual = {head.exit_layer if head else 1, layers // 4, layers // 2} - {0}
    exits = [args.exit_layer] if args.exit_layer else sorted(usual)
    rows = sweep(pipeline, entries, exits, progress=True)
    if args.json:
        for row in rows:
            output.json_line(_about(args) | row)
    else:
        cells = [f"{row['speedup']:.2f}x ({row['predicted_speedup']:.2f}x)" for row in rows]
        header = ["draft tokens", *(f"{exit_name(x)} (predicted)" for x in rows[:: len(LENGTHS)])]
        output.table([header, *([k, *cells[i :: len(LENGTHS)]] for i, k in enumerate(LENGTHS))])
    plots.save(plots.sweep(" with ".join(_about(args).values()), rows), args.plot)
    output.note(
        f"Lookup began each turn with the {len(pipeline.library.all):,} rows of its library."
    )
    output.note(f"{advice(rows)} Plot: {args.plot}")


def _passes(args: Namespace, pipeline: "Pipeline", baseline: "Baseline | None") -> None:
    from selfspec.analysis.passes import measure_against, measure_passes

    rows = [measure_passes(pipeline, context) for context in args.passes or [200]]
    if baseline:
        rows.append(measure_against(pipeline, baseline))
    for row in rows:
        if args.json:
            output.json_line(_about(args) | row)
            continue
        flat = {k: v for k, v in row.items() if not isinstance(v, dict)}
        flat |= {f"{k} {i}": x for k, v in row.items() if isinstance(v, dict) for i, x in v.items()}
        cells = {k: f"{v:.2f}" if isinstance(v, float) else v for k, v in flat.items()}
        output.table([("measure", "value"), *((k.replace("_", " "), v) for k, v in cells.items())])
        print()
