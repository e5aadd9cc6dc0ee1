"""What rounds cost on this machine, in readings of the weights, learned from their timings."""

from collections.abc import Sequence
from typing import NamedTuple

from selfspec.blocks.model import DENSE, Sparsity


class Terms(NamedTuple):
    """The parts of a pass. These first values were measured on a small model and two cores."""

    read: float = 1.0  # The weights, once for all the rows.
    multiply: float = 0.15  # A row by them.
    read_cache: float = 0.12  # For 1,000 positions of a text.
    attend: float = 0.036  # A row to those.
    rest: float = 0.03  # All else that a row needs.
    experts: float = 0.0  # As many more as one row reads. Rows that pick alike make it less.


GPU_ARITHMETIC = 8  # A GPU is taken to compute this many times faster, for its memory's speed.
GPU_STEP = 0.1  # What any draft step costs there besides: its launches, and a wait for the host.
MOST_ROWS, MOST_GPU_ROWS = 24, 32  # In one tree. No guess beyond these has been worth its row.
ROUNDED_MULTIPLY, MOST_ROUNDED_ROWS = 0.2, 10  # The same, for a pass over integers.
CORNER = 4  # Reading and arithmetic overlap imperfectly: they add as a norm of this order.
STEP_OVERHEAD = 1.3  # A draft step's small products take longer than their share of the weights.
STEP_PACE, SLOWEST_STEP = 0.1, 2.0  # A timing moves that this far, and counts as at most this slow.
LARGEST_ERROR = 0.3  # A pass that is further off than this was disturbed, and counts as this.
PLANNING_SECONDS, SLIGHT = 1.5e-4, 0.04  # Python's time for a round; a share too small to matter.
LOAD_PACE = 0.3  # Load on the machine changes within a few rounds.
# The terms are learned quickly at first and then steadily, settling over some 70 rounds.
FIRST_PACE, LAST_PACE, SETTLING = 4.0, 0.6, 0.015
LEAST_FACTOR, MOST_FACTOR = 1 / 8, 16  # How far noise can take a term from its first value.

Sizes = Sequence[tuple[int, int]]  # For each text in a pass, its rows and its length.


class Costs:
    """For the weights, and again for the cache, a pass takes the longer of reading and arithmetic.

    The terms start from a table and follow the timings. Load on the machine slows all rounds
    alike, so that goes into `unit` instead. If `fixed`, timings are ignored and plans repeat.
    """

    def __init__(
        self, *, gpu: bool = False, fixed: bool = False, bits: float = 16,
        sparsity: Sparsity = DENSE,
    ) -> None:  # fmt: skip
        """`bits` is the mean size of a weight. Under 16, the weights are integers."""
        self.share = 1.0  # Of the target's weights, that these passes read.
        self._copies: dict[float, Costs] = {}
        self.fixed, self.most_rows = fixed, MOST_GPU_ROWS if gpu else MOST_ROWS
        self.least_step = GPU_STEP if gpu else 0
        read, *others, _ = Terms()
        others = [term / GPU_ARITHMETIC if gpu else term for term in others]
        self.table, self.sparsity = [read, *others, sparsity.share], sparsity
        if bits < 16:
            self.table = _on_integers(self.table, bits / 16)
        self.terms = self.table.copy()
        self.unit = 0.0  # Seconds.
        self.overheads: dict[float, float] = {}
        self._usual: list[float] = []
        self._pace = FIRST_PACE

    def of_copy(self, share: float) -> "Costs":
        """Those of a rounded copy's passes, in readings of its own weights."""
        if share not in self._copies:
            self._copies[share] = copy = Costs(fixed=self.fixed, sparsity=self.sparsity)
            copy.table = _on_integers(self.table, share)
            copy.terms, copy.share, copy.most_rows = copy.table.copy(), share, MOST_ROUNDED_ROWS
        return self._copies[share]

    @property
    def planning(self) -> float:
        """The cost of planning a round and learning from it, if that is more than slight."""
        return PLANNING_SECONDS / self.unit if 0 < SLIGHT * self.unit < PLANNING_SECONDS else 0

    @property
    def cheap_rows(self) -> int:
        """How many rows a pass holds before arithmetic limits it."""
        terms = Terms(*self.terms)
        return max(2, round(terms.read / terms.multiply))

    def verification(self, length: int, texts: int = 1) -> list[float]:
        """The cost of 0, 1, ... `most_rows` rows, if `texts` texts of `length` all take as many.

        One row costs what it would alone, so a full batch shows as dear extra rows.
        """
        terms, counts = Terms(*self.terms), range(self.most_rows + 1)
        shares = [self._weights(terms, n * texts) / texts + _own(terms, n, length) for n in counts]
        scale = self._cost(self.terms, [(1, length)]) / shares[1]
        return [scale * share for share in shares]

    def step(self, nominal: float) -> float:
        """The cost of a draft step that reads a share `nominal` of the target's weights."""
        return (nominal / self.share + self.least_step) * self._overhead(nominal)

    def _overhead(self, nominal: float) -> float:
        return self.overheads.get(nominal, STEP_OVERHEAD)

    def saw_step(self, nominal: float, seconds: float) -> None:
        if self.unit and not self.fixed:
            ratio = min(seconds / self.unit / self.step(nominal), SLOWEST_STEP)
            self.overheads[nominal] = self._overhead(nominal) * (1 + STEP_PACE * (ratio - 1))

    def saw_verification(self, sizes: Sizes, seconds: float) -> None:
        if self.fixed:
            return
        expected, shares = self._cost(self.terms, sizes), []
        for i, listed in enumerate(self.table):  # How much each term bears on this round.
            nudged = self.terms.copy()
            nudged[i] += listed / 100
            shares.append(listed and 100 * (self._cost(nudged, sizes) / expected - 1))
        if not self.unit:
            self.unit, self._usual = seconds / expected, shares
        error = min(max(seconds / expected / self.unit - 1, -LARGEST_ERROR), LARGEST_ERROR)
        self.unit *= 1 + LOAD_PACE * error
        self._pace += SETTLING * (LAST_PACE - self._pace)
        for i, listed in enumerate(self.table[1:], 1):
            # Only what sets this round apart from recent ones can explain its error.
            unusual = shares[i] - self._usual[i]
            self._usual[i] += LOAD_PACE * unusual
            moved = self.terms[i] + self._pace * error * unusual * listed
            self.terms[i] = min(max(moved, LEAST_FACTOR * listed), MOST_FACTOR * listed)

    def _cost(self, values: Sequence[float], sizes: Sizes) -> float:
        terms = Terms(*values)
        own = sum(_own(terms, rows, length) for rows, length in sizes)
        return self._weights(terms, sum(rows for rows, _ in sizes)) + own

    def _weights(self, terms: Terms, rows: int) -> float:
        more = terms.experts and terms.experts * self.sparsity.more_read(rows)
        return _longer(terms.read + more, terms.multiply * rows)


def _on_integers(table: Sequence[float], share: float) -> list[float]:
    """Such weights are read in a `share` of the time, so all else is dearer beside them.

    Their products are quicker too, and `ROUNDED_MULTIPLY` lies between what VNNI and AVX2 take.
    """
    read, _, *others, experts = table
    return [read, ROUNDED_MULTIPLY, *(term / share for term in others), experts]


def _own(terms: Terms, rows: int, length: int) -> float:
    """What a text cannot share with the others."""
    return _longer(terms.read_cache, terms.attend * rows) * length / 1000 + terms.rest * rows


def _longer(reading: float, arithmetic: float) -> float:
    return float((reading**CORNER + arithmetic**CORNER) ** (1 / CORNER))
