"""What single passes cost: by rows, by kind of draft, and against the memory's speed."""

from collections.abc import Callable
from functools import partial
from statistics import median
from time import perf_counter
from typing import Any

import torch

from selfspec.analysis.baseline import Baseline, time_generate
from selfspec.blocks.state import State
from selfspec.blocks.tree import Tree
from selfspec.options import Options
from selfspec.pipeline import Pipeline

ROWS = 1, 2, 4, 6, 8, 12, 16
COPY_ROWS = 1, 3, 6
REPEATS = 11


def measure_passes(pipeline: Pipeline, positions: int) -> dict[str, Any]:
    """Medians of interleaved timings, at `positions` tokens of context."""
    model, drafts = pipeline.model, pipeline.drafts
    runner, text = drafts.choose(Options(draft="none")).runner, _tokens(positions, model.vocabulary)
    state = runner.prefill(text)
    state.reserve(positions + max(ROWS))
    state.snapshot()

    def verify(tokens: list[int]) -> None:
        runner.run([tree := Tree.chain(state, tokens)])
        runner.logits([tree.rows()])
        runner.commit([(tree, len(tree) // 2)])

    def step(drafter: Any, own: Any, rows: int = 1) -> None:
        drafter.step([(own, Tree.chain(state, text[:1] * rows))])

    jobs: dict[Any, Callable[[], Any]] = {
        rows: partial(verify, _tokens(rows, model.vocabulary)) for rows in ROWS
    }
    for name in "early-exit", "mtp", "layer-skip", "component":
        if name in drafts.names() and (model.layers > 1 or name != "early-exit"):
            (drafter,) = drafts.choose(Options(draft=name)).drafters
            # One prefill serves every draft, since a state does not depend on the cut.
            own = drafter.start(state, [*text, 0])
            jobs[name] = partial(step, drafter, own)
    if "low-bit" in drafts.names(pipeline.defaults.draft_bits):
        (copy,) = drafts.choose(pipeline.defaults.but(draft="low-bit")).drafters
        for rows in COPY_ROWS:
            label = f"low-bit, {rows} rows" if rows > 1 else "low-bit"
            jobs[label] = partial(step, copy, None, rows)
    block = torch.ones(max(model.bytes(model.route), 1 << 28) // 4, device=model.backend.device)
    jobs["read"] = lambda: float(block.sum())
    jobs["warm"] = jobs[1]  # Or the first job alone would follow a sweep of the processor's caches.

    seconds = _medians(jobs, state)
    del seconds["warm"]
    bandwidth, one = block.nbytes / seconds.pop("read"), seconds[1]
    return {
        "context": positions,
        "pass_ms": 1000 * one,
        "cost_by_rows": {rows: seconds.pop(rows) / one for rows in ROWS},
        "cost_by_draft": {name: value / one for name, value in seconds.items()},
        "read_gb_per_second": bandwidth / 1e9,
        "share_of_bandwidth": model.bytes(model.route) / one / bandwidth,
    }


def measure_against(pipeline: Pipeline, baseline: Baseline) -> dict[str, Any]:
    """Plain decoding after 200 tokens, and the prefill of 1,000, beside transformers'."""
    model = pipeline.model
    short, long = (_tokens(min(n, model.max_positions - 24), model.vocabulary) for n in (200, 1000))
    ours, theirs, our_prefill, their_prefill = [], [], [], []
    modules = baseline.modules
    decode = partial(pipeline.generate, draft="none", temperature=0)
    for _ in range(3):
        ours.append(decode(short, max_new_tokens=16).stats.tokens_per_second)
        theirs.append(time_generate(baseline.fastest, short, 16).stats.tokens_per_second)
        pipeline.engine.forget()
        our_prefill.append(decode(long, max_new_tokens=1).stats.prefill_seconds)
        if len(modules) > 1:  # Prefill may favour another dtype than decoding does.
            modules = [min(modules, key=lambda m: time_generate(m, short, 1).stats.prefill_seconds)]
        their_prefill.append(time_generate(modules[0], long, 1).stats.prefill_seconds)
    return {
        "baseline": baseline.name,
        "tokens_per_second": median(ours),
        "decode_speedup": median(ours) / median(theirs),
        "prefill_tokens_per_second": len(long) / median(our_prefill),
        "prefill_speedup": median(their_prefill) / median(our_prefill),
    }


def _medians(jobs: dict[Any, Callable[[], Any]], state: State) -> dict[Any, float]:
    """After each job, `state` goes back to where it was."""
    length = state.length
    times: dict[Any, list[float]] = {name: [] for name in jobs}
    for _ in range(REPEATS):
        for name, job in jobs.items():
            began = perf_counter()
            job()
            times[name].append(perf_counter() - began)
            state.rewind(length)
    return {name: median(values) for name, values in times.items()}


def _tokens(count: int, vocabulary: int) -> list[int]:
    generator = torch.Generator().manual_seed(count)
    return torch.randint(vocabulary, (count,), generator=generator).tolist()
