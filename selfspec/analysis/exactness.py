"""Checks our logits against transformers', and speculative output against plain."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from msgspec import structs

from selfspec.loading.generation_config import Decoding
from selfspec.loading.reference import (
    MARGIN,
    our_logits,
    product_dtype,
    their_logits,
    their_rounding,
)
from selfspec.pipeline import Pipeline

TOLERANCE = 1e-3
BARE: dict[str, Any] = {"temperature": 0, "repetition_penalty": 1}
MODES: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "seeded": {"temperature": 0.8, "seed": 1, "rule": "coupled"},
}


def check(
    pipeline: Pipeline, module: Any, prompt: list[int], drafts: dict[str, Any]
) -> Iterator[dict[str, Any]]:
    """One finding for each comparison. `gap` is between the two tokens' logits."""
    model, dtype = pipeline.model, product_dtype(pipeline.model)

    def finding(name: str, expected: list[int], got: list[int], tie: float) -> dict[str, Any]:
        """Rounding may swap two tokens whose logits are closer than `tie`."""
        pairs = enumerate(zip(expected, got, strict=False))
        at = next((index for index, (a, b) in pairs if a != b), None)
        if at is None:
            return {"check": name, "ok": expected == got, "tokens": len(got)}
        logits = our_logits(model, prompt + expected[:at])[-1]
        gap = abs(float(logits[expected[at]] - logits[got[at]]))
        difference = {"position": at, "expected": expected[at], "got": got[at], "gap": gap}
        return {"check": name, "ok": gap < tie, "first_difference": difference}

    greedy = _bare(pipeline).generate(prompt, **BARE).token_ids
    text = prompt + greedy[:-1]
    theirs = their_logits(module, text)
    error = float((our_logits(model, text) - theirs).abs().max())
    # fp32 cannot hold large logits to a fixed tolerance.
    limit = max(TOLERANCE, 1e-5 * float(theirs.abs().max()))
    if not error <= limit:
        limit = max(limit, MARGIN * float(their_rounding(module, text, theirs, model).abs().max()))
    yield {"check": "logits against transformers", "ok": error <= limit, "max_error": error}
    expected, tie = theirs[len(prompt) - 1 :].argmax(-1).tolist(), 2 * min(error, limit)
    yield finding("greedy text against transformers", expected, greedy, tie)

    # In torch's half precision a row's rounding depends on its neighbours, so only greedy text can
    # be held to plain decoding's, and only up to a near tie.
    half = dtype.itemsize < 4 and not model.backend.own_kernels
    for mode in ["greedy"] if half else MODES:
        options = BARE if half else MODES[mode]
        plain = pipeline.generate(prompt, draft="none", **options).token_ids
        for draft, settings in drafts.items():
            got = pipeline.generate(prompt, **settings, **options).token_ids
            yield finding(f"{mode} {draft} against plain", plain, got, tie if half else 0)


def _bare(pipeline: Pipeline) -> Pipeline:
    """With no drafts, and none of the checkpoint's settings that change a token's score."""
    facts = structs.replace(pipeline.target.facts, decoding=Decoding())
    target = replace(pipeline.target, facts=facts)
    options = pipeline.defaults.but(draft="none", draft_bits="none")
    return Pipeline(target, pipeline.prompts.tokenizer, options, "none")
