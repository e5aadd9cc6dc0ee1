"""Time to the first token, when another prompt has begun the same way."""

from argparse import Namespace
from statistics import median
from time import perf_counter

import numpy as np
from ratios import ratio
from tqdm import trange

import selfspec
from selfspec.cli import output

SHARED, NEW = 1400, 50


def main(args: Namespace) -> None:
    decoder, rng = selfspec.load(args.model, device="cpu"), np.random.default_rng(0)

    def tokens(count: int) -> list[int]:
        return list(rng.integers(256, size=count).tolist())

    def three_prompts() -> list[float]:
        shared, seconds = tokens(SHARED), []
        for _ in range(3):
            began = perf_counter()
            chunks = decoder.stream(shared + tokens(NEW), max_new_tokens=8)
            next(chunks)
            seconds.append(perf_counter() - began)
            list(chunks)
        return seconds

    decoder.generate([0], max_new_tokens=4)  # Warms it up.
    runs = list(zip(*(three_prompts() for _ in trange(args.turns, desc="Timing")), strict=True))
    names = "first (cold)", "second", "third"
    rows = [(x, f"{median(y):.2f}", ratio(y, runs[0])) for x, y in zip(names, runs, strict=True)]
    output.table([("prompt", "first token, s", "of cold"), *rows])
