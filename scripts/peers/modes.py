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
    slow: bool = False  # Too slow to be the engine's best, and so may skip prompts.

    @property
    def name(self) -> str:
        return f"{self.engine} {self.label}"


def grid(**choices: Any) -> list[Settings]:
    return [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]


def all_modes(layers: int, assistant: str) -> list[Mode]:
    """Each engine's plain mode comes before the others that have the same weights."""
    dtypes, both = ["bfloat16", "float32"], [False, True]
    exits = grid(assistant_early_exit=[max(1, layers // 8), layers // 2, layers - 1])
    lookups = grid(prompt_lookup_num_tokens=[10, 6, 3], max_matching_ngram_size=[3])
    ours = "none", "lookup", "early-exit", "auto"
    return [
        *(Mode("selfspec", draft, [{}], [{"draft": draft}]) for draft in ours),
        Mode("transformers", "plain", grid(dtype=dtypes)),
        Mode("transformers", "prompt lookup", grid(dtype=dtypes), lookups),
        Mode("transformers", "early exit", grid(dtype=dtypes), exits, slow=True),
        Mode("transformers", "assistant", grid(dtype=dtypes, assistant=[assistant]), slow=True),
        Mode("llama.cpp", "plain f16", grid(weights=["f16"], flash=both)),
        Mode("llama.cpp", "plain bf16", grid(weights=["bf16"], flash=both)),
        Mode(
            "llama.cpp",
            "prompt lookup",
            grid(weights=["f16", "bf16"], flash=both),
            grid(guesses=[7, 3], least_match=[3, 2, 6]),
        ),
        Mode("llama.cpp", "q8_0 (lossy)", grid(weights=["q8_0"], flash=both)),
    ]


def file_modes(draft_models: list[str]) -> list[Mode]:
    """For a GGUF file, which both engines run as it is."""
    both = [False, True]
    lookups = [*grid(guesses=[3, 7], least_match=[3, 2, 6]), {"guesses": 1, "least_match": 2}]
    drafts = [
        {"guesses": guesses, "least_probability": least}
        for guesses, least in [(3, 0.5), (7, 0.75), (1, 0), (2, 0)]
    ]
    modes = [
        *(Mode("selfspec", draft, [{}], [{"draft": draft}]) for draft in ("none", "auto")),
        Mode("llama.cpp", "plain", grid(flash=both)),
        Mode("llama.cpp", "prompt lookup", grid(flash=both), lookups),
        Mode("llama.cpp", "draft model", grid(flash=both, draft_model=draft_models), drafts),
    ]
    return [mode for mode in modes if mode.loads]
