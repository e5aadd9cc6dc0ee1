"""The stages of `first_run.py`. Each yields its findings one by one."""

import os
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import version
from itertools import product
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
from selfspec.kernels.cpu.backend import MOST_THREADS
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


def _guarded(label: str, findings: Findings) -> Findings:
    """What fails here, such as a kernel that does not compile, says nothing of what follows."""
    try:
        yield from findings
    except Exception as error:
        traceback.print_exc()
        yield {"check": label, "ok": False, "error": first_line(error)}


def kernels(subject: Subject) -> Findings:
    def compare(name: str) -> Findings:
        error, limit = kernel_cases.error(name, TritonBackend, subject.device)
        yield {"check": name, "ok": error <= limit, "error": error}

    for name in kernel_cases.CASES:
        yield from _guarded(name, compare(name))


def exactness(subject: Subject) -> Findings:
    """The small models come first, so that a slow load of the large one cannot cost them."""
    for name, quantize in *((x, None) for x in subject.others), (None, None), (None, "int4"):
        label = name or quantize or "16 bits"
        yield from _guarded(label, _exactness(subject, label, name, quantize))


def _exactness(subject: Subject, label: str, name: str | None, quantize: str | None) -> Findings:
    """Against plain decoding with graphs. Loading compares it, unrounded, with transformers."""
    first = subject.load("triton", quantize, name)
    backend, prompts, expected = first.model.backend, subject.prompts(first, 2), dict[str, Any]()
    assert isinstance(backend, TritonBackend)
    drafts = ["none", "auto", "layer-skip"] + ([] if quantize else ["low-bit"])
    for graphs, longest in ("with", 32), ("without", 8):
        backend.captures, reply = graphs == "with", min(subject.reply, longest)
        pipeline = Pipeline(first.target, first.prompts.tokenizer)
        for (mode, options), draft in product(MODES.items(), drafts):
            found = _replies(pipeline, prompts, draft, reply, options)
            if (plain := expected.setdefault(mode, found)) is not found:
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
    """Compiling transformers is slow, so the other figures are saved before it begins."""
    module = read_checkpoint(subject.name).module("auto").to(subject.device)
    short = subject.reply // 4 + 2  # For the slow ones.
    eager = {"transformers, eager": partial(time_generate, module, count=short)}

    def on_torch() -> Findings:
        ours = subject.load("torch")
        plain = {"plain, on torch": partial(_generate, ours, short, "none")}
        yield from _speeds(plain | eager, subject.prompts(ours, subject.turns))

    yield from _guarded("the torch backend", on_torch())
    ours = subject.load("triton")
    prompts = subject.prompts(ours, subject.turns)
    plain = {"plain": partial(_generate, ours, subject.reply, "none")}
    # A random model's guesses are right by accident, or never.
    drafted = {} if subject.random else {"auto": partial(_generate, ours, subject.reply, "auto")}
    yield from _speeds(plain | drafted | eager, prompts)

    # One cache for every reply, or its graph would be recorded again within each.
    cache = StaticCache(module.config, max_cache_len=max(map(len, prompts)) + subject.reply)
    config = CompileConfig(backend="eager", mode=None) if subject.rehearsal else CompileConfig()
    config._compile_all_devices = True

    def compiled(ids: list[int]) -> Result:
        cache.reset()
        return time_generate(module, ids, subject.reply, cache=cache, compile_config=config)

    compiled(prompts[0])  # The first two replies each compile.
    yield from _speeds(plain | {"transformers, compiled": compiled}, prompts)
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
    counts = [x for x in THREADS if x <= MOST_THREADS]
    for quantize in "int4", None:
        pipeline, texts = subject.load("cpu", quantize), set[tuple[int, ...]]()
        prompt = subject.prompts(pipeline, 1)[0][:32]
        contenders = {f"{x} threads": partial(_on_threads, pipeline, x, texts) for x in counts}
        for finding in _speeds(contenders, [prompt] * min(subject.turns, 2)):
            yield {"weights": quantize or "16 bits"} | finding
        if len(counts) > 1:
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
        for tile in TILES[kind], *OTHER_TILES[kind][: 1 if subject.rehearsal else None]:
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
