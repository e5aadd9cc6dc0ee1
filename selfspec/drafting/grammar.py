"""Guesses the token that a grammar leaves no choice of."""

from selfspec.drafting.source import Estimates, Source
from selfspec.drafting.tree import Path


class Grammar(Source):
    name = "grammar"

    def propose(self, path: Path) -> Estimates:
        assert self.context.constraint
        token = self.context.constraint.forced(path)
        return {} if token is None else {token: 1.0}
