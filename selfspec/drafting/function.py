"""Guesses what a user's own function does."""

import operator
from itertools import islice

from selfspec.drafting.source import Context, Estimates, Source
from selfspec.drafting.tree import Path
from selfspec.errors import SelfspecError, first_line
from selfspec.options import MOST_DRAFT_TOKENS, DraftFunction, draft_name

ESTIMATE = 0.8  # Until the text has shown how good its guesses are.


class UserFunction(Source):
    """It is called once for each round."""

    def __init__(self, function: DraftFunction, vocabulary: int, context: Context) -> None:
        super().__init__(context)
        self.name, self._function, self._vocabulary = draft_name(function), function, vocabulary
        self._chain: Path = ()
        self._length = 0  # Of the text that the chain follows.

    def propose(self, path: Path) -> Estimates:
        if self._length != len(self.context.tokens):
            self._chain, self._length = self._call(), len(self.context.tokens)
        if len(path) < len(self._chain) and self._chain[: len(path)] == path:
            return {self._chain[len(path)]: ESTIMATE}
        return {}

    def _call(self) -> Path:
        try:
            returned = self._function(self.context.tokens.copy())
            chain = () if returned is None else islice(returned, MOST_DRAFT_TOKENS)
            tokens = tuple(map(operator.index, chain))
        except Exception as error:
            raise SelfspecError(
                f"the draft {self.name} gave no list of token ids: "
                f"{type(error).__name__}: {first_line(error)}"
            ) from error
        for token in tokens:
            if not 0 <= token < self._vocabulary:
                raise SelfspecError(
                    f"the draft {self.name} gave the token id {token}, which is outside the "
                    f"model's vocabulary (0 to {self._vocabulary - 1})"
                )
        return tokens
