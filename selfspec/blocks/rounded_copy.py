"""The model's own weights at fewer bits, for drafts."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from selfspec.blocks.model import Branch, Embedding, Model, Route
from selfspec.kernels.backend import Backend, Matrix
from selfspec.kernels.rounded import rounded_bytes

OUTLIER = 4  # Times the median gain.


class RoundedCopy:
    """Each part is rounded when it is first asked for.

    A rounded block keeps its name, and so runs on the same state as the block that it copies.
    """

    def __init__(self, model: Model, bits: int) -> None:
        self.model, self.bits = model, bits
        # A rounded LM head's best tokens are rescored, which on a GPU would take a second wait.
        self._rounds_lm_head = not model.backend.graphs
        self._branches: dict[Branch, Branch] = {}
        self._matrices: dict[Matrix, Matrix] = {}  # A branch shares them with its thinned ones.

    @property
    def whole_bytes(self) -> int:
        """The memory that it takes. A matrix that is as small already is shared."""
        return sum(rounded for exact, rounded, _ in self._sizes() if rounded < exact)

    @property
    def share(self) -> float:
        """The bytes that its pass reads, over those of the model's."""
        read = sum(min(exact, rounded) * density for exact, rounded, density in self._sizes())
        return read / self.model.bytes(self.model.route)

    def _sizes(self) -> list[tuple[int, int, float]]:
        """Of each matrix: its bytes, its copy's, and the share of them that a row reads."""
        lm_head = self.model.lm_head.matrix
        blocks = [branch.block for branch in self.model.route]
        matrices = [(lm_head, 1.0), *((m, x.density) for x in blocks for m in (x.project, x.out))]
        return [(x.packed.nbytes, self._copied_bytes(x), density) for x, density in matrices]

    def _copied_bytes(self, matrix: Matrix) -> int:
        if matrix is self.model.lm_head.matrix and not self._rounds_lm_head:
            return int(matrix.packed.nbytes)
        return rounded_bytes(matrix.outputs, matrix.inputs, self.bits)

    def route(self, route: Route) -> Route:
        return tuple(self._branches.get(branch) or self._round(branch) for branch in route)

    @property
    def lm_head(self) -> Embedding:
        with self.model.lock:
            return self._lm_head if self._rounds_lm_head else self.model.lm_head

    @cached_property
    def _lm_head(self) -> Embedding:
        exact, backend = self.model.lm_head, self.model.backend
        factors = _stretch(backend.host(self.model.norm.weight))
        stretch = None if factors is None else backend.vector(factors)
        matrix = backend.round(exact.matrix, self.bits, stretch=stretch)
        return exact if matrix is exact.matrix else replace(exact, matrix=matrix, stretch=stretch)

    def _round(self, branch: Branch) -> Branch:
        with self.model.lock:
            if branch not in self._branches:
                block = branch.block
                project, out = (self._matrix(block.backend, x) for x in (block.project, block.out))
                self._branches[branch] = replace(
                    branch, block=replace(block, project=project, out=out)
                )
            return self._branches[branch]

    def _matrix(self, backend: Backend, exact: Matrix) -> Matrix:
        if exact not in self._matrices:
            self._matrices[exact] = backend.round(exact, self.bits)
        return self._matrices[exact]


def _stretch(gains: np.ndarray) -> np.ndarray | None:
    """A factor for each of the LM head's columns, if the final norm's `gains` have outliers.

    A huge input, as GPT-2 has, magnifies the rounding errors of its column, and coarsens the
    inputs that are rounded with it. So the column is multiplied, and the input divided, by the
    square root of its gain over the median, as in SmoothQuant (Xiao et al., arXiv 2211.10438).
    """
    sizes, usual = abs(gains), np.median(abs(gains))
    if not 0 < OUTLIER * usual < sizes.max():
        return None
    return np.sqrt(np.maximum(sizes / usual, 1))
