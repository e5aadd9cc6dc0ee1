"""What rounds cost on this machine, in readings of the weights, learned from their timings."""

from collections.abc import Sequence


class Costs:
    """For the weights, and again for the cache, a pass takes the longer of reading and arithmetic.

    The terms start from a table and follow the timings. Load on the machine slows all rounds
    alike, so that goes into `unit` instead. If `fixed`, timings are ignored and plans repeat.
    """

    def __init__(self, *, gpu: bool = False, fixed: bool = False) -> None:
        self.fixed = fixed
        # To read the weights, and to multiply a row by them; the same two for 1,000 cached
        # positions; and all else that a row needs.
        self.table = [1.0, 0.15, 0.12, 0.036, 0.03]
        self.most_rows = 24
        if gpu:
            self.table[1:] = [term / 8 for term in self.table[1:]]
            self.most_rows = 32
        self.terms = self.table.copy()
        self.unit = 0.0  # Seconds.
        self.overheads: dict[float, float] = {}
        self._usual: list[float] = []
        self._pace = 4.0  # Of learning: quick at first, and then steady.

    @property
    def cheap_rows(self) -> int:
        """How many rows a pass holds before arithmetic limits it."""
        return max(2, round(self.terms[0] / self.terms[1]))

    def verification(self, context: int) -> list[float]:
        """The cost of 0, 1, ... `most_rows` rows."""
        return [_cost(self.terms, rows, context) for rows in range(self.most_rows + 1)]

    def step(self, nominal: float) -> float:
        """The cost of a draft step that reads a share `nominal` of the weights."""
        return nominal * self.overheads.get(nominal, 1.3)

    def saw_step(self, nominal: float, seconds: float) -> None:
        if self.unit and not self.fixed:
            ratio = min(seconds / self.unit / self.step(nominal), 2)
            self.overheads[nominal] = self.step(nominal) / nominal * (0.9 + 0.1 * ratio)

    def saw_verification(self, rows: int, context: int, seconds: float) -> None:
        if self.fixed:
            return
        expected, shares = _cost(self.terms, rows, context), []
        for i, listed in enumerate(self.table):  # How much each term bears on this round.
            nudged = self.terms.copy()
            nudged[i] += listed / 100
            shares.append(100 * (_cost(nudged, rows, context) / expected - 1))
        if not self.unit:
            self.unit, self._usual = seconds / expected, shares
        error = min(max(seconds / expected / self.unit - 1, -0.3), 0.3)
        self.unit *= 1 + 0.3 * error
        self._pace += 0.015 * (0.6 - self._pace)
        for i, listed in enumerate(self.table[1:], 1):
            # Only what sets this round apart from recent ones can explain its error.
            unusual = shares[i] - self._usual[i]
            self._usual[i] += 0.3 * unusual
            moved = self.terms[i] + self._pace * error * unusual * listed
            self.terms[i] = min(max(moved, listed / 8), listed * 16)


def _cost(terms: Sequence[float], rows: int, context: int) -> float:
    """Reading and arithmetic overlap imperfectly, so the longer is taken with a rounded corner."""
    read, multiply, read_cache, attend, rest = terms
    weights = (read**4 + (multiply * rows) ** 4) ** 0.25
    cache = (read_cache**4 + (attend * rows) ** 4) ** 0.25
    return float(weights + cache * context / 1000 + rest * rows)
