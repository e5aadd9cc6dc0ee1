"""What rounds cost on this machine, in units of one plain pass, learned from their timings."""

from operator import mul


class Costs:
    """Verification's cost is linear in a few features of its rows and context.

    The weights start from a table and follow the timings. Load on the machine slows all rounds
    alike, so that goes into `unit` instead. If `fixed`, timings are ignored and plans repeat.
    """

    def __init__(self, *, gpu: bool = False, fixed: bool = False) -> None:
        self.fixed = fixed
        #                        pass  row   late row  1,000 positions  those, for each row
        self.table = [1.0, 0.03, 0.11, 0.12, 0.04]
        self.free_rows, self.most_rows = 6, 24  # Memory limits the first rows; then arithmetic.
        if gpu:
            self.table[1:] = [weight / 8 for weight in self.table[1:]]
            self.free_rows = self.most_rows = 32
        self.weights = self.table.copy()
        self.unit = 0.0  # Seconds.
        self.overheads: dict[float, float] = {}
        self._usual: list[float] = []

    def _features(self, rows: int, context: int) -> tuple[float, ...]:
        long = context / 1000
        return 1, rows - 1, max(rows - self.free_rows, 0), long, long * (rows - 1)

    def _cost(self, rows: int, context: int) -> float:
        return float(sum(map(mul, self.weights, self._features(rows, context))))

    def verification(self, context: int) -> list[float]:
        """The cost of 0, 1, ... `most_rows` rows."""
        one, two, last = (self._cost(rows, context) for rows in (1, 2, self.most_rows))
        early = [one + (two - one) * (rows - 1) for rows in range(self.free_rows + 1)]
        late = self.most_rows - self.free_rows
        return early + [early[-1] + (last - early[-1]) * (i + 1) / late for i in range(late)]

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
        expected, features = self._cost(rows, context), self._features(rows, context)
        shares = [x * usual / expected for x, usual in zip(features, self.table, strict=True)]
        if not self.unit:
            self.unit, self._usual = seconds / expected, shares
        error = min(max(seconds / expected / self.unit - 1, -0.3), 0.3)
        self.unit *= 1 + 0.3 * error
        for i, listed in enumerate(self.table[1:], 1):
            # Only what sets this round apart from recent ones can explain its error.
            unusual = shares[i] - self._usual[i]
            self._usual[i] += 0.3 * unusual
            moved = self.weights[i] + 4 * error * unusual * listed
            self.weights[i] = min(max(moved, listed / 4), listed * 8)
