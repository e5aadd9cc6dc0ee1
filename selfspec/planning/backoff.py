"""A drafter that runs at a loss rests, twice as long each time, and then tries again."""

FIRST_BALANCE = 1.0  # Tokens that it may lose before its first rest.
RETRY_BALANCE = 0.1  # After a rest, little more than one step.
RECOVERED = 2.0  # With this much in hand, its past rests are forgiven.
DECAY = 0.97  # For each round that it drafts, so that old gains do not cover new losses for long.
SHORTEST_REST, LONGEST_REST = 4, 64  # Rounds. The longest keeps a useless drafter's cost near 1%.


class Backoff:
    def __init__(self) -> None:
        self.balance = FIRST_BALANCE  # Tokens that the drafter has lately gained, less its cost.
        self._rest, self._next_rest = 0, SHORTEST_REST

    def awake(self) -> bool:
        """Counts a round, and tells whether the drafter may run in it."""
        if self.balance < 0:
            self._rest, self._next_rest = self._next_rest, min(2 * self._next_rest, LONGEST_REST)
            self.balance = RETRY_BALANCE
        elif self.balance > RECOVERED:
            self._next_rest = SHORTEST_REST
        self._rest = max(self._rest - 1, 0)
        return not self._rest

    def spend(self, passes: float) -> None:
        self.balance = DECAY * self.balance - passes

    def gain(self, tokens: float) -> None:
        self.balance += tokens
