"""What every block is: weights, and the ops that apply them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import accumulate, pairwise

from selfspec.kernels import ops
from selfspec.kernels.backend import Backend, Matrix
from selfspec.kernels.ops import Buffer, Slot
from selfspec.kernels.rows import Array

Arrays = dict[str, Array]
RESIDUAL = "residual"  # The scratch buffer. A stage with a post-norm leaves it alone till its end.


@dataclass(eq=False)
class Stateful:
    """Has a place in a text's memory. Blocks of one `name` share it, whatever their weights."""

    name: str
    backend: Backend

    def slot(self, array: str) -> Slot:
        return Slot(f"{self.name}.{array}")

    def commit(self) -> list[ops.Op]:
        """Ops that make the accepted rows part of the text."""
        return []

    def cache(self, capacity: int) -> Arrays:
        """Memory for each position. It grows, and forgetting positions costs nothing."""
        return {}

    def reach(self) -> int:
        """If its cache need keep only the latest positions, how many."""
        return 0

    def cache_from(self, arrays: Arrays, start: int) -> Arrays:
        """If it has a `reach`: views of its cache among `arrays`, less the first positions."""
        raise NotImplementedError

    def summary(self) -> Arrays:
        """Memory of a fixed size that sums the text up, and so cannot be rewound."""
        return {}

    def pending(self, rows: int) -> Arrays:
        """Room for that many provisional rows' inputs, from which `commit` replays them."""
        return {}


@dataclass(eq=False)
class Block(Stateful, ABC):
    project: Matrix
    out: Matrix

    @property
    def density(self) -> float:
        """The share of `project` and `out` that one row reads."""
        return 1.0

    @property
    def bytes(self) -> int:
        """The weights that one row reads."""
        return round(self.density * (self.project.packed.nbytes + self.out.packed.nbytes))

    @abstractmethod
    def forward(self, x: Buffer, residual: Buffer) -> list[ops.Op]:
        """Ops that read `x` and add the block's output to `residual`."""


@dataclass(eq=False)
class Norm:
    weight: Array
    eps: float
    bias: Array | None = None
    centre: bool = False
    group: int = 0  # Columns that are normalised together; 0 for all.

    def op(self, x: Buffer, out: Buffer, add: bool = False) -> ops.Norm:
        group = self.group or len(self.weight)
        return ops.Norm(x, out, self.weight, self.bias, self.eps, group, self.centre, add)


def split(x: Buffer, *widths: int) -> list[Buffer]:
    """Columns of these widths, and then whatever is left."""
    return [x[:, start:stop] for start, stop in pairwise([0, *accumulate(widths), x.shape[1]])]
