"""The stages of `first_run.py`. Each yields its findings one by one."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import version
from statistics import median
from time import perf_counter
from typing import Any

import kernel_cases
import torch
from first_run_subject import Subject
from transformers import CompileConfig, StaticCache

from selfspec.analysis import passes
from selfspec.analysis.baseline import time_generate
from selfspec.analysis.turns import race
from selfspec.blocks.runner import Runner
from selfspec.blocks.tree import Tree
from selfspec.engine.results import Result
from selfspec.engine.stats import total
from selfspec.errors import first_line
from selfspec.host.system import default_threads
from selfspec.kernels.gpu.backend import TritonBackend
from selfspec.kernels.gpu.products import TILES, Tile
from selfspec.loading.formats import read_checkpoint
from selfspec.pipeline import Pipeline

Findings = Iterator[dict[str, Any]]
MODES: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "seeded": {"temperature": 0.8, "seed": 1, "logprobs": True},  # Those must have the same bits.
}
THREADS = 1, 2, 4, 8, 16
OTHER_TILES = {
    "floats": [Tile(16, 4, 4, 4), Tile(32, 4, 4, 4), Tile(16, 8, 8, 3), Tile(32, 2, 2, 6)],
    "integers": [Tile(16, 8, 8, 6), Tile(32, 4, 4, 6), Tile(16, 16, 8, 4), Tile(32, 8, 4, 4)],
}


def setup(subject: Subject) -> Findings:
    if not subject.rehearsal and not torch.cuda.is_available():
        raise SystemExit("torch finds no GPU here. To try the script without one, add --rehearse.")
    if subject.random:
        subject.save_random_weights()
    yield {
        "card": "none" if subject.rehearsal else torch.cuda.get_device_name(),
        "cores": os.cpu_count(),
        "model": "random weights" if subject.random else subject.name,
    } | {name: version(name) for name in ("torch", "triton", "transformers")}


def kernels(subject: Subject) -> Findings:
    for name in kernel_cases.CASES:
        try:
            error, limit = kernel_cases.error(name, TritonBackend, subject.device)
            yield {"check": name, "ok": error <= limit, "error": error}
        except Exception as error:  # One that does not compile says nothing of the others.
            yield {"check": name, "ok": False, "error": first_line(error)}


def exactness(subject: Subject) -> Findings:
    """Against plain decoding with graphs. Loading has compared its logits with transformers'."""
    for name, quantize in (None, None), (None, "int4"), *((x, None) for x in subject.others):
        first = subject.load("triton", quantize, name)
        label, backend = name or quantize or "16 bits", first.model.backend
        prompts, expected = subject.prompts(first, 2), dict[str, Any]()
        assert isinstance(backend, TritonBackend)
        drafts = ["layer-skip"] if quantize else ["layer-skip", "low-bit"]
        for backend.captures in True, False:
            pipeline = Pipeline(first.target, first.prompts.tokenizer)
            reply = min(subject.reply, 32 if backend.captures else 8)
            for mode, options in MODES.items():
                for draft in "none", "auto", *drafts:
                    found = _replies(pipeline, prompts, draft, reply, options)
                    plain = expected.setdefault(mode, found)
                    if found is not plain:
                        graphs = "with" if backend.captures else "without"
                        same = found == [x[:reply] for x in plain]
                        yield {"check": f"{label}, {mode}, {draft}, {graphs} graphs", "ok": same}


def _replies(
    pipeline: Pipeline, prompts: list[list[int]], draft: str, count: int, options: dict[str, Any]
) -> list[list[tuple[int, float]]]:
    """Plain ones are written one by one, and drafted ones in a batch."""
    options = options | {"draft": draft, "max_new_tokens": count}
    if draft == "none":
        options["batch_size"] = 1
    elif draft != "auto":
        options["num_draft_tokens"] = 3
    results = pipeline.generate_batch(prompts, **options)
    return [list(zip(x.token_ids, x.logprobs or [0] * count, strict=False)) for x in results]


def speed(subject: Subject) -> Findings:
    """Compiling transformers is slow, so the others' figures are saved before it begins."""
    ours, on_torch = subject.load("triton"), subject.load("torch")
    module = read_checkpoint(subject.name).module("auto").to(subject.device)
    prompts = subject.prompts(ours, subject.turns)
    contenders = {
        "plain": partial(_generate, ours, subject.reply, "none"),
        "auto": partial(_generate, ours, subject.reply, "auto"),
        "plain, on torch": partial(_generate, on_torch, subject.reply // 4 + 2, "none"),
        "transformers, eager": partial(time_generate, module, count=subject.reply // 4 + 2),
    }
    if subject.random:  # Such a model's guesses are right by accident, or never.
        del contenders["auto"]
    yield from _speeds(contenders, prompts)

    # One cache for every reply, or its graph would be recorded again within each.
    cache = StaticCache(module.config, max_cache_len=max(map(len, prompts)) + subject.reply)
    config = CompileConfig(backend="eager", mode=None) if subject.rehearsal else CompileConfig()
    config._compile_all_devices = True

    def compiled(ids: list[int]) -> Result:
        cache.reset()
        return time_generate(module, ids, subject.reply, cache=cache, compile_config=config)

    compiled(prompts[0])  # The first two replies each compile.
    yield from _speeds({"plain": contenders["plain"], "transformers, compiled": compiled}, prompts)
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    yield {"check": "transformers was compiled", "ok": graphs > 0}


def _generate(pipeline: Pipeline, count: int, draft: str, ids: list[int]) -> Result:
    pipeline.engine.forget()
    return pipeline.generate(ids, draft=draft, temperature=0, max_new_tokens=count)


def _speeds(contenders: dict[str, Any], prompts: list[list[int]]) -> Findings:
    """The first contender is the one that the others are compared with."""
    race(contenders, prompts[:1])  # To compile, and warm up.
    found = {
        name: total(x.stats for x in turns) for name, turns in race(contenders, prompts).items()
    }
    first = next(iter(found))
    for name, stats in found.items():
        yield {
            "contender": name,
            "tokens_per_second": round(stats.tokens_per_second, 1),
            f"times {first}": round(stats.tokens_per_second / found[first].tokens_per_second, 3),
            "prompt_tokens_per_second": round(stats.num_prompt_tokens / stats.prefill_seconds),
        }


def rows(subject: Subject) -> Findings:
    if subject.rehearsal:
        passes.REPEATS = 1
    for quantize in None, "int4":
        found = passes.measure_passes(subject.load("triton", quantize), subject.context)
        yield {"weights": quantize or "16 bits"} | found


def threads(subject: Subject) -> Findings:
    """The CPU's kernels, and not the GPU's. Replies are short, since one thread is slow."""
    counts = [x for x in THREADS if x <= default_threads()]
    for quantize in "int4", None:
        pipeline, texts = subject.load("cpu", quantize), set[tuple[int, ...]]()
        prompt = subject.prompts(pipeline, 1)[0][:32]
        contenders = {f"{x} threads": partial(_on_threads, pipeline, x, texts) for x in counts}
        for finding in _speeds(contenders, [prompt] * min(subject.turns, 2)):
            yield {"weights": quantize or "16 bits"} | finding
        yield {"check": f"the same text on up to {counts[-1]} threads", "ok": len(texts) == 1}


def _on_threads(
    pipeline: Pipeline, count: int, texts: set[tuple[int, ...]], ids: list[int]
) -> Result:
    pipeline.model.backend.use_threads(count)
    result = _generate(pipeline, 12, "none", ids)
    texts.add(tuple(result.token_ids))
    return result


def tiles(subject: Subject) -> Findings:
    """A pass with other tiles for its products. Each kind's first is the one in use."""
    for kind, quantize in ("floats", None), ("integers", "int4"):
        model = subject.load("triton", quantize).model
        for tile in TILES[kind], *OTHER_TILES[kind][: subject.turns]:
            TILES[kind], runner = tile, Runner(model)
            state = runner.prefill([0] * subject.context)
            times = {
                f"ms for {x} rows": _milliseconds(partial(_pass, runner, state, x), subject.turns)
                for x in (1, 8)
            }
            yield {"kind": kind} | tile._asdict() | times


def _pass(runner: Runner, state: Any, count: int) -> None:
    runner.run([tree := Tree.chain(state, [0] * count)])
    runner.read_out([tree.rows()], greedy=True)


def _milliseconds(work: Callable[[], None], turns: int) -> float:
    times = []
    for _ in range(turns * turns):
        began = perf_counter()
        work()
        times.append(perf_counter() - began)
    return round(1000 * median(times), 3)
