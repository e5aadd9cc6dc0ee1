"""Guesses that the text goes on as it did the last time it ended this way."""

from collections import defaultdict
from collections.abc import Sequence

LONGEST = 16  # A match this long is as good as any longer one.
RECENT = 128  # Occurrences of a token that are considered, which bounds the work.

Matches = dict[int, int]  # Earlier position -> how many tokens before it match the text's end.


class Lookup:
    def __init__(self, tokens: Sequence[int]) -> None:
        """`tokens` is the text's own list. Call `update` when it has grown."""
        self.tokens, self.indexed = tokens, 0
        self.places: defaultdict[int, list[int]] = defaultdict(list)
        self.matches: Matches = {}
        self.update()

    def update(self) -> None:
        for index in range(self.indexed, len(self.tokens)):
            token = self.tokens[index]
            recent = index >= len(self.tokens) - LONGEST
            self.matches = self.extend(self.matches, token) if recent else {}
            self.places[token].append(index + 1)
        self.indexed = len(self.tokens)

    def extend(self, matches: Matches, token: int) -> Matches:
        """The matches of a text that is one token longer."""
        places = self.places.get(token, [])[-RECENT:]
        return {place: min(matches.get(place - 1, 0) + 1, LONGEST) for place in places}

    def guesses(self, matches: Matches) -> list[tuple[int, int, float]]:
        """The two best next tokens, each with its longest match and its share of the votes."""
        votes: dict[int, float] = {}
        lengths: dict[int, int] = {}
        for place, length in matches.items():
            if place < len(self.tokens):
                token = self.tokens[place]
                # A longer match counts for far more, and the latest for twice the earliest.
                votes[token] = votes.get(token, 0) + length**3 * (1 + place / len(self.tokens))
                lengths[token] = max(lengths.get(token, 0), length)
        total = sum(votes.values())
        best = sorted(votes, key=votes.__getitem__, reverse=True)[:2]
        return [(token, lengths[token], votes[token] / total) for token in best]
