"""Counts and timings of one generation."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass
class Stats:
    """Names follow vLLM's. The first new token comes from the prefill, and is in no round."""

    num_prompt_tokens: int = 0
    num_decoded_tokens: int = 0  # New tokens after the first.
    num_spec_steps: int = 0  # Rounds, with or without a draft.
    num_draft_tokens: int = 0
    num_accepted_draft_tokens: int = 0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    draft_seconds: float = 0.0  # These two are parts of decode_seconds.
    verify_seconds: float = 0.0
    num_lookup_tokens: int = 0  # These five repeat what `accepted_by_rung` has.
    num_early_exit_tokens: int = 0
    num_layer_skip_tokens: int = 0
    num_low_bit_tokens: int = 0
    num_grammar_tokens: int = 0
    accepted_by_rung: dict[str, int] = field(default_factory=dict)

    @property
    def draft_acceptance_rate(self) -> float:
        return self.num_accepted_draft_tokens / max(self.num_draft_tokens, 1)

    @property
    def mean_acceptance_length(self) -> float:
        return 1 + self.num_accepted_draft_tokens / max(self.num_spec_steps, 1)

    @property
    def tokens_per_second(self) -> float:
        return self.num_decoded_tokens / self.decode_seconds if self.decode_seconds else 0.0

    def count_accepted(self, rung: str) -> None:
        self.num_accepted_draft_tokens += 1
        self.accepted_by_rung[rung] = self.accepted_by_rung.get(rung, 0) + 1
        if rung in ("lookup", "early-exit", "layer-skip", "low-bit", "grammar"):
            vars(self)[f"num_{rung.replace('-', '_')}_tokens"] += 1

    def as_dict(self) -> dict[str, Any]:
        derived = "draft_acceptance_rate", "mean_acceptance_length", "tokens_per_second"
        return asdict(self) | {name: getattr(self, name) for name in derived}


def total(parts: Iterable[Stats]) -> Stats:
    sums, by_rung = Counter[str](), Counter[str]()
    for counts in map(asdict, parts):
        by_rung.update(counts.pop("accepted_by_rung"))
        sums.update(counts)
    return Stats(**sums, accepted_by_rung=dict(by_rung))
