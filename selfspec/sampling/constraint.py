"""What a grammar lets come next in one text."""

from collections.abc import Collection, Sequence
from itertools import takewhile
from operator import eq
from typing import TYPE_CHECKING

import numpy as np

from selfspec.errors import SelfspecError, first_line

if TYPE_CHECKING:
    from llguidance import LLMatcher

LONGEST_FORCED = 4096  # Each token of such a run takes time for all the rest, in a shared step.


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
        self._ahead: list[int] = []  # The path that the matcher was last taken along.

    def copy(self) -> "Constraint":
        return Constraint(self._after(()).deep_copy(), self._vocabulary, self._own_end, self._ends)

    def check(self) -> None:
        if self._matcher.is_error():
            raise SelfspecError(f"the grammar failed: {first_line(self._matcher.get_error())}")
        if len(self._after(()).compute_ff_bytes()) > LONGEST_FORCED:
            raise SelfspecError(f"the grammar dictates over {LONGEST_FORCED} bytes in a row")

    def push(self, token: int) -> None:
        if self._ahead[:1] == [token]:
            del self._ahead[0]
        else:
            self._after(()).consume_token(self._own_end if token in self._ends else token)

    def complete(self, path: Sequence[int] = ()) -> bool:
        """Whether the grammar is satisfied, and nothing more can follow."""
        return self._after(path).is_stopped() and not self._matcher.is_error()

    def mask(
        self, logits: np.ndarray, ids: np.ndarray | None = None, path: Sequence[int] = ()
    ) -> np.ndarray:
        """With minus infinity for what is forbidden. `ids` is as in `Sampling.penalise`."""
        bits = np.frombuffer(self._after(path).compute_bitmask(), np.uint8)
        allowed = np.unpackbits(bits, bitorder="little").view(bool)
        allowed[self._ends], allowed[self._own_end] = allowed[self._own_end], False
        allowed = allowed[: len(logits)] if ids is None else allowed.take(ids)
        return np.where(allowed, logits, -np.inf)

    def forced(self, path: Sequence[int]) -> int | None:
        """The token that must come next, if there is no choice."""
        tokens = self._after(path).compute_ff_tokens()
        return tokens[0] if tokens and tokens[0] < self._vocabulary else None

    def allows(self, path: Sequence[int], token: int) -> bool:
        """Quicker than a mask, where nothing is forced."""
        return not self._after(path).is_stopped() and bool(self._matcher.validate_tokens([token]))

    def _after(self, path: Sequence[int]) -> "LLMatcher":
        """One path is mostly like the last, so the matcher goes back only to where they part."""
        kept = len(list(takewhile(bool, map(eq, self._ahead, path))))
        if kept < len(self._ahead):
            self._matcher.rollback(len(self._ahead) - kept)
        if kept < len(path):
            kept += self._matcher.try_consume_tokens(list(path[kept:]))
        self._ahead = list(path[:kept])
        return self._matcher
