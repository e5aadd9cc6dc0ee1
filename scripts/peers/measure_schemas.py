"""Replies to five schemas: their speed beside free text, and whether they all validate."""

import json
from argparse import Namespace
from collections import Counter
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator
from servers import SELFSPEC, Server, started

import selfspec
from selfspec.analysis.turns import race
from selfspec.cli import output
from selfspec.engine.stats import total

CASES = json.loads(Path(__file__).with_name("schemas.json").read_text())
AT_ONCE = 50


def main(args: Namespace) -> None:
    speeds = _speeds(args)
    rows: list[Any] = [
        ("schema", "free, tokens/s", "with it", "ratio", "valid", "cut short", "invalid")
    ]
    with started([*SELFSPEC, "--model", args.model]) as server:
        for name, case in CASES.items():
            found, (free, held) = _verdicts(server, args, **case), speeds[name]
            counts = (str(found[x]) for x in ("valid", "cut short", "invalid"))
            rows.append((name, f"{free:.1f}", f"{held:.1f}", f"{held / free:.2f}x", *counts))
    output.table(rows)


def _speeds(args: Namespace) -> dict[str, list[float]]:
    """Decoding the same prompt without its schema and with it, with a new seed each turn."""
    decoder = selfspec.load(args.model, max_new_tokens=args.max_new_tokens, temperature=0.7)

    def run(prompt: str, schema: Any, seed: int) -> selfspec.Stats:
        decoder._pipeline.engine.forget()  # Or it would recall the last turn's reply.
        return decoder.generate(prompt, json_schema=schema, seed=seed).stats

    run("Hello", {}, 0)
    speeds = {}
    for name, case in CASES.items():
        both = {x: partial(run, case["prompt"], case.get(x)) for x in ("free", "schema")}
        speeds[name] = [total(x).tokens_per_second for x in race(both, range(args.turns)).values()]
    return speeds


def _verdicts(server: Server, args: Namespace, prompt: str, schema: Any) -> Counter[str]:
    validator = Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER)
    body = {"messages": [{"role": "user", "content": prompt}], "temperature": 1}
    body |= {"json_schema": schema, "max_tokens": args.max_new_tokens}
    verdicts = Counter[str]()
    for first in range(0, args.samples, AT_ONCE):
        some = {"seed": first, "n": min(AT_ONCE, args.samples - first)}
        with closing(server.send("/v1/chat/completions", body | some)) as connection:
            choices = json.load(connection.getresponse())["choices"]
        verdicts.update(_verdict(validator, choice) for choice in choices)
    return verdicts


def _verdict(validator: Draft202012Validator, choice: Any) -> str:
    if choice["finish_reason"] == "length":
        return "cut short"
    try:
        valid = validator.is_valid(json.loads(choice["message"]["content"]))
    except ValueError:
        valid = False
    return "valid" if valid else "invalid"
