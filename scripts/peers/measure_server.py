"""One client of the server beside the library, from the request to the reply's end."""

from argparse import Namespace
from time import perf_counter

from prompts import selection
from ratios import ratio
from servers import SELFSPEC, started

import selfspec
from selfspec.analysis.turns import race
from selfspec.loading.opening import open_checkpoint


def main(args: Namespace) -> None:
    form = open_checkpoint(args.model).prompts
    prompts = selection(form, args.prompts, args.limit, args.longest)
    seconds: dict[str, list[float]] = {"library": [], "server": []}
    for turn in range(args.turns):  # Each has new engines, which so remember none of the prompts.
        for name, took in _turn(args, [form.tokenize("Once upon a time"), *prompts], turn).items():
            seconds[name].append(took)
    print(f"The server's speed is {ratio(seconds['library'], seconds['server'])} the library's.")


def _turn(args: Namespace, prompts: list[list[int]], turn: int) -> dict[str, float]:
    """The first prompt is a warm-up."""
    decoder = selfspec.load(args.model, max_new_tokens=args.max_new_tokens, temperature=0)
    with started([*SELFSPEC, "--model", args.model]) as server:

        def library(ids: list[int]) -> tuple[str, float]:
            decoder._pipeline.engine.store.clear()  # The server keeps none for a nameless client.
            began = perf_counter()
            return decoder.generate(ids).text, perf_counter() - began

        def client(ids: list[int]) -> tuple[str, float]:
            began = perf_counter()
            return server.stream(ids, args.max_new_tokens).text, perf_counter() - began

        runs = race({"library": library, "server": client}, prompts, True, turn)
    if [text for text, _ in runs["library"]] != [text for text, _ in runs["server"]]:
        raise selfspec.SelfspecError("the server's replies are not the library's")
    return {name: sum(took for _, took in found[1:]) for name, found in runs.items()}
