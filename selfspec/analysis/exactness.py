"""Checks our logits against transformers', and speculative output against plain."""

from collections.abc import Iterator
from typing import Any

from selfspec.decoder import Decoder
from selfspec.decoding.engine import Engine
from selfspec.loading.audit import our_logits, their_logits

TOLERANCE = 1e-3
MODES: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "seeded": {"temperature": 0.8, "seed": 1, "rule": "coupled"},
}


def check(
    engine: Engine, decoder: Decoder, module: Any, prompt: list[int], drafts: dict[str, Any]
) -> Iterator[dict[str, Any]]:
    """One finding for each comparison. `gap` is between the two tokens' logits."""

    def finding(name: str, expected: list[int], got: list[int]) -> dict[str, Any]:
        pairs = enumerate(zip(expected, got, strict=False))
        at = next((index for index, (a, b) in pairs if a != b), None)
        if at is None:
            return {"check": name, "ok": expected == got, "tokens": len(got)}
        logits = our_logits(engine.model, prompt + expected[:at])[-1]
        gap = abs(float(logits[expected[at]] - logits[got[at]]))
        difference = {"position": at, "expected": expected[at], "got": got[at], "gap": gap}
        return {"check": name, "ok": False, "first_difference": difference}

    for mode, options in MODES.items():
        plain = decoder.generate(prompt, draft="none", **options).token_ids
        if mode == "greedy":
            greedy = decoder.generate(prompt, draft="none", temperature=0, repetition_penalty=1)
            text = prompt + greedy.token_ids[:-1]
            theirs = their_logits(module, text)
            error = float((our_logits(engine.model, text) - theirs).abs().max())
            # fp32 cannot hold large logits to a fixed tolerance; half precision holds far less.
            share = 1e-5 if engine.model.backend.device.type == "cpu" else 0.05
            limit = max(TOLERANCE, share * float(theirs.abs().max()))
            yield {"check": "logits against transformers", "ok": error <= limit, "max_error": error}
            expected = theirs[len(prompt) - 1 :].argmax(-1).tolist()
            yield finding("greedy text against transformers", expected, greedy.token_ids)
        for draft, settings in drafts.items():
            result = decoder.generate(prompt, **settings, **options)
            yield finding(f"{mode} {draft} against plain", plain, result.token_ids)
