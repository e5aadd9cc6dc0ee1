"""The options of one generation, checked as far as they can be without a model."""

import dataclasses
import math
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from selfspec.errors import SelfspecError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DRAFTS = ("auto", "none", "early-exit", "layer-skip", "component", "lookup", "low-bit", "mtp")
DRAFT_BITS = ("auto", "4", "8", "none")
RULES = ("rejection", "coupled")
MOST_DRAFT_TOKENS = 64
MOST_BATCH_SIZE = 1024
SAMPLING = "temperature", "top_k", "top_p", "min_p", "repetition_penalty"
DraftFunction = Callable[[list[int]], Iterable[int] | None]  # From a text's ids to the next ones.


@dataclass(frozen=True)
class Options:
    """A sampling value of None means the checkpoint's own."""

    raw: bool = False
    system: str | None = None
    draft: str | DraftFunction = "auto"
    exit_layer: int | None = None
    skip: str | None = None
    num_draft_tokens: int | None = None
    max_new_tokens: int = 256
    stop: Sequence[str] = ()
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    rule: str | None = None
    logprobs: bool = False
    tools: Sequence[Any] | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    continue_final_message: bool = False
    batch_size: int = 16  # The most texts that share a pass, this one included.
    draft_bits: int | str | None = None  # None is auto with the drafts auto and low-bit, else none.
    json_schema: Mapping[str, Any] | None = None
    regex: str | None = None
    logits_processors: Sequence[Callable[..., Any]] | None = None

    def __post_init__(self) -> None:
        check_number("exit_layer", self.exit_layer, 1, whole=True)
        check_number("num_draft_tokens", self.num_draft_tokens, 1, MOST_DRAFT_TOKENS, whole=True)
        check_number("max_new_tokens", self.max_new_tokens, 0, whole=True)
        check_number("temperature", self.temperature, 0)
        check_number("top_k", self.top_k, 0, whole=True)
        check_number("top_p", self.top_p, 0, 1)
        check_number("min_p", self.min_p, 0, 1)
        check_number("repetition_penalty", self.repetition_penalty, 1e-6)
        check_number("batch_size", self.batch_size, 1, MOST_BATCH_SIZE, whole=True)
        check_number("seed", self.seed, 0, whole=True)
        if not callable(self.draft):
            check_name("draft", self.draft, DRAFTS)
        if self.rule is not None:
            check_name("rule", self.rule, RULES)
        if self.draft_bits is not None:
            if (bits := str(self.draft_bits)) not in DRAFT_BITS:
                choices = ", ".join(DRAFT_BITS)
                raise SelfspecError(f"draft-bits is {self.draft_bits!r}; choose from {choices}")
            object.__setattr__(self, "draft_bits", int(bits) if bits.isdecimal() else bits)
        if self.draft == "low-bit" and self.draft_bits == "none":
            raise SelfspecError("draft low-bit needs a rounded copy, which draft-bits none forbids")
        several = isinstance(self.stop, Iterable) and not isinstance(self.stop, str)
        object.__setattr__(self, "stop", tuple(self.stop) if several else (self.stop,))
        if not all(isinstance(text, str) and text for text in self.stop):
            raise SelfspecError("each stop string must be text, and not empty")
        if not isinstance(self.tools, list | tuple | None):
            raise SelfspecError("tools must be a list of JSON schemas")
        if not isinstance(self.chat_template_kwargs, Mapping | None):
            raise SelfspecError("chat_template_kwargs must map the template's variables to values")
        self._check_constraints()
        if self.exit_layer is not None and self.skip is not None:
            raise SelfspecError("give an exit layer or a skip set, not both")
        draft = draft_name(self.draft)
        if self.exit_layer is not None and self.draft not in ("auto", "early-exit", "low-bit"):
            raise SelfspecError(f"an exit layer goes with draft early-exit, not {draft}")
        if self.skip is not None and self.draft not in ("auto", "layer-skip", "low-bit"):
            raise SelfspecError(f"a skip set goes with draft layer-skip, not {draft}")

    def _check_constraints(self) -> None:
        if not isinstance(self.json_schema, Mapping | None):
            raise SelfspecError('a JSON schema must be a dictionary, such as {"type": "object"}')
        if not isinstance(self.regex, str | None) or re.search("[\ud800-\udfff]", self.regex or ""):
            raise SelfspecError("a regex must be valid Unicode text")
        if self.json_schema is not None and self.regex is not None:
            raise SelfspecError("give a JSON schema or a regex, not both")
        processors = self.logits_processors or ()
        if not isinstance(processors, Sequence) or not all(map(callable, processors)):
            raise SelfspecError("logits_processors must be a list of callables")

    @property
    def structured(self) -> bool:
        """Whether the reply must fit a schema or a regex."""
        return self.json_schema is not None or self.regex is not None

    @property
    def adaptive(self) -> bool:
        """Whether both the kind and the size of drafts are left to us."""
        return self.draft == "auto" and not self.num_draft_tokens

    def but(self, **changes: Any) -> "Options":
        """A copy with `changes`. One that is None changes nothing; template variables add up."""
        names = [field.name for field in dataclasses.fields(self)]
        if unknown := changes.keys() - set(names):
            raise TypeError(f"unknown option {min(unknown)!r}; the options are {', '.join(names)}")
        changes = {name: value for name, value in changes.items() if value is not None}
        if changes.get("draft", self.draft) != self.draft:  # These two belong to the old draft.
            changes = {"exit_layer": None, "skip": None} | changes
        if changes.keys() & {"json_schema", "regex"}:  # Either takes the place of both.
            changes = {"json_schema": None, "regex": None} | changes
        variables = changes.get("chat_template_kwargs")
        if self.chat_template_kwargs and isinstance(variables, Mapping):
            changes["chat_template_kwargs"] = {**self.chat_template_kwargs, **variables}
        return dataclasses.replace(self, **changes)


def draft_name(draft: str | DraftFunction) -> str:
    return draft if isinstance(draft, str) else getattr(draft, "__name__", type(draft).__name__)


def check_name(option: str, value: Any, names: Sequence[str]) -> None:
    if value not in names:
        raise SelfspecError(f"{option} is {value!r}; choose from {', '.join(names)}")


def check_number(
    name: str, value: Any, least: float, most: float = math.inf, whole: bool = False
) -> None:
    if value is None:
        return
    number: Any = value if isinstance(value, Integral if whole else Real) else math.nan
    if not least <= number <= most or (not whole and number > sys.float_info.max):
        bounds = f"of {least:g} or more" if most == math.inf else f"from {least:g} to {most:g}"
        kind = "a whole number" if whole else "a number"
        raise SelfspecError(f"{name.replace('_', '-')} must be {kind} {bounds}, not {value!r}")
