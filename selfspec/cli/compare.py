"""Compare how well models draft for themselves, and find the flags to use on each."""

import dataclasses
from argparse import ArgumentParser, Namespace
from functools import partial
from typing import Any

from selfspec.analysis.comparison.advice import recommend
from selfspec.analysis.comparison.settings import COMPARED, PROTOCOLS, Settings
from selfspec.cli import flags, output
from selfspec.host.files import MATCHED, user_path
from selfspec.options import RULES, check_number
from selfspec.prompt_file import read_prompts

COLUMNS = {
    "alpha": "alpha (95%)",
    "acceptance": "per token",
    "tokens_per_round": "tokens/round",
    "draft_cost": "cost",
    "predicted_speedup": "predicted",
    "speedup": "measured (95%)",
}
BY_DRAFT = {
    "top1_agreement": "top-1 (95%)",
    "tv_distance": "TV distance",
    "perplexity_ratio": "perplexity ratio",
    "adaptive_speedup": "adaptive speed-up",
}


def add_arguments(parser: ArgumentParser) -> None:
    def several(flag: str, dest: str, **more: Any) -> None:
        parser.add_argument(flag, dest=dest, nargs="+", action="extend", **more)

    several("--model", "models", metavar="NAME_OR_PATH", help="default: the four matched models")
    several("--draft", "drafts", choices=COMPARED, help="default: all that apply")
    several("--exit-layer", "exit_layers", type=int, metavar="N", help="default: half way")
    several("--skip", "skips", metavar="SPEC", help="for layer-skip (default: the middle half)")
    several("--head", "heads", metavar="DIR", help="exit heads; each model takes those that fit it")
    several("-k", "k", type=int, help="draft lengths (default: 2 4 8)")
    several("--temperature", "temperatures", type=float, metavar="T", help="default: 0 0.6")
    add = parser.add_argument
    number = partial(add, type=int, metavar="N")
    add("--protocol", choices=PROTOCOLS, help="real generation (default), or arXiv 2605.01106's")
    add("--prompts", metavar="FILE", help=flags.PROMPTS_HELP)
    number("--limit", help="use only the first N prompts")
    number("--timed-prompts", help="time only the first N (default: all, or 5 under paper)")
    add("--raw", action="store_true", help="use no chat template")
    flags.add_chat_template(add)
    number("--max-new-tokens", help=f"default: {Settings.max_new_tokens}")
    add("--rule", choices=RULES, help="how sampled guesses are verified (default: rejection)")
    number("--seed", help=f"default: {Settings.seed}")
    add("--json", action="store_true", help="a line for each model, draft, k and temperature")
    add("--out", type=user_path, metavar="DIR", help="keep results and figures here, and resume")
    flags.add_machine(parser)


def run(args: Namespace) -> None:
    given = {field.name: getattr(args, field.name) for field in dataclasses.fields(Settings)}
    settings = Settings(**{name: value for name, value in given.items() if value is not None})
    check_number("limit", args.limit, 1)
    prompts = [x.prompt for x in read_prompts(args.prompts, args.limit)] if args.prompts else None
    check_number("threads", args.threads, 1, whole=True)

    from selfspec.analysis.comparison.conclusion import conclude
    from selfspec.analysis.comparison.grid import Grid
    from selfspec.analysis.comparison.study import compare

    flags.use_threads(args)
    rows = compare(
        args.models or MATCHED, prompts, heads=args.heads or (), limit=args.limit,
        out=args.out, device=args.device, threads=args.threads, progress=True,
        _chat_template=args.chat_template, **vars(settings),
    )  # fmt: skip
    if args.json:
        for row in rows:
            output.json_line(row)
    else:
        for model in dict.fromkeys(row["model"] for row in rows):
            _tables([row for row in rows if row["model"] == model])
        print(f"Side by side ({(grid := Grid(rows)).setting})", end="\n\n")
        output.table(grid.table())
        print(f"\n{output.escaped(conclude(rows))}\n")
    for line in recommend(rows):
        (output.note if args.json else print)(output.inert(line))


def _tables(rows: list[dict[str, Any]]) -> None:
    print(output.inert(f"{rows[0]['model']} ({rows[0]['layout']})"), end="\n\n")
    body = [[x["draft"], x["temperature"], x["k"], *_cells(x, COLUMNS)] for x in rows]
    output.table([["draft", "T", "k", *COLUMNS.values()], *body])
    print()
    longest = max(row["k"] for row in rows)
    body = [
        [x["draft"], x["temperature"], *_cells(x, BY_DRAFT), _numbers(x["acceptance_by_position"])]
        for x in rows
        if x["k"] == longest
    ]
    output.table([["draft", "T", *BY_DRAFT.values(), "acceptance by position"], *body])
    print()


def _cells(row: dict[str, Any], columns: dict[str, str]) -> list[str]:
    intervals = [row[f"{name}_ci"] if "95%" in title else None for name, title in columns.items()]
    return [
        _numbers([row[name]], places=3 if name == "alpha" else 2)
        + (f" ({_numbers(interval, '-')})" if interval else "")
        for name, interval in zip(columns, intervals, strict=True)
    ]


def _numbers(values: list[float | None], gap: str = " ", places: int = 2) -> str:
    return gap.join(
        "-" if x is None else f"{x:.{places}f}" if x < 1e4 else f"{x:.1e}" for x in values
    )
