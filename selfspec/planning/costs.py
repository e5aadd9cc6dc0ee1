"""How long runs of the target and of each drafter take here, learned from their timings."""

from selfspec.blocks.model import DENSE, Sparsity
from selfspec.drafting.drafter import Drafter

# What a run takes beside reading the weights once, roughly, for a small model on two cores:
# to multiply a row, all else for a row, to read a position's cache, and to attend to it.
FLOAT_TERMS = 0.15, 0.05, 0.06e-3, 0.03e-3
INTEGER_TERMS = 0.2, 0.08, 0.2e-3, 0.1e-3
GPU_ARITHMETIC = 8  # A GPU is taken to compute this many times faster, for its memory's speed.
GPU_STEP = 0.1  # What any draft step costs there besides: its launches, and a wait for the host.
CORNER = 4  # Reading and multiplying overlap imperfectly: they add as a norm of this order.
LARGEST_ERROR = 0.3  # A run that is further off than this was disturbed, and counts as this.
SET_UP = 3  # If a pass is this many times quicker than thought, the first was slowed by set-up.
LOAD_PACE, TERM_PACE = 0.3, 2.0  # Load on the machine changes within a few rounds; terms do not.


class Curve:
    """The cost of a run, by its size. Terms begin as listed, and then follow the timings."""

    def __init__(self, terms: list[float], sparsity: Sparsity, unit: float) -> None:
        self._listed, self._sparsity, self.unit = [*terms, sparsity.share], sparsity, unit
        self._terms = self._listed.copy()
        self._usual: list[float] = []  # How much each term has lately borne on a run.

    def cost(self, rows: float, length: float, texts: int) -> float:
        """For `texts` that have this many rows and positions each."""
        multiply, other, read_cache, attend, experts = self._terms
        reading = 1 + experts * self._sparsity.more_read(rows * texts) if experts else 1
        weights: float = (reading**CORNER + (multiply * rows * texts) ** CORNER) ** (1 / CORNER)
        own = other * rows + length * (read_cache + attend * rows)
        return self.unit * (weights + texts * own)

    def learn(self, rows: float, length: float, texts: int, took: float) -> None:
        """An error goes to `unit`, and to the terms that bear on this run more than on most."""
        expected, shares = self.cost(rows, length, texts), []
        for index, listed in enumerate(self._listed):
            self._terms[index] += listed / 100
            shares.append(100 * (self.cost(rows, length, texts) / expected - 1))
            self._terms[index] -= listed / 100
        self._usual = self._usual or shares
        error = min(max(took / expected - 1, -LARGEST_ERROR), LARGEST_ERROR)
        self.unit *= 1 + LOAD_PACE * error
        for index, listed in enumerate(self._listed):
            unusual = shares[index] - self._usual[index]
            self._usual[index] += LOAD_PACE * unusual
            moved = self._terms[index] + TERM_PACE * error * unusual * listed
            self._terms[index] = max(moved, 0)


class Costs:
    """In readings of the target's weights. If `fixed`, timings are ignored and plans repeat."""

    def __init__(
        self, gpu: bool = False, fixed: bool = False, bits: float = 16, sparsity: Sparsity = DENSE
    ) -> None:
        self.fixed, self._gpu, self._sparsity = fixed, gpu, sparsity
        self.seconds = 0.0  # That a reading takes, once a pass has been timed.
        self._target = self._curve(1.0, integers=bits < 16)
        self._drafters: dict[float, Curve] = {}

    def of(self, drafter: Drafter | None) -> Curve:
        """None stands for the target."""
        if drafter is None:
            return self._target
        if drafter.cost not in self._drafters:
            unit = drafter.cost + GPU_STEP * self._gpu
            self._drafters[drafter.cost] = self._curve(unit, integers=True)
        return self._drafters[drafter.cost]

    def saw(
        self, drafter: Drafter | None, rows: list[int], lengths: list[int], took: float
    ) -> None:
        """Hears the seconds that a run took, and each of its texts' rows and length."""
        curve, texts = self.of(drafter), len(rows)
        if self.fixed:
            return
        size = sum(rows) / texts, sum(lengths) / texts, texts
        if drafter is None:
            reading = took / curve.cost(*size)
            if not 0 < self.seconds < SET_UP * reading:
                self.seconds = reading
            curve.learn(*size, took / self.seconds)
            self.seconds *= curve.unit  # Load on the machine slows the drafters too.
            curve.unit = 1.0
        elif self.seconds:
            curve.learn(*size, took / self.seconds)

    def _curve(self, unit: float, integers: bool) -> Curve:
        terms = INTEGER_TERMS if integers else FLOAT_TERMS
        return Curve([x / GPU_ARITHMETIC if self._gpu else x for x in terms], self._sparsity, unit)
