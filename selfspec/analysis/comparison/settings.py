"""What a comparison measures."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from selfspec.errors import SelfspecError
from selfspec.options import (
    DRAFTS,
    MOST_DRAFT_TOKENS,
    RULES,
    DraftFunction,
    check_name,
    check_number,
    draft_name,
)
from selfspec.precision import Precision

PROTOCOLS = ("running", "paper")
TIMED_BY_PAPER = 5  # That protocol generates no text, but to time it.
CONTROL = "component-mean"  # To `generate` it is a skip set, and no draft of its own.
COMPARED = (*(name for name in DRAFTS if name != "none"), CONTROL)


@dataclass(frozen=True)
class Settings:
    """Empty `drafts` means all that apply; empty `exit_layers` and `skips`, the usual ones.

    The fields that are not None name the stored samples, so a new one must default to None.
    """

    drafts: Sequence[str | DraftFunction] = ()
    exit_layers: Sequence[int] = ()
    skips: Sequence[str] = ()
    k: Sequence[int] = (2, 4, 8)
    temperatures: Sequence[float] = (0.0, 0.6)
    protocol: str = "running"
    max_new_tokens: int = 20
    raw: bool = False
    seed: int = 0
    timed_prompts: int | None = None
    quantize: str | None = None
    rule: str | None = None  # None is rejection.

    def __post_init__(self) -> None:
        Precision(self.quantize)
        for name in "drafts", "exit_layers", "skips", "k", "temperatures":
            given = getattr(self, name)
            values = (
                [given] if isinstance(given, str | int | float) or callable(given) else list(given)
            )
            object.__setattr__(
                self, name, tuple(x for i, x in enumerate(values) if x not in values[:i])
            )
        if not self.k or not self.temperatures:
            raise SelfspecError("give at least one k and one temperature")
        for k in self.k:
            check_number("k", k, 1, MOST_DRAFT_TOKENS, whole=True)
        for temperature in self.temperatures:
            check_number("temperature", temperature, 0)
        for layer in self.exit_layers:
            check_number("exit_layer", layer, 1, whole=True)
        check_number("seed", self.seed, 0, whole=True)
        check_number("timed_prompts", self.timed_prompts, 0, whole=True)
        check_number("max_new_tokens", self.max_new_tokens, max(self.k) + 2, whole=True)
        check_name("protocol", self.protocol, PROTOCOLS)
        if self.rule is not None:
            check_name("rule", self.rule, RULES)
        if self.rule == "rejection":
            object.__setattr__(self, "rule", None)
        self._check_drafts()

    def _check_drafts(self) -> None:
        names = self.as_dict()["drafts"]
        for draft, name in zip(self.drafts, names, strict=True):
            if not callable(draft):
                check_name("draft", draft, COMPARED)
            if names.count(name) > 1:
                raise SelfspecError(f"two drafts are called {name}; give each its own __name__")
            if self.protocol == "paper" and (callable(draft) or draft in ("auto", "lookup", "mtp")):
                raise SelfspecError(f"draft {name} has no part in protocol paper; use running")

    def as_dict(self) -> dict[str, Any]:
        return vars(self) | {"drafts": [draft_name(draft) for draft in self.drafts]}

    def times(self, number: int) -> bool:
        """Whether the prompt of this number, from 0, is timed."""
        if self.timed_prompts is None:
            return self.protocol == "running" or number < TIMED_BY_PAPER
        return number < self.timed_prompts
