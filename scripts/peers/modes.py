"""Who takes part, and the settings that each may choose from."""

from dataclasses import dataclass, field
from itertools import product
from typing import Any

Settings = dict[str, Any]


@dataclass(frozen=True)
class Mode:
    """A way to decode. It runs with the fastest pair of one of `loads` and one of `calls`."""

    engine: str
    label: str
    loads: list[Settings]  # Each of these gets a process of its own.
    calls: list[Settings] = field(default_factory=lambda: [{}])
    slow: bool = False  # Not one of the closest rivals, and so may skip prompts.

    @property
    def name(self) -> str:
        return f"{self.engine} {self.label}"


def grid(**choices: Any) -> list[Settings]:
    return [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]


DTYPES, FLASH = ["bfloat16", "float32"], [False, True]
QUANTIZERS = {8: ["torchao int8", "bitsandbytes int8"], 4: ["bitsandbytes nf4"]}
HEADLESS = Mode("selfspec", "auto, no head", [{"head": "none"}], [{"draft": "auto"}])


def all_modes(layers: int, assistant: str, draft_models: list[str]) -> list[Mode]:
    """Each engine's plain mode comes before the others that have the same weights."""
    exits = grid(assistant_early_exit=[max(1, layers // 8), layers // 2, layers - 1])
    lookups = grid(prompt_lookup_num_tokens=[10, 6, 3], max_matching_ngram_size=[3])
    return [
        *_ours("none", "lookup", "early-exit", "auto"),
        Mode("transformers", "plain", grid(dtype=DTYPES), slow=True),
        Mode("transformers", "prompt lookup", grid(dtype=DTYPES), lookups),
        Mode("transformers", "early exit", grid(dtype=DTYPES), exits, slow=True),
        Mode("transformers", "assistant", grid(dtype=DTYPES, assistant=[assistant]), slow=True),
        Mode("llama.cpp", "plain f16", grid(weights=["f16"], flash=FLASH)),
        Mode("llama.cpp", "plain bf16", grid(weights=["bf16"], flash=FLASH)),
        *_their_drafts(draft_models, weights=["f16", "bf16"]),
        Mode("llama.cpp", "q8_0 (lossy)", grid(weights=["q8_0"], flash=FLASH), slow=True),
    ]


def file_modes(draft_models: list[str], original: str | None, bits: int) -> list[Mode]:
    """For a GGUF file. transformers would widen it, so it quantises the `original` instead."""
    modes = [
        *_ours("none", "auto"),
        Mode("llama.cpp", "plain", grid(flash=FLASH)),
        *_their_drafts(draft_models),
    ]
    if original:
        loads = grid(dtype=DTYPES, original=[original], quantizer=QUANTIZERS[bits])
        calls = [{}, *grid(prompt_lookup_num_tokens=[10, 3], max_matching_ngram_size=[3])]
        modes.append(Mode("transformers", "quantised", loads, calls, slow=True))
    return modes


def _ours(*drafts: str) -> list[Mode]:
    return [*(Mode("selfspec", draft, [{}], [{"draft": draft}]) for draft in drafts), HEADLESS]


def _their_drafts(draft_models: list[str], **loads: Any) -> list[Mode]:
    lookups = [*grid(guesses=[3, 7], least_match=[3, 2, 6]), {"guesses": 1, "least_match": 2}]
    modes = [Mode("llama.cpp", "prompt lookup", grid(flash=FLASH, **loads), lookups)]
    if draft_models:
        drafts = [
            {"guesses": guesses, "least_probability": least}
            for guesses, least in [(3, 0.5), (7, 0.75), (1, 0), (2, 0)]
        ]
        choices = grid(flash=FLASH, draft_model=draft_models, **loads)
        modes.append(Mode("llama.cpp", "draft model", choices, drafts))
    return modes
