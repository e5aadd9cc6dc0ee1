"""How likely each guess is to be accepted, learned from the text being written."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from math import log2

from selfspec.drafting.lookup import Matches

TRUST = 6.0  # A claim counts for this many observations.


@dataclass(eq=False)
class Guess:
    token: int
    parent: "Guess | None" = None
    chance: float = 1.0  # That the text reaches this guess.
    odds: float = 1.0  # The same, if it reaches the parent.
    claim: float = 1.0  # What its sources said of that.
    kind: Hashable = None
    looked_up: bool = False
    depth: int = 0
    node: int | None = None  # Its place in the tree, once it has one.
    matches: Matches | None = None
    children: "list[Guess] | None" = field(default=None, repr=False)


class Odds:
    """Corrects the sources' claims by how guesses of the same kind have fared."""

    def __init__(self) -> None:
        self.record: dict[Hashable, tuple[float, int]] = {}  # Hits less claims, and tries.
        self.claimed = self.hit = 2.0  # The drafter's recent claims and hits, of every kind.

    def children(
        self,
        parent: Guess,
        drafted: dict[int, float] | None,
        looked_up: Sequence[tuple[int, int, float]],
    ) -> list[Guess]:
        """Merges the drafter's probabilities, if it ran, with lookup's guesses."""
        honesty = min(self.hit / self.claimed, 1.0)
        claims = {token: p * honesty for token, p in (drafted or {}).items()}
        lengths = {}
        for token, length, share in looked_up:
            lengths[token] = int(log2(length)) + 1
            claim = share * length / (length + 2.2)
            if drafted is not None:  # A good drafter has seen the same match, and knows more.
                weight = 1 - honesty * (0.8 - 0.025 * length)
                claim = max(
                    claims.get(token, 0), (1 - weight) * claims.get(token, 0) + weight * claim
                )
            claims[token] = claim
        children = []
        for token, claim in claims.items():
            kind = drafted is None, lengths.get(token, 0), int(-log2(max(claim, 0.04)))
            surplus, tries = self.record.get(kind, (0, 0))
            odds = min(max(claim + surplus / (tries + TRUST / max(claim, 0.1)), claim / 8), 0.97)
            children.append(Guess(token, parent, 0, odds, claim, kind, token in lengths))
        total = max(sum(child.odds for child in children), 1.0)
        for child in children:
            child.odds /= total
            child.chance, child.depth = parent.chance * child.odds, parent.depth + 1
        return children

    def learn(self, children: Sequence[Guess], drafted: dict[int, float], token: int) -> None:
        for child in children:
            surplus, tries = self.record.get(child.kind, (0, 0))
            self.record[child.kind] = surplus + (child.token == token) - child.claim, tries + 1
        if drafted:
            self.claimed = 0.95 * self.claimed + sum(drafted.values())
            self.hit = 0.95 * self.hit + (token in drafted)
