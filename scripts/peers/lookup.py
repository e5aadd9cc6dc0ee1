"""Prompt lookup, for a peer: the text should go on as it did the last time it ended this way."""

from collections import defaultdict

LONGEST = 16  # A match this long is as good as any longer one.
RECENT = 128  # Occurrences of a token that are considered, which bounds the work.

Path = tuple[int, ...]  # Tokens that are guessed to follow the text.
Matches = dict[int, int]  # Earlier position -> how many tokens before it match the text's end.


class Lookup:
    def __init__(self, tokens: list[int]) -> None:
        """`tokens` is the text's own list, which will grow."""
        self.tokens = tokens
        self._places: defaultdict[int, list[int]] = defaultdict(list)
        self._indexed = 0
        self._matches: dict[Path, Matches] = {(): {}}

    def guess(self, path: Path) -> tuple[int, int] | None:
        """The best next token and its longest match, if it has any."""
        tokens, length = self.tokens, len(self.tokens)
        if self._indexed < length:
            self._index()
        votes: dict[int, float] = {}
        longest: dict[int, int] = {}
        for place, matched in self._after(path).items():
            if place < length:
                token = tokens[place]
                # A longer match counts for far more, and the latest for twice the earliest.
                votes[token] = votes.get(token, 0) + matched**3 * (1 + place / length)
                if matched > longest.get(token, 0):
                    longest[token] = matched
        best = max(votes, key=votes.__getitem__, default=None)
        return None if best is None else (best, longest[best])

    def _index(self) -> None:
        tokens, matches = self.tokens, self._matches[()]
        for index in range(self._indexed, len(tokens)):
            recent = index >= len(tokens) - LONGEST
            matches = self._extended(matches, tokens[index]) if recent else {}
            self._places[tokens[index]].append(index + 1)
        self._indexed, self._matches = len(tokens), {(): matches}

    def _after(self, path: Path) -> Matches:
        if path not in self._matches:
            self._matches[path] = self._extended(self._after(path[:-1]), path[-1])
        return self._matches[path]

    def _extended(self, matches: Matches, token: int) -> Matches:
        places = self._places.get(token, [])[-RECENT:]
        return {place: min(matches.get(place - 1, 0) + 1, LONGEST) for place in places}
