"""The contenders that are no servers: our library, transformers, and our drop-in for it."""

from functools import partial

from plan import Run
from race import Contender
from results import Outcome, Reply, digest

from selfspec import dropin
from selfspec.analysis import benchmark
from selfspec.analysis.baseline import Baseline
from selfspec.loading.gguf.location import is_gguf
from selfspec.loading.opening import open_checkpoint
from selfspec.options import Options
from selfspec.pipeline import Pipeline
from selfspec.prompt_file import Entry

LOOKUP_TOKENS = 3, 10


def in_process(run: Run) -> dict[str, Contender]:
    options = Options(max_new_tokens=run.max_new_tokens, temperature=run.temperature, seed=0)
    pipeline = Pipeline.open(open_checkpoint(run.model, "cpu"), options)
    ways = {
        "library": benchmark.ours(pipeline),
        "library, plain": benchmark.ours(pipeline, draft="none"),
    }
    if not is_gguf(run.model):  # transformers would widen it to floats.
        ways |= _in_transformers(run.model, pipeline, options)

    def timed(way: benchmark.Contender, prompts: list[list[int]]) -> Outcome:
        found = []
        for ids in prompts:
            pipeline.engine.forget()
            result = way(Entry(ids)).result
            reply = Reply(
                digest=digest(pipeline.prompts.tokenizer.decode(result.token_ids, True)),
                tokens=len(result.token_ids),
                decoded=result.stats.num_decoded_tokens,
                prefill_seconds=result.stats.prefill_seconds,
                decode_seconds=result.stats.decode_seconds,
            )
            found.append(reply)
        seconds = sum(x["prefill_seconds"] + x["decode_seconds"] for x in found)
        return {"replies": found, "seconds": seconds, "peak_mb": 0}  # They share a process.

    for way in ways.values():
        way(Entry([0] * 8, options={"max_new_tokens": 4}))  # Warms it up.
    return {name: partial(timed, way) for name, way in ways.items()}


def _in_transformers(
    model: str, pipeline: Pipeline, options: Options
) -> dict[str, benchmark.Contender]:
    baseline = Baseline(model, "cpu", pipeline.prompts)
    theirs = partial(baseline.run, options, pipeline.sampling(options))
    ways: dict[str, benchmark.Contender] = {
        "drop-in": partial(theirs, custom_generate=dropin.speculate),
        "transformers: plain": theirs,
    }
    for count in LOOKUP_TOKENS:
        ways[f"transformers: lookup of {count}"] = partial(theirs, prompt_lookup_num_tokens=count)
    return ways
