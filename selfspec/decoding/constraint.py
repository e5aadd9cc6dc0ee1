"""What a grammar lets come next in one text."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from selfspec.errors import SelfspecError, first_line

if TYPE_CHECKING:
    from llguidance import LLMatcher


class Constraint:
    """A `path` is tokens that a draft has guessed after the text, all of them allowed.

    llguidance's matcher never recovers from an error, such as a limit on its work. So drafts ask a
    `copy`, and cannot change what becomes of the text.
    """

    def __init__(
        self, matcher: "LLMatcher", vocabulary: int, own_end: int, ends: Collection[int]
    ) -> None:
        """The matcher allows its `own_end` where the text may stop, at one of `ends`."""
        self._matcher, self._vocabulary, self._own_end = matcher, vocabulary, own_end
        self._ends = [token for token in ends if token < vocabulary]

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._vocabulary, self._own_end, self._ends)

    @property
    def complete(self) -> bool:
        """Whether the text satisfies the grammar, and nothing more can follow."""
        return self._matcher.is_stopped() and not self._matcher.is_error()

    def check(self) -> None:
        if self._matcher.is_error():
            raise SelfspecError(f"the grammar failed: {first_line(self._matcher.get_error())}")

    def push(self, token: int) -> None:
        self._matcher.consume_token(self._own_end if token in self._ends else token)

    def mask(
        self, logits: np.ndarray, ids: np.ndarray | None = None, path: Sequence[int] = ()
    ) -> np.ndarray:
        """With minus infinity for what is forbidden. `ids` is as in `Sampling.penalise`."""
        with self._after(path) as matcher:
            bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(bits, bitorder="little").view(bool)
        allowed[self._ends], allowed[self._own_end] = allowed[self._own_end], False
        return np.where(allowed[: len(logits)] if ids is None else allowed[ids], logits, -np.inf)

    def forced(self, path: Sequence[int]) -> int | None:
        """The token that must come next, if there is no choice."""
        with self._after(path) as matcher:
            tokens = matcher.compute_ff_tokens()
        return tokens[0] if tokens and tokens[0] < self._vocabulary else None

    def allows(self, path: Sequence[int], token: int) -> bool:
        """Quicker than a mask, where nothing is forced."""
        with self._after(path) as matcher:
            return not matcher.is_stopped() and bool(matcher.validate_tokens([token]))

    @contextmanager
    def _after(self, path: Sequence[int]) -> Iterator["LLMatcher"]:
        taken = self._matcher.try_consume_tokens(list(path)) if path else 0
        yield self._matcher
        if taken:
            self._matcher.rollback(taken)
